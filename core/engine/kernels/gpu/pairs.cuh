// Decoding two weights at a time, as a pair of 16-bit floats.

// The last bit of BASE is worth one, so inserting a code adds it. bfloat16 has room for seven bits only.
constexpr u32 BASE = BFLOAT16 ? 0x43004300 : 0x64006400, ONES = BFLOAT16 ? 0x3f803f80 : 0x3c003c00;
constexpr u32 SIGNS = 0x80008000;
constexpr int MANTISSA = BFLOAT16 ? 7 : 10;

// `words & mask | rest` in both halves, as one instruction.
inline u32 insert(u32 words, u32 mask, u32 rest) {
  asm("lop3.b32 %0, %0, %1, %2, 0xea;" : "+r"(words) : "r"(mask * 0x10001), "r"(rest));
  return words;
}

// The bits of `ones` where `mask` has ones, and elsewhere those of `zeros`, in both halves.
inline u32 blend(u32 ones, u32 mask, u32 zeros) {
  asm("lop3.b32 %0, %0, %1, %2, 0xe2;" : "+r"(ones) : "r"(mask * 0x10001), "r"(zeros));
  return ones;
}

// Each digit of `selector` picks one of the eight bytes. With 8 added, it picks eight copies of its top bit.
inline u32 pick_bytes(u32 low, u32 high, u32 selector) {
  asm("prmt.b32 %0, %0, %1, %2;" : "+r"(low) : "r"(high), "r"(selector));
  return low;
}

// One half of a pair, twice. Arithmetic takes this as an operand at no cost.
inline u32 repeat(u32 pair, int half) {
  u16 halves[2];
  asm("mov.b32 {%0, %1}, %2;" : "=h"(halves[0]), "=h"(halves[1]) : "r"(pair));
  asm("mov.b32 %0, {%1, %1};" : "=r"(pair) : "h"(halves[half]));
  return pair;
}

inline u32 multiply_add(u32 a, u32 b, u32 c) {
  asm("fma.rn." HALF "x2 %0, %0, %1, %2;" : "+r"(a) : "r"(b), "r"(c));
  return a;
}

inline u32 add(u32 a, u32 b) {
#if BFLOAT16 && __CUDA_ARCH__ < 900  // which has no plain addition
  return multiply_add(a, ONES, b);
#else
  asm("add.rn." HALF "x2 %0, %0, %1;" : "+r"(a) : "r"(b));
  return a;
#endif
}

inline u32 subtract(u32 a, u32 b) { return multiply_add(b, ONES | SIGNS, a); }

inline float from_float16(u16 bits) {
  float value;
  asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(bits));
  return value;
}
