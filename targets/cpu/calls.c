// Call a step's kernels one after another, with arguments that the runtime has laid out once
// (runtime/executor/cpu/native_step.py). TVM's virtual machine takes a twentieth of a small model's step to do this.

#include <stdint.h>

typedef struct {  // TVMFFIAny
  int32_t type, unused;
  int64_t value;
} Any;

typedef struct {
  int (*kernel)(void *handle, const Any *arguments, int32_t count, Any *result);
  const Any *arguments;
  int64_t count;
} Call;

// `run_calls(address, count)`, as a function of TVM's, so that a kernel's error reaches Python.
int __tvm_ffi_run_calls(void *handle, const Any *arguments, int32_t count, Any *result) {
  const Call *calls = (const Call *)arguments[0].value;
  for (const Call *call = calls; call < calls + arguments[1].value; call++) {
    int status = call->kernel(handle, call->arguments, call->count, result);
    if (status) return status;
  }
  return 0;
}
