// Where each lane's elements lie in the operands of a matrix instruction, which computes D[m][n] += A[m][k] * B[k][n].
// Elements are counted through a lane's registers from the lowest bits up. `test_gpu_emulator.py` holds these to the
// vendors' own tables.

namespace emulator {

struct Place { int outer, inner; };  // (m, k) in A, (n, k) in B, and (m, n) in D

template <int in_word> struct Mma {
  static constexpr int lanes = 32, N = 8, K = 8 * in_word, in_a = 4 * in_word, in_b = 2 * in_word, in_d = 4;
  static Place a(int lane, int i) { return {lane / 4 + i / in_word % 2 * 8, (lane % 4 + i / in_word / 2 * 4) * in_word + i % in_word}; }
  static Place b(int lane, int i) { return {lane / 4, (lane % 4 + i / in_word * 4) * in_word + i % in_word}; }
  static Place d(int lane, int i) { return {lane / 4 + i / 2 * 8, lane % 4 * 2 + i % 2}; }
};

template <int in_lane> struct Mfma {
  static constexpr int lanes = 64, N = 16, K = 4 * in_lane, in_a = in_lane, in_b = in_lane, in_d = 4;
  static Place a(int lane, int i) { return {lane % 16, lane / 16 * in_lane + i}; }
  static Place b(int lane, int i) { return a(lane, i); }
  static Place d(int lane, int i) { return {lane / 16 * 4 + i, lane % 16}; }
};

struct Wmma {
  static constexpr int lanes = 32, N = 16, K = 16, in_a = 16, in_b = 16, in_d = 8;
  static Place a(int lane, int i) { return {lane % 16, i}; }
  static Place b(int lane, int i) { return a(lane, i); }
  static Place d(int lane, int i) { return {2 * i + lane / 16, lane % 16}; }
};

}  // namespace emulator

// Each instruction's name, layout, element and sum.
#define EACH_MATRIX_INSTRUCTION(X) \
  X(precast_mma_int8, Mma<4>, int8_t, int) \
  X(precast_mma_e4m3, Mma<4>, E4m3, float) \
  X(precast_mma_float16, Mma<2>, half, float) \
  X(mfma_int8_1, Mfma<4>, int8_t, int) \
  X(mfma_int8_2, Mfma<8>, int8_t, int) \
  X(mfma_float16_2, Mfma<4>, half, float) \
  X(wmma_int8_4, Wmma, int8_t, int) \
  X(wmma_float16_8, Wmma, half, float)
