// Stands in for libcudart and libcuda or, with -DHIP, for libamdhip64. Device memory is host memory that starts as NaN
// and ends at a page that cannot be touched. Work runs only when it is waited for, as it might on a GPU: waiting for an
// event runs nothing that was queued after it.

#include <stddef.h>
#include <stdint.h>

void *mmap(void *, size_t, int, int, int, long), *calloc(size_t, size_t), *memcpy(void *, const void *, size_t);
void *memset(void *, int, size_t), *dlopen(const char *, int), *dlsym(void *, const char *), abort(void);
int strncmp(const char *, const char *, size_t), clock_gettime(int, long *);
size_t strlen(const char *);
void free(void *);
char *getenv(const char *), *strcpy(char *, const char *), *strdup(const char *);
int mprotect(void *, size_t, int), atoi(const char *), dprintf(int, const char *, ...), sprintf(char *, const char *, ...);

#ifdef HIP
#define API(name) int hip##name
#else
#define API(name) int cuda##name
#endif

enum { OK, INVALID, OUT_OF_MEMORY, PAGE = 4096, MAX_ARGUMENTS = 64, MAX_STREAMS = 1024 };

typedef struct Job {
  struct Job *next;
  void (*run)(struct Job *);
  void *to, *from;
  size_t size;
  unsigned shape[7];
  uint64_t arguments[MAX_ARGUMENTS];
} Job;

typedef struct { Job *first, *last; } Queue;
typedef struct { Queue *stream; Job *pending; double milliseconds; int is_timed; } Event;
static Queue streams[MAX_STREAMS], *capture, *captured_stream;
static int stream_count;
static size_t used;

// The tests set these two, and read the rest.
size_t capacity = 128 << 20;
char skipped_kernel[100];  // kernels whose names start with it do nothing
int graph_launches, kernel_launches, last_blocks, pageable_copies;
size_t bytes_to_host, bytes_to_device;

static Job *enqueue(Queue *on, void (*run)(Job *)) {
  if ((size_t)(on - streams) >= stream_count) dprintf(2, "work was queued on another stream\n"), abort();
  Queue *queue = capture && on == captured_stream ? capture : on;
  Job *job = calloc(1, sizeof *job);
  job->run = run;
  queue->last = *(queue->first ? &queue->last->next : &queue->first) = job;
  return job;
}

// Run a stream's work up to and with `last`, and nothing after it.
static void run_until(Queue *stream, Job *last) {
  for (int done = !last; !done;) {
    Job *job = stream->first;
    stream->first = job->next, done = job == last;
    job->run(job), free(job);
  }
}

static void run_copy(Job *job) { memcpy(job->to, job->from, job->size); }
static void run_graph(Job *job) { for (job = ((Queue *)job->from)->first; job; job = job->next) job->run(job); }

static void run_event(Job *job) {
  Event *event = job->to;
  long now[2];
  clock_gettime(1, now);
  event->milliseconds = now[0] * 1e3 + now[1] * 1e-6;
  if (event->pending == job) event->pending = NULL;
}

enum { PAGEABLE, DEVICE, PINNED };
static struct { char *start; size_t size; int kind; } allocations[1 << 14];
static int allocation_count;

static int memory_kind(char *address) {
  for (int i = 0; i < allocation_count; i++) if ((size_t)(address - allocations[i].start) < allocations[i].size) return allocations[i].kind;
  return PAGEABLE;
}

int is_device_memory(char *address) { return memory_kind(address) == DEVICE; }

static int allocate(char **address, size_t size, int kind) {
  if (capture) return INVALID;
  size = (size + 255) & -256;
  if (kind == DEVICE && size > capacity - used) return OUT_OF_MEMORY;
  size_t pages = (size + PAGE - 1) & -PAGE;
  char *memory = mmap(NULL, pages + PAGE, 3, 0x22, -1, 0);
  mprotect(memory + pages, PAGE, 0);
  *address = memset(memory + pages - size, 255, size);
  allocations[allocation_count++] = (typeof(*allocations)){*address, size, kind};
  return used += kind == DEVICE ? size : 0, OK;
}

// Freed memory cannot be touched again, by work that was still queued either.
static int release(char *address) {
  for (int i = 0; i < allocation_count; i++) {
    if (allocations[i].start != address) continue;
    mmap((void *)((size_t)address & -PAGE), allocations[i].size, 0, 0x32, -1, 0);
    used -= allocations[i].kind == DEVICE ? allocations[i].size : 0;
    return allocations[i] = allocations[--allocation_count], OK;
  }
  return INVALID;
}

API(Malloc)(char **address, size_t size) { return allocate(address, size, DEVICE); }
API(Free)(char *address) { return release(address); }
#ifdef HIP
API(HostMalloc)(char **address, size_t size) { return allocate(address, size, PINNED); }
API(HostFree)(char *address) { return release(address); }
#else
API(HostAlloc)(char **address, size_t size) { return allocate(address, size, PINNED); }
API(FreeHost)(char *address) { return release(address); }
#endif

// A copy reads its source as late as it can, and spoils a destination on the host as early as it can.
API(MemcpyAsync)(char *to, char *from, size_t size, int direction, void *on) {
  if (!size) return OK;
  for (size_t end = 0; end < 2; end++) {
    size_t at = end * (size - 1);
    if (is_device_memory(to + at) != (direction != 2) || is_device_memory(from + at) != (direction != 1)) return INVALID;
  }
  Job *job = enqueue(on, run_copy);
  job->to = to, job->from = from, job->size = size;
  if (direction == 2) memset(to, 255, size), bytes_to_host += size;
  if (direction == 1) bytes_to_device += size;
  pageable_copies += memory_kind(to) == PAGEABLE || memory_kind(from) == PAGEABLE;
  return OK;
}

static void run_fill(Job *job) { memset(job->to, job->shape[0], job->size); }

API(MemsetAsync)(char *to, int value, size_t size, void *on) {
  if (!is_device_memory(to) || !is_device_memory(to + size - 1)) return INVALID;
  Job *job = enqueue(on, run_fill);
  return job->to = to, job->shape[0] = value, job->size = size, OK;
}

API(MemGetInfo)(size_t *available, size_t *total) { return *available = capacity - used, *total = capacity, OK; }
API(SetDevice)(int number) { return number ? INVALID : OK; }
API(StreamCreateWithFlags)(Queue **on) { return stream_count == MAX_STREAMS ? INVALID : (*on = &streams[stream_count++], OK); }
API(StreamSynchronize)(Queue *on) { return capture ? INVALID : (run_until(on, on->first ? on->last : NULL), OK); }
API(StreamBeginCapture)(Queue *on) { return captured_stream = on, capture = calloc(1, sizeof *capture), OK; }
API(StreamEndCapture)(void *on, Queue **graph) { return *graph = capture, capture = NULL, OK; }
API(GraphInstantiateWithFlags)(Queue **runnable, Queue *graph) { return *runnable = graph, OK; }
API(GraphLaunch)(Queue *graph, void *on) { return graph_launches++, enqueue(on, run_graph)->from = graph, OK; }
API(StreamDestroy)(void) { return OK; }
API(GraphDestroy)(void) { return OK; }
API(GraphExecDestroy)(void) { return OK; }

API(EventCreateWithFlags)(Event **event, unsigned flags) { return (*event = calloc(1, sizeof **event))->is_timed = !(flags & 2), OK; }
API(EventRecord)(Event *event, Queue *on) { return capture ? INVALID : ((event->pending = enqueue(event->stream = on, run_event))->to = event, OK); }
API(EventSynchronize)(Event *event) { return run_until(event->stream, event->pending), OK; }
API(EventDestroy)(void) { return OK; }

API(EventElapsedTime)(float *milliseconds, Event *start, Event *end) {
  if (!start->is_timed || !end->is_timed || !start->stream || !end->stream || start->pending || end->pending) return INVALID;
  return *milliseconds = end->milliseconds - start->milliseconds, OK;
}

#ifdef HIP

// Nothing here can run AMD's code. The test sets these two, and checks each launch against the code object.
int (*check_image)(const void *image);
int (*check_launch)(const char *kernel, const unsigned *shape, const void *arguments, size_t size);

const char *hipGetErrorString(int status) { return status == OUT_OF_MEMORY ? "out of memory" : "invalid argument"; }
API(GetDeviceProperties)(char *properties) { return strcpy(properties + 396, getenv("FAKE_GPU")), OK; }
API(ModuleLoadData)(const void **module, const void *image) { return check_image(*module = image); }
API(ModuleUnload)(void) { return OK; }
API(ModuleGetFunction)(char **kernel, void *module, const char *name) { return *kernel = strdup(name), OK; }

// The sampler is the one kernel whose result the host reads, and token 0 is always a token.
static void run_sample(Job *job) { memset(job->to, 0, job->size); }

API(ModuleLaunchKernel)(char *kernel, unsigned gx, unsigned gy, unsigned gz, unsigned bx, unsigned by, unsigned bz,
                        unsigned shared, void *on, void **parameters, void **extra) {
  if (shared || parameters || extra[0] != (void *)1 || extra[2] != (void *)2 || extra[4] != (void *)3) return INVALID;
  Job *job = enqueue(on, run_sample);
  if (!strncmp(kernel, "sample_", 7)) job->to = *(void **)extra[1], job->size = 16 * gx;
  kernel_launches++;
  return check_launch(kernel, (unsigned[]){gx, gy, gz, bx, by, bz}, extra[1], *(size_t *)extra[3]);
}

#else

// A "cubin" is the path of the kernels, compiled for this CPU against kernel.h.
typedef struct { void (*launch)(const unsigned *shape, uint64_t *arguments); int sizes[MAX_ARGUMENTS], allowed_shared; } Kernel;
typedef struct { unsigned shape[7]; void *stream; } LaunchConfig;  // the grid, the block and shared bytes

static void do_nothing(const unsigned *shape, uint64_t *arguments) {}
static Kernel skipped = {do_nothing};
static void run_kernel(Job *job) { ((Kernel *)job->from)->launch(job->shape, job->arguments); }

// A kernel must ask for more than 48 KiB of shared memory, and the smallest GPUs give it no more than 99. Both limits
// count its static arrays too, for which 1 KiB stands.
int cuFuncSetAttribute(Kernel *kernel, int which, int bytes) { return which != 8 || (kernel->allowed_shared = bytes) > 98 << 10; }

int cuLaunchKernelEx(const LaunchConfig *config, Kernel *kernel, void **parameters) {
  if (kernel != &skipped && config->shape[6] > 47 << 10 && config->shape[6] > kernel->allowed_shared) return INVALID;
  for (int i = 0; i < 6; i++) if (!config->shape[i] || (i && config->shape[i] > (i < 3 ? 65535 : 1024))) return INVALID;
  Job *job = enqueue(config->stream, run_kernel);
  job->from = kernel;
  memcpy(job->shape, config->shape, sizeof job->shape);
  for (int i = 0; kernel->sizes[i]; i++) memcpy(&job->arguments[i], parameters[i], kernel->sizes[i]);
  last_blocks = config->shape[0] * config->shape[1] * config->shape[2];
  return kernel_launches++, OK;
}

// Real machine code loads too, for tests that skip all its kernels.
int cuModuleLoadData(void **module, const char *image) { return capture || !(*module = *image == 127 ? &skipped : dlopen(image, 2)); }
int cuModuleGetFunction(void **kernel, void *module, const char *name) {
  char symbol[200];
  if (*skipped_kernel && !strncmp(name, skipped_kernel, strlen(skipped_kernel))) return *kernel = &skipped, OK;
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
UNUSED(cuDeviceGetName) UNUSED(cuGetErrorString) UNUSED(cuTensorMapEncodeTiled)
UNUSED(cudaDeviceGetAttribute) UNUSED(cudaEventCreate) UNUSED(cudaGetDeviceCount)
UNUSED(cudaGetDeviceProperties) UNUSED(cudaGetErrorName) UNUSED(cudaGetLastError) UNUSED(cudaGraphInstantiate)
UNUSED(cudaMallocHost) UNUSED(cudaMemcpyPeerAsync) UNUSED(cudaPeekAtLastError) UNUSED(cudaStreamCreate)
UNUSED(cudaStreamWaitEvent)

#endif
