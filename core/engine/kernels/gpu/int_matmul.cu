// Grouped integers in the layout of integers.py, for ring_matmul.cuh. int_matmul.py supplies the constants.
//
// Tensor cores multiply by `code - zero`, which is exact in either 16-bit type, and the scales are applied to
// their float32 sums.

constexpr int SPANS = STAGE_COLUMNS / SPAN;  // the columns of a span share a group
// The groups of a unit are fetched together, if they start at an aligned place.
constexpr int BUNDLE = GROUP_SPANS == 1 && GROUPS % (UNIT / SPAN) == 0 ? UNIT / SPAN : 1;
constexpr int LOW_BITS = BITS == 3 ? 2 : BITS;

struct alignas(8) Group { u32 scale, zero; };
using Groups = Group[BLOCK_ROWS][SPANS | 1];  // the first of each bundle, then the second, ...

// ---- Decoding ----

// In bfloat16, an eighth bit doubles a second BASE, and 256 is taken from the two.
constexpr bool IN_TWO_PARTS = BFLOAT16 && BITS == 8;
constexpr u32 MINUS_256 = 0xc380c380;
constexpr float BIAS = IN_TWO_PARTS ? 0 : BFLOAT16 ? 128 : 1024;

// `code - zero` for this lane's two of the eight columns from `column` in a row of a unit.
inline u32 decode(const u32 (&runs)[BITS], int column, Group group) {
  const int bit = column / 8 * LOW_BITS;
  const u32 words = runs[bit / 16] >> bit % 16;
  if (IN_TWO_PARTS)
    return add(add(insert(words, 127, BASE), group.zero), add(insert(words, 128, BASE), MINUS_256));
  const u32 low = insert(words, (1 << LOW_BITS) - 1, BASE), high = runs[BITS - 1];
  return add(BITS == 3 ? insert(__funnelshift_r(high, high, column / 8 - 2), 4, low) : low, group.zero);
}

// The float32 bits of the scale in the low end of `bits`.
inline u32 widen(u32 bits) {
  return FLOAT16_SCALES ? __float_as_uint(from_float16(bits)) : SCALE_BYTES == 4 ? bits : bits << 16;
}

// ---- Filling a stage ----

// Nothing under four bytes can be copied asynchronously, so this copies the words round scales and zeros.
struct GroupReader : Share<BLOCK_ROWS, SPANS / BUNDLE, FETCHERS> {
  static constexpr int BUNDLES = SPANS / BUNDLE, SCALE_WORDS = (BUNDLE * SCALE_BYTES + 3) / 4;
  Groups (&stages)[STAGES];
  const u32 *scales, *zeros;

  GroupReader(Groups (&stages)[STAGES], const u32* all_scales, const u32* all_zeros, i64 slot)
      : stages(stages),
        scales(held(all_scales + slot * (ROWS * GROUPS / 4 * SCALE_BYTES))),
        zeros(held(all_zeros + slot * (ROWS * GROUPS / 4))) {}

  // Gives `visit` a bundle's place in the stage, and its index in the matrix.
  template <class Visit>
  void for_bundles(Step step, Visit visit) const {
    if (!is_inside(step, column * BUNDLE * SPAN)) return;
    const u32 span = step * SPANS + column * BUNDLE;
    const u32 first = (blockIdx.y * BLOCK_ROWS + top) * GROUPS + span / GROUP_SPANS;
    for_rows(block_height(), [&](int down) {
      visit(stages[step.stage][top + down] + column, first + down * GROUPS);
    });
  }
  void fetch(Step step) const {
    for_bundles(step, [&](Group* groups, u32 index) {
      each<1, SCALE_WORDS>([&](int, int word) {
        copy_word(address_of(&groups[word * BUNDLES].scale), scales + index / (4 / SCALE_BYTES) + word);
      });
      copy_word(address_of(&groups->zero), zeros + index / 4);
    });
  }
  // Replaces those words with float32 scales, and with the pairs that `decode` adds.
  void unpack(Step step) const {
    for_bundles(step, [&](Group* groups, u32 index) {
      Group words[SCALE_WORDS];
      each<1, SCALE_WORDS>([&](int, int word) { words[word] = groups[word * BUNDLES]; });
      each<1, BUNDLE>([&](int, int i) {
        const u32 scale = words[i * SCALE_BYTES / 4].scale >> (index + i) * SCALE_BYTES % 4 * 8;
        const float offset = -BIAS - u8(words[0].zero >> (index + i) % 4 * 8);
        groups[i * BUNDLES] = {widen(scale), to_pair(offset, offset)};
      });
    });
  }
};

struct Weights {
  // At three bits, the last bits of a row follow its others.
  using Low = Plane<LOW_BITS, 8, COLUMNS * BITS / 8>;
  using High = Plane<BITS - LOW_BITS, 8, COLUMNS * BITS / 8>;
  struct Memory {
    Low::Memory low;
    High::Memory high;
    Groups groups[STAGES];
  };
  const Low low;
  const High high;
  const GroupReader groups;

  Weights(Memory& memory, int slot, const u8* codes, const u32* scales, const u32* zeros)
      : low(memory.low, codes, slot),
        high(memory.high, codes + COLUMNS * LOW_BITS / 8, slot),
        groups(memory.groups, scales, zeros, slot) {}

  static void prefetch_rows(const u8* codes, const u32* scales, const u32* zeros) {
    if (threadIdx.x >= block_height()) return;
    const i64 row = blockIdx.y * BLOCK_ROWS + threadIdx.x;
    prefetch(scales + row * GROUPS * SCALE_BYTES / 4);
    prefetch(zeros + row * GROUPS / 4);
    Low::prefetch_rows(codes, PREFETCHED_BYTES);
  }
  void fetch(Step step) const { groups.fetch(step), low.fetch(step), high.fetch(step); }
  void unpack(Step step) const { groups.unpack(step); }
};

// ---- Multiplying ----

struct Warp : WarpSums {
  using WarpSums::WarpSums;
  using Runs = u32[ROW_TILES][2][BITS];

  void multiply(Step step, const Weights& weights, const Inputs& inputs) {
    Runs runs;
    each<1, ROW_TILES>([&](int, int tile) {
      weights.low.load_runs(runs[tile][0], runs[tile][1], step, top, 16 * tile, unit);
      weights.high.load_runs(runs[tile][0] + LOW_BITS, runs[tile][1] + LOW_BITS, step, top, 16 * tile, unit);
    });
#pragma unroll
    for (int start = 0; start < UNIT; start += SPAN)
      if (is_inside(step, unit * UNIT + start))
        multiply_span(runs, weights.groups.stages[step.stage], inputs, start);
  }

  void multiply_span(const Runs& runs, const Groups& all, const Inputs& inputs, int start) {
    const int place = BUNDLE > 1 ? start / SPAN * UNITS + unit : (unit * UNIT + start) / SPAN;
    Group groups[ROW_TILES][2];
    each<ROW_TILES, 2>([&](int tile, int half) {
      groups[tile][half] = all[top + 16 * tile + 8 * half + lane / 4][place];
    });
    Sums unscaled = {};
#pragma unroll
    for (int column = start; column < start + SPAN; column += 32) {
      u32 w[ROW_TILES][8];
      each<ROW_TILES, 8>([&](int tile, int i) {
        w[tile][i] = decode(runs[tile][i % 2], column + i / 2 * 8, groups[tile][i % 2]);
      });
      add_products(unscaled, w, inputs, column);
    }
    each<ROW_TILES, 4 * TOKEN_TILES>([&](int tile, int i) {
      const float scale = __uint_as_float(groups[tile][i % 4 / 2].scale);
      sums[tile][i / 4][i % 4] += unscaled[tile][i / 4][i % 4] * scale;
    });
  }
};

extern "C" __global__ void __launch_bounds__(THREADS, RESIDENTS) int_matmul(
    const Run* x, void* out, int num_tokens, const int* slots, const int* experts, const int* order,
    const int* bounds, const u8* codes, const u32* scales, const u32* zeros) {
  ring_matmul<Weights, Warp>({x, out, num_tokens, slots, experts, order, bounds}, codes, scales, zeros);
}
