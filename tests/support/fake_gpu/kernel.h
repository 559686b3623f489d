// Enough of CUDA C++ to run TVM's kernels on an x86-64 CPU. Blocks run one after another. Each thread is a coroutine
// that runs until it must wait for others, and blocks take their threads in alternating order, so that a missing
// barrier gives a wrong answer. Shared memory starts each block as NaN.

#include <stdint.h>

extern "C" {
int dprintf(int, const char *, ...);
[[noreturn]] void abort();
float expf(float), logf(float), sqrtf(float), erff(float), sinf(float), cosf(float), powf(float, float), fabsf(float);
float floorf(float), ceilf(float), nearbyintf(float), tanhf(float);
extern char __start_shared[], __stop_shared[];
}

#define __global__
#define __launch_bounds__(...)
#define __shared__ static __attribute__((section("shared")))
#define __align__(bytes) __attribute__((aligned(bytes)))

using half = _Float16;
using uint = unsigned;
using uchar = unsigned char;
using ushort = unsigned short;
struct alignas(16) float4 { float x, y, z, w; };
struct alignas(16) int4 { int x, y, z, w; };
struct alignas(16) uint4 { uint x, y, z, w; };
template <class T> T min(T a, T b) { return b < a ? b : a; }
template <class T> T max(T a, T b) { return a < b ? b : a; }
static struct { uint x, y, z; } threadIdx, blockIdx;

namespace emulator {

constexpr int MAX_THREADS = 1024, STACK_WORDS = 1 << 13;
__shared__ char never_empty;
alignas(16) static void *stacks[MAX_THREADS][STACK_WORDS], *suspended[MAX_THREADS], *scheduler;
static uint threads, progress;
static void (*body)(uint64_t *);
static uint64_t *arguments;

__attribute__((naked)) static void transfer(void **from, void *to) {
  asm("push %rbx; push %rbp; push %r12; push %r13; push %r14; push %r15; mov %rsp, (%rdi); mov %rsi, %rsp;"
      "pop %r15; pop %r14; pop %r13; pop %r12; pop %rbp; pop %rbx; ret");
}

static void pause() { transfer(&suspended[threadIdx.x], scheduler); asm volatile("" ::: "memory"); }

struct Barrier {
  uint arrived, round;
  void wait(uint count) {
    uint mine = round;
    progress++;
    if (++arrived == count) arrived = 0, round++;
    while (round == mine) pause();
  }
};
static Barrier block_barrier, warp_barriers[MAX_THREADS / 32];

static void run_thread() {
  void *unused;
  body(arguments), progress++, suspended[threadIdx.x] = nullptr, transfer(&unused, scheduler);
}

static void run_block(bool backwards) {
  __builtin_memset(__start_shared, 255, __stop_shared - __start_shared);
  for (uint i = 0; i < threads; i++) stacks[i][STACK_WORDS - 2] = (void *)run_thread, suspended[i] = &stacks[i][STACK_WORDS - 8];
  for (bool alive = true; alive;) {
    alive = false, progress = 0;
    for (uint i = 0; i < threads; i++) {
      if (!suspended[threadIdx.x = backwards ? threads - 1 - i : i]) continue;
      transfer(&scheduler, suspended[threadIdx.x]);
      asm volatile("" ::: "memory");
      alive = true;
    }
    if (alive && !progress) dprintf(2, "some threads never reached a barrier\n"), abort();
  }
}

template <void (*kernel)(uint64_t *)> void launch(const uint *shape, uint64_t *values) {
  static uint blocks;
  body = kernel, arguments = values, threads = shape[3];
  for (blockIdx.z = 0; blockIdx.z < shape[2]; blockIdx.z++)
    for (blockIdx.y = 0; blockIdx.y < shape[1]; blockIdx.y++)
      for (blockIdx.x = 0; blockIdx.x < shape[0]; blockIdx.x++) run_block(blocks++ % 2);
}

struct Kernel { void (*launch)(const uint *, uint64_t *); int sizes[64]; };

}  // namespace emulator

static void __syncthreads() { emulator::block_barrier.wait(emulator::threads); }

template <class T> T __shfl_xor_sync(uint, T value, int distance) {
  static T offered[emulator::MAX_THREADS];
  auto &warp = emulator::warp_barriers[threadIdx.x / 32];
  offered[threadIdx.x] = value, warp.wait(32);
  T taken = offered[threadIdx.x ^ distance];
  return warp.wait(32), taken;
}

// A fragment is spread over a warp in a way that CUDA does not specify. Here its first lane holds all of it.
namespace nvcuda::wmma {

struct matrix_a; struct matrix_b; struct accumulator;
struct row_major { enum { transposed = 0 }; };
struct col_major { enum { transposed = 1 }; };
enum { mem_row_major };
template <class Use, int, int, int, class T, class Order = void> struct fragment { float at[16][16]; };

template <class F> void each(F visit) { for (int i = 0; i < 256 && threadIdx.x % 32 == 0; i++) visit(i / 16, i % 16); }

static void require_aligned(const void *tile, int row_bytes) {
  if ((uintptr_t)tile % 32 || row_bytes % 16) dprintf(2, "a wmma tile is misaligned\n"), abort();
}

template <class F> void fill_fragment(F &f, float value) { each([&](int i, int j) { f.at[i][j] = value; }); }

template <class Use, class Order> void load_matrix_sync(fragment<Use, 16, 16, 16, half, Order> &f, const half *tile, int stride) {
  require_aligned(tile, 2 * stride);
  each([&](int i, int j) { f.at[i][j] = tile[Order::transposed ? j * stride + i : i * stride + j]; });
}

template <class F> void store_matrix_sync(float *tile, F &f, int stride, int) {
  require_aligned(tile, 4 * stride);
  each([&](int i, int j) { tile[i * stride + j] = f.at[i][j]; });
}

template <class C, class A, class B> void mma_sync(C &sum, A &a, B &b, C &start) {
  each([&](int i, int j) {
    float total = start.at[i][j];
    for (int k = 0; k < 16; k++) total += a.at[i][k] * b.at[k][j];
    sum.at[i][j] = total;
  });
}

}  // namespace nvcuda::wmma
