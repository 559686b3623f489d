// Stands in for libcudart and libcuda or, with -DHIP, for libamdhip64. Device memory is host memory that starts as NaN
// and ends at a page that cannot be touched. Work runs only when its stream is waited for, as it might on a GPU.

#include <stddef.h>
#include <stdint.h>

void *mmap(void *, size_t, int, int, int, long), *calloc(size_t, size_t), *memcpy(void *, const void *, size_t);
void *memset(void *, int, size_t), *dlopen(const char *, int), *dlsym(void *, const char *), abort(void);
int strncmp(const char *, const char *, size_t);
char *getenv(const char *), *strcpy(char *, const char *), *strdup(const char *);
int mprotect(void *, size_t, int), atoi(const char *), dprintf(int, const char *, ...), sprintf(char *, const char *, ...);

#ifdef HIP
#define API(name) int hip##name
#else
#define API(name) int cuda##name
#endif

enum { OK, INVALID, OUT_OF_MEMORY, PAGE = 4096, MAX_ARGUMENTS = 64 };

typedef struct Job {
  struct Job *next;
  void (*run)(struct Job *);
  void *to, *from;
  size_t size;
  unsigned shape[6];
  uint64_t arguments[MAX_ARGUMENTS];
} Job;

typedef struct { Job *first, *last; } Queue;
static Queue stream, *capture;
static size_t used, capacity = 64 << 20;
int graph_launches, kernel_launches;
size_t bytes_to_host;

static Job *enqueue(void *on, void (*run)(Job *)) {
  if (on != &stream) dprintf(2, "work was queued on another stream\n"), abort();
  Queue *queue = capture ? capture : &stream;
  Job *job = calloc(1, sizeof *job);
  job->run = run;
  queue->last = *(queue->first ? &queue->last->next : &queue->first) = job;
  return job;
}

static void run_all(Queue *queue) { for (Job *job = queue->first; job; job = job->next) job->run(job); }
static void run_copy(Job *job) { memcpy(job->to, job->from, job->size); }
static void run_graph(Job *job) { run_all(job->from); }

static struct { char *start; size_t size; } allocations[1 << 14];
static int allocation_count;

int is_device_memory(char *address) {
  for (int i = 0; i < allocation_count; i++) if ((size_t)(address - allocations[i].start) < allocations[i].size) return 1;
  return 0;
}

API(Malloc)(char **address, size_t size) {
  if (capture) return INVALID;
  if ((size = (size + 255) & -256) > capacity - used) return OUT_OF_MEMORY;
  size_t pages = (size + PAGE - 1) & -PAGE;
  char *memory = mmap(NULL, pages + PAGE, 3, 0x22, -1, 0);
  mprotect(memory + pages, PAGE, 0);
  allocations[allocation_count].start = *address = memset(memory + pages - size, 255, size);
  used += allocations[allocation_count++].size = size;
  return OK;
}

API(Free)(char *address) {
  for (int i = 0; i < allocation_count; i++) if (allocations[i].start == address) used -= allocations[i].size, allocations[i].size = 0;
  return OK;
}

API(MemcpyAsync)(void *to, void *from, size_t size, int direction, void *on) {
  if (is_device_memory(to) != (direction != 2) || is_device_memory(from) != (direction != 1)) return INVALID;
  Job *job = enqueue(on, run_copy);
  job->to = to, job->from = from, job->size = size;
  bytes_to_host += direction == 2 ? size : 0;
  return OK;
}

API(MemGetInfo)(size_t *available, size_t *total) { return *available = capacity - used, *total = capacity, OK; }
API(SetDevice)(int number) { return number ? INVALID : OK; }
API(StreamCreateWithFlags)(void **handle) { return *handle = &stream, OK; }
API(StreamSynchronize)(void) { return capture ? INVALID : (run_all(&stream), stream.first = NULL, OK); }
API(StreamBeginCapture)(void) { return capture = calloc(1, sizeof *capture), OK; }
API(StreamEndCapture)(void *on, Queue **graph) { return *graph = capture, capture = NULL, OK; }
API(GraphInstantiateWithFlags)(Queue **runnable, Queue *graph) { return *runnable = graph, OK; }
API(GraphLaunch)(Queue *graph, void *on) { return graph_launches++, enqueue(on, run_graph)->from = graph, OK; }
API(StreamDestroy)(void) { return OK; }
API(GraphDestroy)(void) { return OK; }
API(GraphExecDestroy)(void) { return OK; }

#ifdef HIP

// Nothing here can run AMD's code. The test sets these two, and checks each launch against the code object.
int (*check_image)(const void *image);
int (*check_launch)(const char *kernel, const unsigned *shape, const void *arguments, size_t size);

const char *hipGetErrorString(int status) { return status == OUT_OF_MEMORY ? "out of memory" : "invalid argument"; }
API(GetDeviceProperties)(char *properties) { return strcpy(properties + 396, getenv("FAKE_GPU")), OK; }
API(ModuleLoadData)(const void **module, const void *image) { return check_image(*module = image); }
API(ModuleUnload)(void) { return OK; }
API(ModuleGetFunction)(char **kernel, void *module, const char *name) { return *kernel = strdup(name), OK; }

// The argmax of `select` is the one kernel whose result the host reads, and token 0 is always a token.
static void run_select(Job *job) { memset(job->to, 0, job->size); }

API(ModuleLaunchKernel)(char *kernel, unsigned gx, unsigned gy, unsigned gz, unsigned bx, unsigned by, unsigned bz,
                        unsigned shared, void *on, void **parameters, void **extra) {
  if (shared || parameters || extra[0] != (void *)1 || extra[2] != (void *)2 || extra[4] != (void *)3) return INVALID;
  Job *job = enqueue(on, run_select);
  if (!strncmp(kernel, "argmax_", 7)) job->to = *(void **)extra[1], job->size = 4 * gx;
  kernel_launches++;
  return check_launch(kernel, (unsigned[]){gx, gy, gz, bx, by, bz}, extra[1], *(size_t *)extra[3]);
}

#else

// A "cubin" is the path of the kernels, compiled for this CPU against kernel.h.
typedef struct { void (*launch)(const unsigned *shape, uint64_t *arguments); int sizes[MAX_ARGUMENTS]; } Kernel;
typedef struct { unsigned shape[6], shared; void *stream; } LaunchConfig;

static void run_kernel(Job *job) { ((Kernel *)job->from)->launch(job->shape, job->arguments); }

int cuLaunchKernelEx(const LaunchConfig *config, Kernel *kernel, void **parameters) {
  for (int i = 0; i < 6; i++) if (!config->shape[i] || (i && config->shape[i] > (i < 3 ? 65535 : 1024))) return INVALID;
  Job *job = enqueue(config->stream, run_kernel);
  job->from = kernel;
  memcpy(job->shape, config->shape, sizeof job->shape);
  for (int i = 0; kernel->sizes[i]; i++) memcpy(&job->arguments[i], parameters[i], kernel->sizes[i]);
  return kernel_launches++, OK;
}

int cuModuleLoadData(void **module, const char *image) { return capture || !(*module = dlopen(image, 2)); }
int cuModuleGetFunction(void **kernel, void *module, const char *name) {
  char symbol[200];
  return sprintf(symbol, "emulated_%s", name), !(*kernel = dlsym(module, symbol));
}

const char *cudaGetErrorString(int status) { return status == OUT_OF_MEMORY ? "out of memory" : "invalid argument"; }
int cuGetErrorName(int status, const char **name) { return *name = cudaGetErrorString(status), OK; }
int cuInit(void) { return OK; }
int cuDeviceGet(int *device) { return *device = 0, OK; }
int cuDriverGetVersion(int *version) { return *version = 13000, OK; }
int cuDeviceGetAttribute(int *value, int which) { return *value = getenv("FAKE_GPU")[which == 75 ? 3 : 4] - '0', OK; }
int cuModuleUnload(void) { return OK; }
API(GetDevice)(int *device) { return *device = 0, OK; }

// TVM's CUDA library links against these, but running a plan must never need them.
#define UNUSED(name) int name(void) { dprintf(2, #name " was called\n"), abort(); }
UNUSED(cuDeviceGetName) UNUSED(cuFuncSetAttribute) UNUSED(cuGetErrorString) UNUSED(cuTensorMapEncodeTiled)
UNUSED(cudaDeviceGetAttribute) UNUSED(cudaEventCreate) UNUSED(cudaEventDestroy) UNUSED(cudaEventElapsedTime)
UNUSED(cudaEventRecord) UNUSED(cudaEventSynchronize) UNUSED(cudaFreeHost) UNUSED(cudaGetDeviceCount)
UNUSED(cudaGetDeviceProperties) UNUSED(cudaGetErrorName) UNUSED(cudaGetLastError) UNUSED(cudaGraphInstantiate)
UNUSED(cudaMallocHost) UNUSED(cudaMemcpyPeerAsync) UNUSED(cudaPeekAtLastError) UNUSED(cudaStreamCreate)
UNUSED(cudaStreamWaitEvent)

#endif
