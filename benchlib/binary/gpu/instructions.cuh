// The PTX instructions that xnor.cu needs, one function each. The tests replace this file with a
// model of each instruction, and so run the kernels on a CPU.

typedef unsigned u32;
typedef unsigned long long u64;
typedef long long i64;

extern __shared__ __align__(128) char shared_memory[];

__device__ u32 shared_start() { return __cvta_generic_to_shared(shared_memory); }

// Ampere and later.

__device__ void copy_16_bytes(u32 to, const char* from) {
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16;" ::"r"(to), "l"(from) : "memory");
}

__device__ void commit_copies() { asm volatile("cp.async.commit_group;"); }

template <int PENDING>
__device__ void wait_for_copies() {
  asm volatile("cp.async.wait_group %0;" ::"n"(PENDING) : "memory");
}

// Each lane names one line of 16 bytes, and gets a word from each of the four blocks of 8 lines.
__device__ void load_fragments(u32* r, u32 address) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0,%1,%2,%3}, [%4];"
               : "=r"(r[0]), "=r"(r[1]), "=r"(r[2]), "=r"(r[3])
               : "r"(address));
}

// A warp counts the bits that 16 lines of a and 8 lines of b share, over 256 bits.
__device__ void count_16x8(int* d, const u32* a, u32 b0, u32 b1) {
  asm volatile(
      "mma.sync.aligned.m16n8k256.row.col.s32.b1.b1.s32.and.popc "
      "{%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};"
      : "+r"(d[0]), "+r"(d[1]), "+r"(d[2]), "+r"(d[3])
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1));
}

#ifdef __CUDA_ARCH_FEAT_SM90_ALL
// Hopper alone.

__device__ void init_barrier(u32 barrier) {
  asm volatile("mbarrier.init.shared::cta.b64 [%0], 1;" ::"r"(barrier));
}

__device__ void publish_barriers() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }

__device__ void expect_bytes(u32 barrier, u32 bytes) {
  asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(barrier), "r"(bytes));
}

__device__ void copy_in_bulk(u32 to, const char* from, u32 bytes, u32 barrier) {
  asm volatile(
      "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1], %2, [%3];"
      ::"r"(to), "l"(from), "r"(bytes), "r"(barrier) : "memory");
}

__device__ void wait_for_barrier(u32 barrier, u32 parity) {
  asm volatile(
      "{ .reg .pred done; again: mbarrier.try_wait.parity.shared::cta.b64 done, [%0], %1;"
      "  @!done bra again; }"
      ::"r"(barrier), "r"(parity) : "memory");
}

#define FOUR(i) "+r"(d[i]), "+r"(d[i + 1]), "+r"(d[i + 2]), "+r"(d[i + 3])
#define SIXTEEN(i) FOUR(i), FOUR(i + 4), FOUR(i + 8), FOUR(i + 12)
#define ALL_COUNTS SIXTEEN(0), SIXTEEN(16), SIXTEEN(32), SIXTEEN(48)

__device__ void begin_counts() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }

// Four warps start to count the bits that 64 lines of a and 128 lines of b share, over 256 bits.
__device__ void count_64x128(int* d, u64 a, u64 b) {
  asm volatile(
      "wgmma.mma_async.sync.aligned.m64n128k256.s32.b1.b1.and.popc {"
      "%0,%1,%2,%3,%4,%5,%6,%7,%8,%9,%10,%11,%12,%13,%14,%15,"
      "%16,%17,%18,%19,%20,%21,%22,%23,%24,%25,%26,%27,%28,%29,%30,%31,"
      "%32,%33,%34,%35,%36,%37,%38,%39,%40,%41,%42,%43,%44,%45,%46,%47,"
      "%48,%49,%50,%51,%52,%53,%54,%55,%56,%57,%58,%59,%60,%61,%62,%63"
      "}, %64, %65, 1;"
      : ALL_COUNTS : "l"(a), "l"(b));
}

__device__ void commit_counts_and_wait_for_earlier() {
  asm volatile("wgmma.commit_group.sync.aligned; wgmma.wait_group.sync.aligned 1;" ::: "memory");
}

// Naming the counts keeps the compiler from reading them before this.
__device__ void wait_for_counts(int* d) {
  asm volatile("wgmma.wait_group.sync.aligned 0;" : ALL_COUNTS :: "memory");
}
#endif
