// What `precast bench` measures with: a clock around the kernels, and loops that run at the machine's limits.

#include <stddef.h>
#include <stdint.h>

enum { CLOCK_MONOTONIC = 1, LINE = 64, STREAMS = 8, SKEW = 17 * LINE };  // the skew keeps streams in different cache sets

typedef struct {
  int64_t seconds, nanoseconds;
} Time;

int clock_gettime(int clock, Time *time);

static _Thread_local Time *next_stamp, *end_of_stamps;

void precast_stamps_start(Time *stamps, size_t count) {
  next_stamp = stamps;
  end_of_stamps = stamps + count;
}

// Every kernel calls this first and last.
int precast_stamp(void) {
  if (next_stamp < end_of_stamps) clock_gettime(CLOCK_MONOTONIC, next_stamp++);
  return 0;
}

// Touch every cache line, in several streams: one alone does not keep a core's memory busy.
void precast_read(const volatile char *memory, size_t size) {
  size_t length = size / STREAMS / LINE * LINE - SKEW;
#pragma nounroll  // unrolled, it reads a third slower on Zen 3
  for (size_t i = 0; i < length; i += LINE) {
    for (int stream = 0; stream < STREAMS; stream++) {
      memory[stream * length + i];
      memory[stream * length + i + LINE / 2];
    }
  }
}

// `precast_multiply_<target>_<format>(rounds)` runs the fewest instructions that multiply and add that format exactly,
// on registers alone, and returns how many products that made.
#define EACH_SUM(step) step(0) step(1) step(2) step(3) step(4) step(5) step(6) step(7) step(8) step(9) step(10) step(11)
#define MULTIPLY(name, step, products)                                                 \
  int64_t precast_multiply_##name(int64_t rounds) {                                    \
    __asm__ volatile(CLEAR ::: REGISTERS);                                             \
    for (int64_t i = 0; i < rounds; i++) __asm__ volatile(EACH_SUM(step)::: REGISTERS); \
    __asm__ volatile(CLEAR ::: REGISTERS);                                             \
    return rounds * 12 * products;                                                     \
  }

#if defined(__x86_64__)
#define REGISTER(n) "xmm" #n,
#define REGISTERS EACH_SUM(REGISTER) "xmm12", "xmm13", "xmm14", "xmm15"
#define CLEAR "vzeroall"
#define NIBBLES(n) "vpmaddubsw %%ymm14, %%ymm15, %%ymm13; vpaddw %%ymm13, %%ymm" #n ", %%ymm" #n ";"
#define PAIRS(n) \
  "vpmaddubsw %%ymm14, %%ymm15, %%ymm13; vpmaddwd %%ymm14, %%ymm13, %%ymm13; vpaddd %%ymm13, %%ymm" #n ", %%ymm" #n ";"
#define FLOATS(n) "vfmadd231ps %%ymm14, %%ymm15, %%ymm" #n ";"
#define WIDE_NIBBLES(n) "vpmaddubsw %%zmm14, %%zmm15, %%zmm13; vpaddw %%zmm13, %%zmm" #n ", %%zmm" #n ";"
#define WIDE_PAIRS(n) \
  "vpmaddubsw %%zmm14, %%zmm15, %%zmm13; vpmaddwd %%zmm14, %%zmm13, %%zmm13; vpaddd %%zmm13, %%zmm" #n ", %%zmm" #n ";"
#define WIDE_BYTES(n) "vpdpbusd %%zmm14, %%zmm15, %%zmm" #n ";"
#define WIDE_FLOATS(n) "vfmadd231ps %%zmm14, %%zmm15, %%zmm" #n ";"
MULTIPLY(avx2_int4, NIBBLES, 32)
MULTIPLY(avx2_int8, PAIRS, 32)
MULTIPLY(avx2_float, FLOATS, 8)
MULTIPLY(avx512_int4, WIDE_NIBBLES, 64)
MULTIPLY(avx512_int8, WIDE_PAIRS, 64)
MULTIPLY(avx512_float, WIDE_FLOATS, 16)
MULTIPLY(avx512vnni_int4, WIDE_BYTES, 64)
MULTIPLY(avx512vnni_int8, WIDE_BYTES, 64)
MULTIPLY(avx512vnni_float, WIDE_FLOATS, 16)
#else
#define REGISTER(n) "v" #n,
#define REGISTERS EACH_SUM(REGISTER) "v15"
#define ZERO(n) "movi v" #n ".4s, 0;"
#define CLEAR EACH_SUM(ZERO) ZERO(15)
#define BYTES(n) ".arch_extension dotprod; sdot v" #n ".4s, v15.16b, v15.16b;"
#define FLOATS(n) "fmla v" #n ".4s, v15.4s, v15.4s;"
MULTIPLY(arm64_int4, BYTES, 16)
MULTIPLY(arm64_int8, BYTES, 16)
MULTIPLY(arm64_float, FLOATS, 4)
#endif
