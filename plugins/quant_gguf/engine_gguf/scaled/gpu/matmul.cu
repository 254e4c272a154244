// The layout of ../layout.py, for the toolkit's ring_matmul.cuh. matmul.py supplies the constants.
//
// A weight is `value * scale + offset`, in the activations' type. Values are exact in it. Scales and offsets
// meet their factors in float32, and are rounded once.

constexpr int HIGH_BITS = BITS - LOW_BITS;
// With offsets, codes count from their middle, so that no large terms cancel after they are rounded.
constexpr int MIDDLE = HAS_OFFSETS ? 1 << BITS - 1 : 0;
// A *strip* is 32 columns of a row: two of the layout's groups.
constexpr int STRIP_SPANS = SPAN == 16 ? 2 : 1;

// ---- Scales ----

// What a strip's values are multiplied by and added to. With offsets, each span has a pair of a scale and an
// offset. Without, the scales of the two groups make one pair.
struct Terms {
  static constexpr int COUNT = HAS_OFFSETS ? STRIP_SPANS : 1;
  u32 pairs[COUNT];

  u32 apply(u32 values, int group) const {
    const u32 pair = pairs[group % COUNT];
    if (HAS_OFFSETS) return multiply_add(values, repeat(pair, 0), repeat(pair, 1));
    return multiply_add(values, repeat(pair, group), SIGNS);
  }
};

inline float scale_of(u32 scales, int group) {
  if (SCALE_MANTISSA == 10) return from_float16(scales);
  if (SCALE_MANTISSA == 3) {
    const u32 bits = scales >> 8 * group & 0xff;
    return bits == 0x7f ? 0 : from_float16((bits & 0x7f) << 7) * 128;
  }
  // In float16 it saturates, as infinity would turn a value of zero into NaN.
  return __uint_as_float(max(min(scales, BFLOAT16 ? 255u : 143u), 1u) - 1 << 23);
}

inline Terms terms_of(u32 scales, u32 factors) {
  float scale[2], offset[2];
  each<1, 2>([&](int, int group) {
    scale[group] = scale_of(scales, group), offset[group] = from_float16(scales >> 16);
    if (FACTOR_BYTES) {
      const u32 own = factors >> 8 * (group % STRIP_SPANS);
      scale[group] *= BITS == 2 ? float(own & 15) : float((signed char)own);
      offset[group] *= BITS == 2 ? float(own >> 4 & 15) : float((signed char)(own >> 8));
    }
  });
  Terms terms;
  each<1, Terms::COUNT>([&](int, int i) {
    terms.pairs[i] = to_pair(scale[i], HAS_OFFSETS ? offset[i] + MIDDLE * scale[i] : scale[1]);
  });
  return terms;
}

// ---- Values ----

// BASE plus the even bytes, or the odd ones, which must be under 128.
inline u32 spread(u32 bytes, int odd) { return pick_bytes(BASE, bytes, 0x1614 + 0x0101 * odd); }

// No magnitude has its top bit set, so the codes of the other half of the table give zero.
inline u32 look_up(i64 magnitudes, u32 codes) { return pick_bytes(magnitudes, magnitudes >> 32, codes); }

// A lane's part of one row of a unit.
struct Row {
  u32 low[LOW_BITS];
  u32 high[HIGH_BITS == 1 ? 4 : 2];  // the last bits of each strip, or runs
  Terms terms;                       // of strip `lane % 4`

  // The values of this lane's two of the eight columns from `column`.
  u32 values(int column) const {
    const int group = column / 16, late = column / 8 % 2;
    const u32 words = low[group * LOW_BITS / 8];
    if (LOW_TABLE) {
      const u32 codes = pick_bytes(words, 0, 0x20 + 0x11 * late);
      const u32 lower = spread(look_up(LOW_TABLE, codes), group % 2);
      const u32 upper = spread(look_up(HIGH_TABLE, codes ^ 0x8888), group % 2);
      return IS_LOW_NEGATIVE ? subtract(upper, lower) : subtract(lower, upper);
    }
    if (BITS == 8) {
      // The sign takes 128 off, by doubling BASE in bfloat16.
      const u32 codes = words >> 8 * late;
      return subtract(insert(codes, 127, BASE), insert(codes, 128, BASE));
    }
    const int bit = group * LOW_BITS % 8;
    // A code that fits in the mantissa where it lies needs no shift, only a smaller base.
    const int place = !HIGH_BITS && bit + BITS <= MANTISSA ? bit : 0;
    u32 bytes = words >> bit - place;
    if (HIGH_BITS) {
      const u32 word = high[HIGH_BITS == 1 ? group / 2 : group / 4];
      const int high_bit = HIGH_BITS == 1 ? group % 2 * 4 + threadIdx.x % 4 : group % 4 * 2;
      bytes = blend(bytes, ((1 << LOW_BITS) - 1) * 0x101, __funnelshift_r(word, word, high_bit - LOW_BITS));
    }
    const u32 base = BASE - (place << MANTISSA) * 0x10001, zero = base + (ZERO + MIDDLE << place) * 0x10001;
    return add(insert(bytes >> 8 * late, (1 << BITS) - 1 << place, base), zero | SIGNS);
  }
};

// ---- The format ----

struct Weights {
  using Low = Plane<2 * LOW_BITS, 16>;
  using High = Plane<4 * HIGH_BITS, 32>;
  using Scales = Plane<SCALE_BYTES, (BLOCK > 32 ? BLOCK : 32)>;
  using Factors = Plane<FACTOR_BYTES, 32>;
  struct Memory {
    Low::Memory low;
    High::Memory high;
    Scales::Memory scales;
    Factors::Memory factors;
  };
  const Low low;
  const High high;
  const Scales scales;
  const Factors factors;

  Weights(Memory& memory, int slot, const u8* low, const u8* high, const u8* scales, const u8* factors)
      : low(memory.low, low, slot),
        high(memory.high, high, slot),
        scales(memory.scales, scales, slot),
        factors(memory.factors, factors, slot) {}

  static void prefetch_rows(const u8* low, const u8* high, const u8* scales, const u8* factors) {
    Scales::prefetch_rows(scales, PREFETCHED_BYTES * Scales::OWN_LENGTH / Low::OWN_LENGTH);
    Factors::prefetch_rows(factors, PREFETCHED_BYTES * FACTOR_BYTES / (4 * LOW_BITS));
    High::prefetch_rows(high, PREFETCHED_BYTES * HIGH_BITS / LOW_BITS);
    Low::prefetch_rows(low, PREFETCHED_BYTES);
  }
  void fetch(Step step) const { scales.fetch(step), factors.fetch(step), high.fetch(step), low.fetch(step); }
  void unpack(Step) const {}

  struct Tile {
    Row rows[2];

    // The four lanes of a row have each worked out the terms of one strip.
    void decode(u32 (&w)[8], int column) const {
      Terms terms[2];
      each<2, Terms::COUNT>([&](int half, int i) {
        terms[half].pairs[i] = __shfl_sync(~0u, rows[half].terms.pairs[i], column / 32, 4);
      });
      each<4, 2>([&](int eighth, int half) {
        w[2 * eighth + half] = terms[half].apply(rows[half].values(column + 8 * eighth), eighth / 2);
      });
    }
  };

  Tile load(Step step, int top, int down, int unit) const {
    const int row = top + threadIdx.x % 32 / 4, column = unit * UNIT + threadIdx.x % 4 * 32;
    Tile tile;
    each<1, 2>([&](int, int half) {
      const auto entry = [&](const auto& plane, int at) {
        return plane.load_entry(step, row, down + 8 * half, at);
      };
      const Terms terms = terms_of(entry(scales, column), entry(factors, column));
      Row& own = tile.rows[half];
      own.terms = is_inside(step, column) ? terms : Terms{};
      if (HIGH_BITS == 1) each<1, 4>([&](int, int i) { own.high[i] = entry(high, unit * UNIT + 32 * i); });
    });
    low.load_runs(tile.rows[0].low, tile.rows[1].low, step, top, down, unit);
    if (HIGH_BITS == 2) high.load_runs(tile.rows[0].high, tile.rows[1].high, step, top, down, unit);
    return tile;
  }
};

extern "C" __global__ void __launch_bounds__(THREADS, RESIDENTS) scaled_matmul(
    const Run* x, void* out, int num_tokens, const int* slots, const int* experts, const int* order,
    const int* bounds, const u8* codes, const u8* high_codes, const u8* scales, const u8* factors) {
  const Operands operands = {x, out, num_tokens, slots, experts, order, bounds};
  ring_matmul<Weights, DecodingWarp>(operands, codes, high_codes, scales, factors);
}
