// Runs the kernels of xnor.cu on a CPU. Each thread of a block is a fibre, and each function of
// instructions.cuh is modelled on its description in NVIDIA's PTX manual.
//
// Asynchronous work is as unhelpful as the manual allows: a copy spoils its target at once and
// lands only when it is waited for, and a product reads its operands only then.

#include <setjmp.h>
#include <ucontext.h>

#include <cstring>
#include <deque>
#include <map>
#include <vector>

#define __device__
#define __global__
#define __launch_bounds__(...)
#define __CUDA_ARCH_FEAT_SM90_ALL
#define __popc __builtin_popcount

typedef unsigned u32;
typedef unsigned long long u64;
typedef long long i64;
struct int2 { int x, y; };
struct float2 { float x, y; };
struct uint4 { u32 x, y, z, w; };
struct { u32 x; } threadIdx, blockIdx;

constexpr int THREADS = 256, SHARED_START = 1024;
struct Copy { u32 to; const char* from; u32 bytes; };
struct Count { int* d; u64 a, b; };
struct Barrier { u32 arrived, generation; };
struct CopyBarrier { u32 parity, expected; std::vector<Copy> copies; };
struct Thread {
  jmp_buf place;
  bool is_done;
  u32 offered[6];
  std::deque<std::vector<Copy>> copies;  // the last group is still open
  std::deque<std::vector<Count>> counts;
};

static Thread threads[THREADS];
static Barrier block_barrier, warp_barriers[THREADS / 32];
static std::map<u32, CopyBarrier> copy_barriers;
static std::vector<char> shared;
static jmp_buf scheduler;
static bool has_failed, has_moved;

static Thread& me() { return threads[threadIdx.x]; }
static Thread& lane_of_warp(int lane) { return threads[threadIdx.x / 32 * 32 + lane]; }

static void yield() {
  if (!_setjmp(me().place)) _longjmp(scheduler, 1);
}

static void meet(Barrier& barrier, u32 members) {
  u32 generation = barrier.generation;
  has_moved = true;
  if (++barrier.arrived == members) barrier = {0, generation + 1};
  while (barrier.generation == generation) yield();
}

static void meet_warp() { meet(warp_barriers[threadIdx.x / 32], 32); }

static char* at(u32 address, u32 bytes, u32 alignment) {
  if (address < SHARED_START || address + bytes > shared.size() || address % alignment) {
    has_failed = true;
    return shared.data();
  }
  return shared.data() + address;
}

static u32 word_at(u32 address) { return *(u32*)at(address, 4, 4); }
static void land(const Copy& copy) { memcpy(at(copy.to, copy.bytes, 16), copy.from, copy.bytes); }

// CUDA's built-in functions.

static void __syncthreads() { meet(block_barrier, THREADS); }
static void atomicAdd(int* place, int value) { *place += value; }
static uint4 make_uint4(u32 x, u32 y, u32 z, u32 w) { return {x, y, z, w}; }
static float2 make_float2(float x, float y) { return {x, y}; }

static void __stcs(float2* place, float2 value) {
  has_failed |= u64(place) % 8 != 0;
  *place = value;
}

static u32 __reduce_add_sync(u32, u32 value) {
  me().offered[0] = value;
  meet_warp();
  u32 sum = 0;
  for (int lane = 0; lane < 32; lane++) sum += lane_of_warp(lane).offered[0];
  meet_warp();
  return sum;
}

static u32 __ballot_sync(u32 mask, bool vote) {
  return __reduce_add_sync(mask, u32(vote) << threadIdx.x % 32);
}

// instructions.cuh

static u32 shared_start() { return SHARED_START; }

static void copy_16_bytes(u32 to, const char* from) {
  memset(at(to, 16, 16), 0x5A, 16);
  me().copies.back().push_back({to, from, 16});
}

static void commit_copies() { me().copies.emplace_back(); }

template <int PENDING>
static void wait_for_copies() {
  for (auto& groups = me().copies; groups.size() > PENDING + 1; groups.pop_front())
    for (auto& copy : groups.front()) land(copy);
}

static void load_fragments(u32* r, u32 address) {
  int lane = threadIdx.x % 32;
  has_failed |= address % 16 != 0;
  me().offered[0] = address;
  meet_warp();
  for (int i = 0; i < 4; i++) r[i] = word_at(lane_of_warp(8 * i + lane / 4).offered[0] + lane % 4 * 4);
  meet_warp();
}

// Lane 4g + t holds words t and t + 4 of a's lines g (a0, a2) and g + 8 (a1, a3), and of b's line g.
static void count_16x8(int* d, const u32* a, u32 b0, u32 b1) {
  int lane = threadIdx.x % 32;
  memcpy(me().offered, a, 16);
  me().offered[4] = b0, me().offered[5] = b1;
  meet_warp();
  for (int i = 0; i < 4; i++)
    for (int t = 0; t < 4; t++) {
      u32* row = lane_of_warp(lane / 4 * 4 + t).offered + i / 2;
      u32* column = lane_of_warp((lane % 4 * 2 + i % 2) * 4 + t).offered + 4;
      d[i] += __popc(row[0] & column[0]) + __popc(row[2] & column[1]);
    }
  meet_warp();
}

static void init_barrier(u32 barrier) { at(barrier, 8, 8), copy_barriers[barrier] = {}; }
static void publish_barriers() {}
static void expect_bytes(u32 barrier, u32 bytes) { copy_barriers.at(barrier).expected += bytes; }

static void copy_in_bulk(u32 to, const char* from, u32 bytes, u32 barrier) {
  has_moved = true;
  memset(at(to, bytes, 16), 0x5A, bytes);
  copy_barriers.at(barrier).copies.push_back({to, from, bytes});
}

static void wait_for_barrier(u32 address, u32 parity) {
  for (CopyBarrier& barrier = copy_barriers.at(address); barrier.parity == parity; yield()) {
    u32 bytes = 0;
    for (auto& copy : barrier.copies) bytes += copy.bytes;
    if (bytes && bytes == barrier.expected) {
      for (auto& copy : barrier.copies) land(copy);
      barrier = {parity ^ 1, 0, {}};
      has_moved = true;
    }
  }
}

// Without swizzling, 8 lines of 16 bytes lie in a row. A descriptor holds, in units of 16 bytes,
// the start, the offset to the next 16 bytes of those lines, and the offset to the next 8 lines.
static u32 operand_word(u64 descriptor, int line, int word) {
  auto field = [&](int shift) { return u32(descriptor >> shift & 0x3FFF) * 16; };
  return word_at(field(0) + word / 4 * field(16) + line / 8 * field(32) + line % 8 * 16 + word % 4 * 4);
}

static void finish_counts(u32 pending) {
  int lane = threadIdx.x % 32, top = threadIdx.x % 128 / 32 * 16 + lane / 4;
  for (auto& groups = me().counts; groups.size() > pending + 1; groups.pop_front())
    for (auto& count : groups.front())
      for (int i = 0; i < 64; i++)
        for (int word = 0; word < 8; word++)
          count.d[i] += __popc(operand_word(count.a, top + i / 2 % 2 * 8, word) &
                               operand_word(count.b, i / 4 * 8 + lane % 4 * 2 + i % 2, word));
}

static void begin_counts() {}
static void count_64x128(int* d, u64 a, u64 b) { me().counts.back().push_back({d, a, b}); }
static void commit_counts_and_wait_for_earlier() { me().counts.emplace_back(), finish_counts(1); }
static void wait_for_counts(int*) { finish_counts(0); }

#include "xnor.cu"

// Every kernel can be called as this: the callee ignores arguments that it does not have.
typedef void (*Kernel)(i64, i64, i64, i64, i64, i64, i64, i64, i64, i64, double);
static Kernel kernel;
static const i64* n;
static double real;

static void fibre() {
  for (yield();; yield()) {
    kernel(n[0], n[1], n[2], n[3], n[4], n[5], n[6], n[7], n[8], n[9], real);
    me().is_done = has_moved = true;
  }
}

static void start_fibres() {
  static char stacks[THREADS][1 << 16];
  for (threadIdx.x = 0; threadIdx.x < THREADS; threadIdx.x++) {
    ucontext_t context;
    getcontext(&context);
    context.uc_stack = {stacks[threadIdx.x], 0, sizeof stacks[0]};
    makecontext(&context, fibre, 0);
    if (!_setjmp(scheduler)) setcontext(&context);
  }
}

// Returns true after a misaligned or stray access, or a deadlock.
extern "C" int launch(Kernel function, int blocks, int shared_bytes, const i64* integers, double scale) {
  kernel = function, n = integers, real = scale, has_failed = false;
  start_fibres();
  for (blockIdx.x = 0; blockIdx.x < blocks; blockIdx.x++) {
    shared.assign(SHARED_START + shared_bytes, 0x5A);
    copy_barriers.clear();
    for (Thread& thread : threads) thread.is_done = false, thread.copies = {{}}, thread.counts = {{}};
    do {
      has_moved = false;
      for (threadIdx.x = 0; threadIdx.x < THREADS; threadIdx.x++)
        if (!me().is_done && !_setjmp(scheduler)) _longjmp(me().place, 1);
    } while (has_moved);
    for (Thread& thread : threads) has_failed |= !thread.is_done;
  }
  return has_failed;
}
