// What every CUDA kernel starts with, in place of CUDA's headers. Functions are device functions by default.

using u8 = unsigned char;
using u16 = unsigned short;
using u32 = unsigned int;
using u64 = unsigned long long;
using i64 = long long;

// These two mean the same as their namesakes in launch.py.
inline void await_inputs() {
#if OVERLAP
  asm volatile("griddepcontrol.launch_dependents; griddepcontrol.wait;" ::: "memory");
#endif
}

inline void prefetch(const void* address) { asm volatile("prefetch.global.L2 [%0];" ::"l"(address)); }

// A stretch whose address and size are multiples of 16. Only cards that overlap launches can do this.
inline void prefetch(const void* address, int bytes) {
#if OVERLAP
  asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(address), "r"(bytes));
#endif
}

// Activations are bfloat16 if the constant BFLOAT16 is set, or else float16. A u16 holds one, a u32 a pair.
#if BFLOAT16
#define HALF "bf16"
#else
#define HALF "f16"
#endif

inline u32 to_pair(float low, float high) {
  u32 pair;
  asm("cvt.rn." HALF "x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  return pair;
}

inline u16 to_half(float value) { return to_pair(value, 0); }

// sums[16 x 8] += a[16 x 16] b[16 x 8], by a whole warp. With r = lane / 4 and c = lane % 4 * 2, a lane holds
// the pairs that start at a[r][c], a[r + 8][c], a[r][c + 8], a[r + 8][c + 8]; those down from b[c][r] and
// b[c + 8][r]; and sums[r][c], sums[r][c + 1], sums[r + 8][c], sums[r + 8][c + 1].
inline void mma(float (&sums)[4], u32 a0, u32 a1, u32 a2, u32 a3, u32 b0, u32 b1) {
  asm("mma.sync.aligned.m16n8k16.row.col.f32." HALF "." HALF ".f32"
      " {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
      : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])
      : "r"(a0), "r"(a1), "r"(a2), "r"(a3), "r"(b0), "r"(b1));
}
