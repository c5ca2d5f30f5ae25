// The product of two sign matrices on one-bit tensor cores. nvrtc.py puts instructions.cuh first.
//
// A line is a row of a or a column of b. A chunk is 128 signs of one line in 16 bytes, with a set
// bit for -1. The packed layout is [panel of 128 lines][chunk][line]. A step of the product reads 8
// chunks of one panel. Those are 16 contiguous KB, in the tensor cores' own unswizzled layout.
// Hopper has AND but no XOR, so: dot = depth - 2 * ones(a) - 2 * ones(b) + 4 * ones(a & b).
//
// Every block has 256 threads, and every argument 8 bytes.

constexpr int PANEL = 128, STEP_CHUNKS = 8, STAGES = 3, GROUP = 8;
constexpr int CHUNK_BYTES = PANEL * 16, STEP_BYTES = STEP_CHUNKS * CHUNK_BYTES;
constexpr int STAGE_BYTES = 2 * STEP_BYTES;  // in shared memory: a's step, and then b's

// Floats are read as unsigned integers of their width.
template <typename Bits, Bits INFINITE>
struct Floats {
  const Bits* x;
  i64 lines, depth, line_stride, depth_stride;

  __device__ Bits at(i64 line, i64 k) const {
    return line < lines && k < depth ? x[line * line_stride + k * depth_stride] : 0;
  }

  // -0.0 and NaN count as +1, as `x < 0` has it.
  static __device__ bool negative(Bits bits) {
    constexpr Bits SIGN = (Bits)1 << (8 * sizeof(Bits) - 1);
    return bits > SIGN && bits <= (SIGN | INFINITE);
  }

  // For lines that are contiguous. A warp packs one step of one line.
  __device__ void pack_rows(u32* words, int* ones, i64 chunks) const {
    i64 steps = chunks / STEP_CHUNKS, task = blockIdx.x * 8ll + threadIdx.x / 32;
    i64 line = task / PANEL / steps * PANEL + task % PANEL, step = task / PANEL % steps;
    int lane = threadIdx.x % 32;
    Bits values[32];  // all loads are under way before the first is needed
#pragma unroll
    for (int i = 0; i < 32; i++) values[i] = at(line, (step * 32 + i) * 32 + lane);
    u32 mine = 0;
#pragma unroll
    for (int i = 0; i < 32; i++) {
      u32 word = __ballot_sync(~0u, negative(values[i]));
      if (i == lane) mine = word;
    }
    i64 chunk = step * STEP_CHUNKS + lane / 4;
    words[((line / PANEL * chunks + chunk) * PANEL + line % PANEL) * 4 + lane % 4] = mine;
    int count = __reduce_add_sync(~0u, __popc(mine));
    if (lane == 0) atomicAdd(ones + line, count);
  }

  // For lines that lie side by side. A thread packs one chunk of one line.
  __device__ void pack_columns(u32* words, int* ones, i64 chunks) const {
    i64 task = blockIdx.x * 256ll + threadIdx.x;
    i64 line = task / PANEL / chunks * PANEL + task % PANEL, chunk = task / PANEL % chunks;
    u32 word[4] = {};
#pragma unroll
    for (int i = 0; i < 128; i++) word[i / 32] |= u32(negative(at(line, chunk * 128 + i))) << i % 32;
    reinterpret_cast<uint4*>(words)[task] = make_uint4(word[0], word[1], word[2], word[3]);
    atomicAdd(ones + line, __popc(word[0]) + __popc(word[1]) + __popc(word[2]) + __popc(word[3]));
  }
};

#define PACK_KERNEL(WAY, DTYPE, BITS, INFINITE)                                                   \
  extern "C" __global__ void WAY##_##DTYPE(const BITS* x, u32* words, int* ones, i64 lines,       \
                                           i64 depth, i64 line_stride, i64 depth_stride,          \
                                           i64 chunks) {                                          \
    Floats<BITS, INFINITE>{x, lines, depth, line_stride, depth_stride}.WAY(words, ones, chunks);  \
  }
#define PACK_KERNELS(DTYPE, BITS, INFINITE) \
  PACK_KERNEL(pack_rows, DTYPE, BITS, INFINITE) PACK_KERNEL(pack_columns, DTYPE, BITS, INFINITE)

PACK_KERNELS(float16, unsigned short, 0x7C00)
PACK_KERNELS(bfloat16, unsigned short, 0x7F80)
PACK_KERNELS(float32, u32, 0x7F800000u)
PACK_KERNELS(float64, u64, 0x7FF0000000000000ull)

struct Tile {
  i64 top, left;  // in panels

  // Blocks that run together take GROUP panels of a, so that their operands stay in L2.
  __device__ Tile(i64 rows, i64 columns) {
    i64 down = (rows + PANEL - 1) / PANEL, across = (columns + PANEL - 1) / PANEL;
    i64 first = blockIdx.x / (GROUP * across) * GROUP, place = blockIdx.x % (GROUP * across);
    i64 height = down - first < GROUP ? down - first : GROUP;
    top = first + place % height, left = place / height;
  }
};

// Writes (dot + sign(bias[column])) * scale, which saves a layer six launches. bias may be null.
struct Output {
  float* out;
  const int *ones_a, *ones_b;
  const float* bias;
  float scale;
  i64 rows, columns, depth;

  __device__ float sign_of_bias(i64 column) const { return !bias ? 0 : bias[column] < 0 ? -1 : 1; }

  // Stores a tensor core's fragment: two neighbours in `row`, and the two that are 8 rows below.
  __device__ void store(const int* both, i64 row, i64 column) const {
    if (column >= columns) return;
    int2 right = *reinterpret_cast<const int2*>(ones_b + column);
    bool has_second = column + 1 < columns;
    bool in_pairs = columns % 2 == 0 && u64(out) % 8 == 0;  // a caller's `out` may start anywhere
    float first_bias = sign_of_bias(column);
    float second_bias = has_second ? sign_of_bias(column + 1) : 0;
#pragma unroll
    for (int half = 0; half < 2; half++, row += 8) {
      if (row >= rows) continue;
      int base = int(depth) - 2 * ones_a[row];
      float first = (float(base - 2 * right.x + 4 * both[2 * half]) + first_bias) * scale;
      float second = (float(base - 2 * right.y + 4 * both[2 * half + 1]) + second_bias) * scale;
      float* place = out + row * columns + column;
      if (in_pairs) {
        __stcs(reinterpret_cast<float2*>(place), make_float2(first, second));
      } else {
        place[0] = first;
        if (has_second) place[1] = second;
      }
    }
  }
};

// Ampere and later. Each of 8 warps holds 64 x 32 counts.
extern "C" __global__ void __launch_bounds__(256, 2)
multiply_mma(const char* a, const char* b, const int* ones_a, const int* ones_b, float* out,
             const float* bias, i64 rows, i64 columns, i64 depth, i64 chunks, double scale) {
  Tile tile(rows, columns);
  a += tile.top * chunks * CHUNK_BYTES, b += tile.left * chunks * CHUNK_BYTES;
  int steps = chunks / STEP_CHUNKS, lane = threadIdx.x % 32, warp = threadIdx.x / 32;
  int top = warp / 4 * 64, left = warp % 4 * 32;
  u32 shared = shared_start();
  auto load = [&](int step) {
    if (step < steps)
      for (int i = threadIdx.x * 16; i < STEP_BYTES; i += 256 * 16) {
        u32 to = shared + step % STAGES * STAGE_BYTES + i;
        i64 from = i64(step) * STEP_BYTES + i;
        copy_16_bytes(to, a + from);
        copy_16_bytes(to + STEP_BYTES, b + from);
      }
    commit_copies();
  };
  int both[4][4][4] = {};
  for (int step = 0; step < STAGES - 1; step++) load(step);
  for (int step = 0; step < steps; step++) {
    wait_for_copies<STAGES - 2>();
    __syncthreads();
    load(step + STAGES - 1);
#pragma unroll
    for (int chunk = 0; chunk < STEP_CHUNKS; chunk += 2) {
      u32 base = shared + step % STAGES * STAGE_BYTES + chunk * CHUNK_BYTES, x[4], y[2][4];
      load_fragments(y[0], base + STEP_BYTES + (left + lane) * 16);
      load_fragments(y[1], base + STEP_BYTES + CHUNK_BYTES + (left + lane) * 16);
#pragma unroll
      for (int i = 0; i < 4; i++) {
        load_fragments(x, base + lane / 16 * CHUNK_BYTES + (top + i * 16 + lane % 16) * 16);
#pragma unroll
        for (int j = 0; j < 4; j++) count_16x8(both[i][j], x, y[0][j], y[1][j]);
      }
    }
  }
  Output output{out, ones_a, ones_b, bias, float(scale), rows, columns, depth};
#pragma unroll
  for (int i = 0; i < 16; i++)
    output.store(both[i / 4][i % 4], tile.top * PANEL + top + i / 4 * 16 + lane / 4,
                 tile.left * PANEL + left + i % 4 * 8 + lane % 4 * 2);
}

#ifdef __CUDA_ARCH_FEAT_SM90_ALL
// Where an operand lies in shared memory: its start, the next chunk, and the next 8 lines.
__device__ u64 describe(u32 address) {
  return (address & 0x3FFFF) >> 4 | u64(CHUNK_BYTES >> 4) << 16 | u64(8 * 16 >> 4) << 32;
}

// Hopper. Each of 2 warp groups holds 64 x 128 counts.
extern "C" __global__ void __launch_bounds__(256, 2)
multiply_wgmma(const char* a, const char* b, const int* ones_a, const int* ones_b, float* out,
               const float* bias, i64 rows, i64 columns, i64 depth, i64 chunks, double scale) {
  Tile tile(rows, columns);
  a += tile.top * chunks * CHUNK_BYTES, b += tile.left * chunks * CHUNK_BYTES;
  int steps = chunks / STEP_CHUNKS, lane = threadIdx.x % 32;
  u32 shared = shared_start(), barriers = shared + STAGES * STAGE_BYTES;
  auto load = [&](int step) {
    if (threadIdx.x || step >= steps) return;
    u32 barrier = barriers + step % STAGES * 8, to = shared + step % STAGES * STAGE_BYTES;
    expect_bytes(barrier, STAGE_BYTES);
    copy_in_bulk(to, a + i64(step) * STEP_BYTES, STEP_BYTES, barrier);
    copy_in_bulk(to + STEP_BYTES, b + i64(step) * STEP_BYTES, STEP_BYTES, barrier);
  };
  if (threadIdx.x == 0) {
    for (int i = 0; i < STAGES; i++) init_barrier(barriers + i * 8);
    publish_barriers();
  }
  __syncthreads();
  for (int step = 0; step < STAGES; step++) load(step);
  int both[64] = {};
  for (int step = 0; step < steps; step++) {
    wait_for_barrier(barriers + step % STAGES * 8, step / STAGES % 2);
    begin_counts();
#pragma unroll
    for (int chunk = 0; chunk < STEP_CHUNKS; chunk += 2) {
      u32 base = shared + step % STAGES * STAGE_BYTES + chunk * CHUNK_BYTES;
      count_64x128(both, describe(base + threadIdx.x / 128 * 64 * 16), describe(base + STEP_BYTES));
    }
    commit_counts_and_wait_for_earlier();
    __syncthreads();  // Both groups have finished the step before, so its stage is free.
    if (step) load(step - 1 + STAGES);
  }
  wait_for_counts(both);
  Output output{out, ones_a, ones_b, bias, float(scale), rows, columns, depth};
#pragma unroll
  for (int i = 0; i < 16; i++)
    output.store(both + 4 * i, tile.top * PANEL + threadIdx.x / 32 * 16 + lane / 4,
                 tile.left * PANEL + i * 8 + lane % 4 * 2);
}
#endif
