// Loads a library of kernels and calls them on two threads of its pool. A call on standard input is a line with the
// kernel's name and its number of tensors, then each tensor's type, shape and bytes. The tensors are written back.

#include <dlfcn.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <tvm/ffi/c_api.h>

enum { MAX_TENSORS = 32, MAX_AXES = 8 };
static void *library, *pool;

static void *allocate(int device, int id, uint64_t size, int code, int bits) { return aligned_alloc(64, size + 64 & ~63); }
static int release(int device, int id, void *memory) { return free(memory), 0; }
static void *help(void *unused) { return ((void (*)(void *, int))dlsym(library, "precast_pool_work"))(pool, 1), NULL; }

static void take(void *into, size_t size) {
  if (fread(into, 1, size, stdin) != size) exit(2);
}

int main(int count, char **arguments) {
  if (!(library = dlopen(arguments[1], RTLD_LAZY))) return fputs(dlerror(), stderr), 1;
  *(void **)dlsym(library, "__TVMBackendAllocWorkspace") = allocate;
  *(void **)dlsym(library, "__TVMBackendFreeWorkspace") = release;
  static _Alignas(64) char pool_memory[4096];
  ((void (*)(void *, int))dlsym(library, "precast_pool_attach"))(pool = pool_memory, 2);
  pthread_create(&(pthread_t){0}, NULL, help, NULL);

  char name[100];
  while (scanf("%99s %d", name, &count) == 2 && getchar() == '\n') {
    DLTensor tensors[MAX_TENSORS];
    TVMFFIAny values[MAX_TENSORS], result = {0};
    int64_t shapes[MAX_TENSORS][MAX_AXES], strides[MAX_TENSORS][MAX_AXES], sizes[MAX_TENSORS], header[3];
    for (int i = 0; i < count; i++) {
      take(header, sizeof header);
      take(shapes[i], header[2] * sizeof(int64_t));
      int64_t elements = 1;
      for (int axis = header[2] - 1; axis >= 0; elements *= shapes[i][axis--]) strides[i][axis] = elements;
      sizes[i] = elements * header[1] / 8;
      tensors[i] = (DLTensor){allocate(0, 0, sizes[i], 0, 0), {kDLCPU, 0}, header[2], {header[0], header[1], 1}, shapes[i], strides[i]};
      take(tensors[i].data, sizes[i]);
      values[i] = (TVMFFIAny){.type_index = kTVMFFIDLTensorPtr, .v_ptr = &tensors[i]};
    }
    if (((TVMFFISafeCallType)dlsym(library, name))(NULL, values, count, &result)) return 3;
    for (int i = 0; i < count; i++) fwrite(tensors[i].data, 1, sizes[i], stdout), free(tensors[i].data);
    fflush(stdout);
  }
}
