// What comes before TVM's source: the integer types, and the instructions that `vendor.py` calls.

#include <cuda/std/cstdint>
using cuda::std::int8_t, cuda::std::int16_t, cuda::std::int32_t, cuda::std::int64_t;
using cuda::std::uint8_t, cuda::std::uint16_t, cuda::std::uint32_t, cuda::std::uint64_t;

#define PRECAST_MMA(name, Sum, kind, instruction) \
  __forceinline__ void name(Sum *sums, int a0, int a1, int a2, int a3, int b0, int b1) { \
    asm volatile(instruction " {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};" \
                 : kind(sums[0]), kind(sums[1]), kind(sums[2]), kind(sums[3]) \
                 : "r"(a0), "r"(a1), "r"(a2), "r"(a3), "r"(b0), "r"(b1)); \
  }

PRECAST_MMA(precast_mma_int8, int, "+r", "mma.sync.aligned.m16n8k32.row.col.s32.s8.s8.s32")
PRECAST_MMA(precast_mma_float16, float, "+f", "mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32")
PRECAST_MMA(precast_mma_e4m3, float, "+f", "mma.sync.aligned.m16n8k32.row.col.f32.e4m3.e4m3.f32")

__forceinline__ void precast_copy(void *to, const void *from) {
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16;"
               :: "r"((unsigned)__cvta_generic_to_shared(to)), "l"(__cvta_generic_to_global(from)) : "memory");
}

__forceinline__ void precast_commit() { asm volatile("cp.async.commit_group;" ::: "memory"); }

template <int pending> __forceinline__ void precast_wait() {
  asm volatile("cp.async.wait_group %0;" :: "n"(pending) : "memory");
}

__forceinline__ int precast_pack_halves(float low, float high) {
  int both;
  asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(both) : "f"(high), "f"(low));
  return both;
}

// Spelled so, it becomes part of the instruction that reads it.
template <int high> __forceinline__ int precast_repeat_half(int word) {
  short halves[2];
  asm("mov.b32 {%0, %1}, %2;" : "=h"(halves[0]), "=h"(halves[1]) : "r"(word));
  asm("mov.b32 %0, {%1, %1};" : "=r"(word) : "h"(halves[high]));
  return word;
}

__forceinline__ int precast_fma_halves(int a, int b, int c) {
  int result;
  asm("fma.rn.f16x2 %0, %1, %2, %3;" : "=r"(result) : "r"(a), "r"(b), "r"(c));
  return result;
}

__forceinline__ float precast_exp2(float x) {
  float result;
  asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(result) : "f"(x));
  return result;
}

__forceinline__ int64_t precast_pin(int64_t value) {
  asm volatile("" : "+l"(value));
  return value;
}
