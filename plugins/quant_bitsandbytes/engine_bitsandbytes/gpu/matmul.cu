// The layout of ../layout.py, for the toolkit's ring_matmul.cuh. matmul.py supplies the constants.
//
// Values and scales are rounded to the activations' type, and multiplied in it.

// ---- Looking values up in registers ----

// The pairs of values for the four bytes of a word. A byte is picked from each half of the table, by a code's
// low three bits, and then from those two by its top bit.
inline void look_up(u32 (&pairs)[4], u32 codes) {
  const u32 places = codes & 0x77777777, halves = insert(codes >> 1, 0x4444, 0x32103210);
  each<1, 2>([&](int, int late) {
    const auto pick = [&](u32 a, u32 b, u32 c, u32 d) {
      const u32 place = places >> 16 * late;
      return pick_bytes(pick_bytes(a, b, place), pick_bytes(c, d, place), halves >> 16 * late);
    };
    const u32 low = pick(TABLE_0, TABLE_1, TABLE_2, TABLE_3), high = pick(TABLE_4, TABLE_5, TABLE_6, TABLE_7);
    pairs[2 * late] = pick_bytes(low, high, 0x4051), pairs[2 * late + 1] = pick_bytes(low, high, 0x6273);
  });
}

// ---- Looking them up in shared memory, which takes two fifths of the instructions ----

// The pair for each byte, once for each lane, so that a warp never reads a bank twice.
struct PairTable {
  static constexpr int ENTRY_RUNS = 8;
  Run runs[256 * ENTRY_RUNS];

  void fill() {
    for (int run = threadIdx.x; run < 256 * ENTRY_RUNS; run += THREADS) {
      u32 pairs[4];
      look_up(pairs, run / ENTRY_RUNS);
      runs[run] = {pairs[0], pairs[0], pairs[0], pairs[0]};
    }
  }
  u32 own_column() const { return address_of(this) + threadIdx.x % 32 * 4; }

  // A dot product of bytes takes one out of the word, scales it and adds it, all in one instruction.
  static void read(u32 (&pairs)[4], u32 codes, u32 column) {
    each<1, 4>([&](int, int byte) {
      asm("{ .reg .u32 entry; dp4a.u32.u32 entry, %1, %2, %3; ld.shared.u32 %0, [entry]; }"
          : "=r"(pairs[byte]) : "r"(codes), "r"(u32(ENTRY_RUNS * sizeof(Run)) << 8 * byte), "r"(column));
    });
  }
};

// ---- The format ----

struct Weights {
  using Codes = Plane<4, 8>;
  using Scales = Plane<4, SPAN>;
  struct Memory {
    Codes::Memory codes;
    Scales::Memory scales;
#if HAS_PAIR_TABLE
    PairTable table;
#endif
  };
  const Codes codes;
  const Scales scales;
  u32 table_column = 0;

  Weights(Memory& memory, int slot, const u8* codes, const u8* scales)
      : codes(memory.codes, codes, slot), scales(memory.scales, scales, slot) {
#if HAS_PAIR_TABLE
    memory.table.fill();
    table_column = memory.table.own_column();
#endif
  }

  static void prefetch_rows(const u8* codes, const u8* scales) {
    Scales::prefetch_rows(scales, PREFETCHED_BYTES * 8 / SPAN);
    Codes::prefetch_rows(codes, PREFETCHED_BYTES);
  }
  void fetch(Step step) const { scales.fetch(step), codes.fetch(step); }
  void unpack(Step) const {}

  // A lane's part of two rows of a unit.
  struct Tile {
    u32 words[2][UNIT / 32];
    u32 scales[2][UNIT / SPAN / 2];  // in pairs
    u32 table_column;

    void decode(u32 (&w)[8], int column) const {
      each<1, 2>([&](int, int half) {
        u32 pairs[4];
        if (HAS_PAIR_TABLE) PairTable::read(pairs, words[half][column / 32], table_column);
        else look_up(pairs, words[half][column / 32]);
        const u32 scale = repeat(scales[half][column / SPAN / 2], column / SPAN % 2);
        each<1, 4>([&](int, int i) { w[2 * i + half] = multiply_add(pairs[i], scale, SIGNS); });
      });
    }
  };

  Tile load(Step step, int top, int down, int unit) const {
    Tile tile;
    each<2, UNIT / SPAN / 2>([&](int half, int pair) {
      const auto scale = [&](int span) {
        const int row = top + threadIdx.x % 32 / 4, column = unit * UNIT + span * SPAN;
        const u32 bits = scales.load_entry(step, row, down + 8 * half, column);
        return is_inside(step, column) ? __uint_as_float(bits) : 0.f;
      };
      tile.scales[half][pair] = to_pair(scale(2 * pair), scale(2 * pair + 1));
    });
    codes.load_runs(tile.words[0], tile.words[1], step, top, down, unit);
    tile.table_column = table_column;
    return tile;
  }
};

extern "C" __global__ void __launch_bounds__(THREADS, RESIDENTS) table_matmul(
    const Run* x, void* out, int num_tokens, const int* slots, const int* experts, const int* order,
    const int* bounds, const u8* codes, const u8* scales) {
  ring_matmul<Weights, DecodingWarp>({x, out, num_tokens, slots, experts, order, bounds}, codes, scales);
}
