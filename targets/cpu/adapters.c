// LoRA's two products, which every matmul kernel calls (linear.py). They serve any shape and rank, so a plan is not
// compiled for its adapters. runtime/lora/packing.py draws the layout, and runtime/executor/cpu/adapters.py fills in
// the structures, which must stay as they are for as long as earlier plans are to run.
//
// Every row is computed as one of a whole tile, by one loop and in one order, so it has the same bits in any batch.

#include <stddef.h>
#include <stdint.h>

enum { LANES = 16, TILE_ROWS = 4, LINES_AHEAD = 64 };

typedef float Floats __attribute__((vector_size(4 * LANES), aligned(4)));
typedef int16_t Line __attribute__((vector_size(2 * LANES)));

typedef struct {
  int32_t rank, line, scale, divisor;
} Entry;

typedef struct {
  const void *weights;   // the first tensor of its first matrix, since all layers share one kernel
  const float *norm;     // or NULL
  const Entry *entries;  // [adapter, matrix]
  int32_t inputs, matrices, blocks;
  float epsilon;
} Call;

typedef struct {
  int32_t adapter, count, rows[TILE_ROWS];  // the rows ascend, and the last fills any spare places
} Tile;

typedef struct {
  const Tile *tiles;
  int32_t num_tiles, count;
} Rows;

typedef struct {
  const Line *codes;
  const float *scales;
  float *shrunk;  // [tile, matrix, row, rank]
  const Call *calls;
  int32_t num_calls;
  Rows tokens, logits;  // the last matmuls see only the rows that have logits. If both count the same, they are
  const Call *call;     // these three are of the kernel that is running
  const Rows *rows;
  const float *input;
} Adapters;

int precast_pool_for(int tasks, void (*body)(int task, void *closure), void *closure);

static _Thread_local Adapters *attached;

#define WIDE __attribute__((min_vector_width(32 * LANES)))

// sums[row] = the sum over i of rows[row][i] * factors[i] * lines[i], where `factors` may be NULL.
static inline __attribute__((always_inline)) void multiply(
    const Line *lines, int count, const float *const rows[], const float *factors, Floats sums[]) {
  for (int row = 0; row < TILE_ROWS; row++) sums[row] = (Floats){0};
#pragma nounroll
  for (int i = 0; i < count; i++) {
    __builtin_prefetch(lines + i + LINES_AHEAD);
    Floats weights = __builtin_convertvector(lines[i], Floats);
    if (factors) weights *= factors[i];
    for (int row = 0; row < TILE_ROWS; row++) sums[row] += weights * rows[row][i];
  }
}

WIDE __attribute__((noinline)) static float inverse_rms(const float *row, int size, float epsilon) {
  Floats squares = {0};
  float total = 0;
  int i = 0;
#pragma nounroll
  for (; i + LANES <= size; i += LANES) squares += *(const Floats *)(row + i) * *(const Floats *)(row + i);
#pragma nounroll
  for (; i < size; i++) total += row[i] * row[i];
  for (int lane = 0; lane < LANES; lane++) total += squares[lane];
  return 1 / __builtin_sqrtf(total / size + epsilon);
}

static float *shrunk_row(const Adapters *adapters, int tile, int matrix, int row) {
  const Call *call = adapters->call;
  return adapters->shrunk + (((size_t)tile * call->matrices + matrix) * TILE_ROWS + row) * call->blocks * LANES;
}

// A task is one tile and 16 ranks of one matrix.
WIDE static void shrink(int task, void *closure) {
  const Adapters *adapters = closure;
  const Call *call = adapters->call;
  int block = task % call->blocks, matrix = task / call->blocks % call->matrices;
  int number = task / call->blocks / call->matrices;
  const Tile *tile = &adapters->rows->tiles[number];
  Entry entry = call->entries[tile->adapter * call->matrices + matrix];
  if (block * LANES >= entry.rank) return;
  const Line *lines = adapters->codes + entry.line + (size_t)block * call->inputs;
  const float *rows[TILE_ROWS];
  for (int row = 0; row < TILE_ROWS; row++) rows[row] = adapters->input + (size_t)tile->rows[row] * call->inputs;
  Floats sums[TILE_ROWS];
  if (call->norm) {
    multiply(lines, call->inputs, rows, call->norm, sums);
  } else {
    multiply(lines, call->inputs, rows, NULL, sums);
  }
  Floats scales = *(const Floats *)(adapters->scales + entry.scale + block * LANES);
  for (int row = 0; row < TILE_ROWS; row++) {
    float factor = call->norm && row < tile->count ? inverse_rms(rows[row], call->inputs, call->epsilon) : 1;
    *(Floats *)(shrunk_row(adapters, number, matrix, row) + block * LANES) = sums[row] * factor * scales;
  }
}

// The kernels that this thread calls from now on apply these adapters, or with NULL none.
void precast_adapters_attach(Adapters *adapters) { attached = adapters; }

// Multiply a kernel's input by each A. Return what `precast_adapters_expand` takes, or 0 if there is nothing to add.
intptr_t precast_adapters_shrink(const void *weights, const float *input, int64_t count) {
  Adapters *adapters = attached;
  if (!adapters) return 0;
  const Rows *rows = count == adapters->tokens.count ? &adapters->tokens : &adapters->logits;
  const Call *call = adapters->calls, *end = call + adapters->num_calls;
  while (call < end && call->weights != weights) call++;
  if (call == end || !rows->num_tiles) return 0;
  adapters->call = call;
  adapters->rows = rows;
  adapters->input = input;
  precast_pool_for(rows->num_tiles * call->matrices * call->blocks, shrink, adapters);
  return (intptr_t)adapters;
}

// Multiply by 16 outputs of each B, from `column`, and add that to a matrix's products with rows `first` to `end`.
WIDE int precast_adapters_expand(
    intptr_t shrunk, int64_t matrix, int64_t column, int64_t first, int64_t end, float *products, int64_t stride) {
  const Adapters *adapters = (const Adapters *)shrunk;
  const Call *call = adapters->call;
  for (int number = 0; number < adapters->rows->num_tiles; number++) {
    const Tile *tile = &adapters->rows->tiles[number];
    if (tile->rows[0] >= end || tile->rows[TILE_ROWS - 1] < first) continue;
    Entry entry = call->entries[tile->adapter * call->matrices + matrix];
    if (!entry.rank) continue;
    size_t lines_of_a = (size_t)(entry.rank + LANES - 1) / LANES * call->inputs;
    const float *rows[TILE_ROWS];
    for (int row = 0; row < TILE_ROWS; row++) rows[row] = shrunk_row(adapters, number, matrix, row);
    Floats sums[TILE_ROWS];
    multiply(adapters->codes + entry.line + lines_of_a + column / LANES * entry.rank, entry.rank, rows, NULL, sums);
    for (int row = 0; row < TILE_ROWS; row++) {
      int64_t own = tile->rows[row];
      if (entry.divisor) sums[row] /= *(const Floats *)(adapters->scales + entry.divisor + column);
      if (row < tile->count && first <= own && own < end) *(Floats *)(products + (own - first) * stride) += sums[row];
    }
  }
  return 0;
}
