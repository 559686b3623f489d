// Enough of CUDA C++ to run TVM's kernels on an x86-64 CPU. Blocks run one after another. Each thread is a coroutine
// that runs until it must wait for others. A wave goes as far as it can before the next starts, and blocks take their
// threads in alternating order, so that a missing barrier gives a wrong answer. Shared memory starts each block as NaN,
// and an asynchronous copy makes its destination NaN until it is waited for.

#include <stdint.h>

#include "layouts.h"

extern "C" {
int dprintf(int, const char *, ...);
[[noreturn]] void abort();
float expf(float), logf(float), sqrtf(float), erff(float), sinf(float), cosf(float), powf(float, float), fabsf(float);
float floorf(float), ceilf(float), nearbyintf(float), tanhf(float), exp2f(float);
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
struct alignas(8) float2 { float x, y; };
struct alignas(8) int2 { int x, y; };
struct alignas(16) float4 { float x, y, z, w; };
struct alignas(16) int4 { int x, y, z, w; };
struct alignas(16) uint4 { uint x, y, z, w; };
template <class T> T min(T a, T b) { return b < a ? b : a; }
template <class T> T max(T a, T b) { return a < b ? b : a; }
static struct { uint x, y, z; } threadIdx, blockIdx;

namespace emulator {

constexpr int MAX_THREADS = 1024, MAX_WAVE = 64, STACK_WORDS = 1 << 13, MAX_COPIES = 128, GUARD = 4096;
__attribute__((used)) __shared__ char never_empty;
alignas(1024) static unsigned char dynamic_shared[(99 << 10) + GUARD];
alignas(16) static void *stacks[MAX_THREADS][STACK_WORDS], *suspended[MAX_THREADS], *scheduler;
static uint threads, dynamic_bytes, progress;
static void (*body)(uint64_t *);
static uint64_t *arguments;

static void require(bool holds, const char *fault) { if (!holds) dprintf(2, "%s\n", fault), abort(); }

__attribute__((naked)) static void transfer(void **from, void *to) {
  asm("push %rbx; push %rbp; push %r12; push %r13; push %r14; push %r15; mov %rsp, (%rdi); mov %rsi, %rsp;"
      "pop %r15; pop %r14; pop %r13; pop %r12; pop %rbp; pop %rbx; ret");
}

struct Barrier;
static struct { Barrier *barrier; uint round; } waiting[MAX_THREADS];

struct Barrier {
  uint arrived, round;
  bool is_last(uint count) { return arrived + 1 == count; }
  __attribute__((noinline)) void wait(uint count) {
    if (++arrived == count) return arrived = 0, round++, void();
    waiting[threadIdx.x] = {this, round};
    transfer(&suspended[threadIdx.x], scheduler);
    asm volatile("" ::: "memory");
  }
};
static Barrier block_barrier, wave_barriers[2][MAX_THREADS / 32];
static Barrier &wave_barrier(int lanes) { return wave_barriers[lanes / MAX_WAVE][threadIdx.x / lanes]; }

// A thread's copies that it has not yet waited for, in a ring.
static struct Copies {
  struct { void *to; const void *from; uint group; } ring[MAX_COPIES];
  uint first, end, groups;
} copies[MAX_THREADS];

static void run_thread() {
  void *unused;
  copies[threadIdx.x].first = copies[threadIdx.x].end;
  body(arguments), suspended[threadIdx.x] = nullptr, transfer(&unused, scheduler);
}

// Run each of the threads from `first` on that can go on, and return whether any could.
static bool run_wave(uint first, bool backwards) {
  uint before = progress;
  for (uint i = first; i < min(first + MAX_WAVE, threads); i++) {
    auto &[barrier, round] = waiting[threadIdx.x = backwards ? threads - 1 - i : i];
    if (!suspended[threadIdx.x] || (barrier && barrier->round == round)) continue;
    barrier = nullptr, progress++, transfer(&scheduler, suspended[threadIdx.x]);
    asm volatile("" ::: "memory");
  }
  return progress != before;
}

static void run_block(bool backwards) {
  __builtin_memset(__start_shared, 255, __stop_shared - __start_shared);
  __builtin_memset(dynamic_shared, 255, dynamic_bytes ? dynamic_bytes + GUARD : 0);
  for (uint i = 0; i < threads; i++) stacks[i][STACK_WORDS - 2] = (void *)run_thread, suspended[i] = &stacks[i][STACK_WORDS - 8];
  for (uint before = progress - 1; before != progress;) {
    before = progress;
    for (uint first = 0; first < threads; first += MAX_WAVE) while (run_wave(first, backwards)) {}
  }
  for (uint i = 0; i < threads; i++) require(!suspended[i], "some threads never reached a barrier");
  for (uint i = 0; dynamic_bytes && i < GUARD; i += 2) require(dynamic_shared[dynamic_bytes + i] == 255, "shared memory was overrun");
}

// `shape` is the grid, the block and the bytes of dynamic shared memory.
template <void (*kernel)(uint64_t *)> void launch(const uint *shape, uint64_t *values) {
  static uint blocks;
  body = kernel, arguments = values, threads = shape[3], dynamic_bytes = shape[6];
  for (blockIdx.z = 0; blockIdx.z < shape[2]; blockIdx.z++)
    for (blockIdx.y = 0; blockIdx.y < shape[1]; blockIdx.y++)
      for (blockIdx.x = 0; blockIdx.x < shape[0]; blockIdx.x++) run_block(blocks++ % 2);
}

struct Kernel { void (*launch)(const uint *, uint64_t *); int sizes[64], allowed_shared; };

struct E4m3 {
  uint8_t bits;
  operator float() const {
    if ((bits & 127) == 127) return __builtin_nanf("");
    int exponent = bits >> 3 & 15, mantissa = bits & 7;
    return (bits & 128 ? -1 : 1) * (exponent ? (8 + mantissa) << (exponent - 1) : mantissa) / 512.0f;
  }
};

// Each lane offers its registers, and the last to arrive multiplies. Sums of int8 products this short are exact floats.
template <class Layout, class Element, class Sum> __attribute__((noinline)) void multiply(Sum *sums, const int *words) {
  using Row = float __attribute__((ext_vector_type(Layout::N)));
  static struct { Sum *sums; const Element *elements; } offers[MAX_THREADS];
  offers[threadIdx.x] = {sums, (const Element *)words};
  Barrier &barrier = wave_barrier(Layout::lanes);
  if (barrier.is_last(Layout::lanes)) {
    auto *wave = offers + threadIdx.x / Layout::lanes * Layout::lanes;
    float a[16][Layout::K];
    Row b[Layout::K], d[16] = {};
    constexpr int distinct = 16 * Layout::K / Layout::in_a;  // any further lanes must repeat these
    for (int lane = 0; lane < Layout::lanes; lane++) {
      const Element *own = wave[lane].elements;
      if (lane >= distinct) {
        require(!__builtin_memcmp(own, wave[lane - distinct].elements, (Layout::in_a + Layout::in_b) * sizeof *own), "mirrored lanes differ");
        continue;
      }
      _Pragma("unroll") for (int i = 0; i < Layout::in_a; i++) a[Layout::a(lane, i).outer][Layout::a(lane, i).inner] = own[i];
      _Pragma("unroll") for (int i = 0; i < Layout::in_b; i++) ((float *)&b[Layout::b(lane, i).inner])[Layout::b(lane, i).outer] = own[Layout::in_a + i];
    }
    for (int k = 0; k < Layout::K; k++) _Pragma("unroll") for (int m = 0; m < 16; m++) d[m] += a[m][k] * b[k];
    for (int lane = 0; lane < Layout::lanes; lane++)
      for (int i = 0; i < Layout::in_d; i++) wave[lane].sums[i] += (Sum)((float *)&d[Layout::d(lane, i).outer])[Layout::d(lane, i).inner];
  }
  barrier.wait(Layout::lanes);
}

struct Halves { half low, high; };

}  // namespace emulator

#define DEFINE_INSTRUCTION(name, Layout, Element, Sum) \
  template <class... Words> void name(Sum *sums, Words... listed) { \
    using namespace emulator; \
    int words[] = {listed...}; \
    static_assert(sizeof words == (Layout::in_a + Layout::in_b) * sizeof(Element)); \
    multiply<Layout, Element>(sums, words); \
  }
EACH_MATRIX_INSTRUCTION(DEFINE_INSTRUCTION)

static void __syncthreads() { emulator::block_barrier.wait(emulator::threads); }
static void __threadfence() {}
static int atomicAdd(int *counter, int amount) { return (*counter += amount) - amount; }

// A distance of 32 is for a wave of 64 lanes.
template <class T> __attribute__((noinline)) T __shfl_xor_sync(uint, T value, int distance) {
  static T *offered[emulator::MAX_THREADS];
  int lanes = distance < 32 ? 32 : 64;
  auto &barrier = emulator::wave_barrier(lanes);
  offered[threadIdx.x] = &value;
  if (barrier.is_last(lanes)) {
    T **wave = offered + threadIdx.x / lanes * lanes;
    for (int i = 0; i < lanes; i++) if (T own = *wave[i]; i & distance) *wave[i] = *wave[i ^ distance], *wave[i ^ distance] = own;
  }
  return barrier.wait(lanes), value;
}

__attribute__((noinline)) static void precast_copy(void *to, const void *from) {
  using namespace emulator;
  Copies &own = copies[threadIdx.x];
  require(((uintptr_t)to | (uintptr_t)from) % 16 == 0, "a copy is misaligned");
  require((uintptr_t)to - (uintptr_t)dynamic_shared < dynamic_bytes, "a copy misses shared memory");
  require(own.end - own.first < MAX_COPIES, "too many copies were never waited for");
  __builtin_memset(to, 255, 16);
  own.ring[own.end++ % MAX_COPIES] = {to, from, own.groups};
}

static void precast_commit() { emulator::copies[threadIdx.x].groups++; }

template <int pending> __attribute__((noinline)) void precast_wait() {
  for (auto &own = emulator::copies[threadIdx.x]; own.first != own.end; own.first++) {
    auto &copy = own.ring[own.first % emulator::MAX_COPIES];
    if (own.groups - copy.group <= pending) break;
    __builtin_memcpy(copy.to, copy.from, 16);
  }
}

static int precast_pack_halves(float low, float high) { return __builtin_bit_cast(int, emulator::Halves{(half)low, (half)high}); }
template <int high> static int precast_repeat_half(int word) { return ((unsigned)word >> 16 * high & 0xFFFF) * 0x10001; }

__attribute__((noinline)) static int precast_fma_halves(int a, int b, int c) {
  auto x = __builtin_bit_cast(emulator::Halves, a), y = __builtin_bit_cast(emulator::Halves, b), z = __builtin_bit_cast(emulator::Halves, c);
  return precast_pack_halves((float)x.low * y.low + z.low, (float)x.high * y.high + z.high);
}

static float precast_exp2(float x) { return exp2f(x); }
static int64_t precast_pin(int64_t value) { return value; }
static half __float2half_rn(float x) { return x; }
