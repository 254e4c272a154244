// FP8 weights in the layout of ../fp8.py, for ring_matmul.cuh. fp8.py supplies the constants.
//
// Values are exact in either 16-bit type. If a row has one scale, that meets its float32 sum. Otherwise a
// scale is rounded to the activations' type, and multiplies the values as they are decoded.

constexpr bool SCALES_SUMS = GROUPS == 1;
constexpr int UNIT_SPANS = UNIT / SPAN;  // the columns of a span share a group

// In the place of a 16-bit float's, the bits of a code make its value divided by this.
constexpr float RATIO = BFLOAT16 ? 0x1p120f : 0x1p8f;

// The even bytes of a word, or the odd ones, as such a pair.
inline u32 widen(u32 bytes, int odd) {
  const u32 signed_bytes = pick_bytes(bytes, 0, 0xa280 + 0x1111 * odd);
  return signed_bytes << MANTISSA - 3 & (SIGNS | 0x7f007f << MANTISSA - 3);
}

struct ScaleReader {
  static constexpr int HEIGHT = BLOCK_ROWS / GROUP_ROWS, WIDTH = SCALES_SUMS ? 1 : UNITS * UNIT_SPANS;
  using Memory = float[SCALES_SUMS ? 1 : STAGES][HEIGHT][WIDTH | 1];

  const Memory& stages;
  const Share<HEIGHT, WIDTH, FETCHERS> share;
  const u32* own;

  static const u32* row_of(const u32* scales, i64 slot, int row) {
    return scales + (slot * (ROWS / GROUP_ROWS) + blockIdx.y * HEIGHT + row) * GROUPS;
  }

  ScaleReader(const Memory& stages, const u32* scales, int slot)
      : stages(stages), own(held(row_of(scales, slot, share.top))) {}

  static void prefetch_rows(const u32* scales) {
    if (threadIdx.x < block_height() / GROUP_ROWS) prefetch(row_of(scales, 0, threadIdx.x));
  }

  const float& at(Step step, int row, int span) const {
    return stages[SCALES_SUMS ? 0 : step.stage][row][span];
  }

  void fetch(Step step) const {
    if (SCALES_SUMS ? step != first_step() : !is_inside(step, share.column * SPAN)) return;
    const u32 group = SCALES_SUMS ? 0 : (step * WIDTH + share.column) / GROUP_SPANS;
    share.for_rows(block_height() / GROUP_ROWS, [&](int down) {
      copy_word(address_of(&at(step, share.top + down, share.column)), own + down * GROUPS + group);
    });
  }

  // That of row `lane / 4` of the upper or lower half of a tile.
  float load(Step step, int top, int half, int span) const {
    return at(step, GROUP_ROWS > 1 ? top / GROUP_ROWS : top + 8 * half + threadIdx.x % 32 / 4, span);
  }
};

struct Weights {
  using Codes = Plane<8, 8>;
  struct Memory {
    Codes::Memory codes;
    ScaleReader::Memory scales;
  };
  const Codes codes;
  const ScaleReader scales;

  Weights(Memory& memory, int slot, const u8* codes, const u32* scales)
      : codes(memory.codes, codes, slot), scales(memory.scales, scales, slot) {}

  static void prefetch_rows(const u8* codes, const u32* scales) {
    ScaleReader::prefetch_rows(scales);
    Codes::prefetch_rows(codes, PREFETCHED_BYTES);
  }
  void fetch(Step step) const { scales.fetch(step), codes.fetch(step); }
  void unpack(Step) const {}

  struct Tile {
    u32 runs[2][UNIT / 16], factors[2][UNIT_SPANS];

    void decode(u32 (&w)[8], int column) const {
      each<4, 2>([&](int eighth, int half) {
        const u32 pair = widen(runs[half][column / 16 + eighth / 2], eighth % 2);
        w[2 * eighth + half] = multiply_add(pair, factors[half][column / SPAN], SIGNS);
      });
    }
  };

  // Any byte gives a finite weight, so columns that do not exist only need a finite scale.
  Tile load(Step step, int top, int down, int unit) const {
    Tile tile;
    each<2, UNIT_SPANS>([&](int half, int i) {
      const int span = unit * UNIT_SPANS + i;
      float scale = 1;
      if (!SCALES_SUMS) scale = is_inside(step, span * SPAN) ? scales.load(step, top + down, half, span) : 0;
      tile.factors[half][i] = to_pair(scale * RATIO, scale * RATIO);
    });
    codes.load_runs(tile.runs[0], tile.runs[1], step, top, down, unit);
    return tile;
  }
};

struct Warp : DecodingWarp {
  using DecodingWarp::DecodingWarp;

  void multiply(Step step, const Weights& weights, const Inputs& inputs) {
    DecodingWarp::multiply(step, weights, inputs);
    if (!SCALES_SUMS || step + 1 < first_step(1)) return;
    each<ROW_TILES, 4 * TOKEN_TILES>([&](int tile, int i) {
      sums[tile][i / 4][i % 4] *= weights.scales.load(step, top + 16 * tile, i % 4 / 2, 0);
    });
  }
};

extern "C" __global__ void __launch_bounds__(THREADS, RESIDENTS) fp8_matmul(
    const Run* x, void* out, int num_tokens, const int* slots, const int* experts, const int* order,
    const int* bounds, const u8* codes, const u32* scales) {
  ring_matmul<Weights, Warp>({x, out, num_tokens, slots, experts, order, bounds}, codes, scales);
}
