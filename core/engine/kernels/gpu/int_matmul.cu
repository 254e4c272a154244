// Few tokens times grouped integers in the layout of integers.py. int_matmul.py supplies the constants.
//
// A block owns some rows of a matrix, and streams them through a ring of stages in shared memory. Of each
// stage, a warp takes ROW_TILES tiles of 16 rows by one *unit* of 128 columns. Tensor cores multiply by
// `code - zero`, which is exact in either 16-bit type, and the scales are applied to their float32 sums.

constexpr int THREADS = 32 * ROW_WARPS * UNITS, BLOCK_ROWS = 16 * ROW_TILES * ROW_WARPS;
constexpr int UNIT = 128, STAGE_COLUMNS = UNIT * UNITS, STEPS = (COLUMNS - 1) / STAGE_COLUMNS + 1;
constexpr int SPANS = STAGE_COLUMNS / SPAN;  // the columns of a span share a group
// The groups of a unit are fetched together, if they start at an aligned place.
constexpr int BUNDLE = GROUP_SPANS == 1 && GROUPS % (UNIT / SPAN) == 0 ? UNIT / SPAN : 1;
constexpr int TOKEN_TILES = (TOKENS + 7) / 8, LOW_BITS = BITS == 3 ? 2 : BITS;
constexpr int ROW_RUNS = COLUMNS * BITS / UNIT;
constexpr bool IS_SORTED = IS_ROUTED && TOKENS > 1;

// Unrolled loops, so that the arrays that they index stay in registers.
template <int OUTER, int INNER, class Visit>
inline void each(Visit visit) {
#pragma unroll
  for (int i = 0; i < OUTER * INNER; i++) visit(i / INNER, i % INNER);
}

// ---- Shared memory ----

struct alignas(16) Run { u32 pairs[4]; };
struct alignas(8) Group { u32 scale, zero; };

inline u32 address_of(const void* shared) { return __cvta_generic_to_shared(shared); }

// Runs are permuted so that those of a column lie in different banks. Padding would slow the copies down.
template <int HEIGHT, int WIDTH>
struct alignas(128) Table {
  Run runs[HEIGHT][WIDTH];

  // `down` is a constant that adds to the row.
  u32 address(u32 row, u32 column, u32 down) const {
    const u32 flips = (row + down % 8) % 8 * min(WIDTH, 8) / 8;
    return address_of(this) + sizeof(Run) * (row * WIDTH + (column ^ flips)) + sizeof(Run) * WIDTH * down;
  }
};

struct Stage {
  Table<TOKENS, STAGE_COLUMNS / 8> x;
  Table<BLOCK_ROWS, UNITS * LOW_BITS> low;
#if BITS == 3
  Table<BLOCK_ROWS, UNITS> high;
#endif
  Group groups[BLOCK_ROWS][SPANS | 1];  // the first of each bundle, then the second, ...
};

union Shared {
  Stage stages[STAGES];
  float sums[UNITS][TOKENS][BLOCK_ROWS + 4];
};
static_assert(sizeof(Shared) <= SHARED_BYTES);

inline void copy_async(u32 address, const Run* run) {
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16;" ::"r"(address), "l"(run));
}
inline void copy_async(u32 address, const u32* word) {
  asm volatile("cp.async.ca.shared.global [%0], [%1], 4;" ::"r"(address), "l"(word));
}

// Each eight lanes name the runs of a matrix. Of each matrix, a lane gets pair `lane % 4` of run `lane / 4`.
inline void load_matrices(u32 (&to)[2], u32 address) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x2.shared.b16 {%0, %1}, [%2];"
               : "=r"(to[0]), "=r"(to[1]) : "r"(address));
}
inline void load_matrices(u32 (&to)[4], u32 address) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(to[0]), "=r"(to[1]), "=r"(to[2]), "=r"(to[3]) : "r"(address));
}

// ---- Decoding ----

// The last bit of BASE is worth one, so inserting a code adds it. bfloat16 has room for seven bits only:
// the eighth doubles a second BASE, and 256 is taken from the two.
constexpr bool IN_TWO_PARTS = BFLOAT16 && BITS == 8;
constexpr u32 BASE = BFLOAT16 ? 0x43004300 : 0x64006400, MINUS_256 = 0xc380c380;
constexpr float BIAS = IN_TWO_PARTS ? 0 : BFLOAT16 ? 128 : 1024;

// `words & mask | rest` in both halves, as one instruction.
inline u32 insert(u32 words, u32 mask, u32 rest) {
  asm("lop3.b32 %0, %0, %1, %2, 0xea;" : "+r"(words) : "r"(mask * 0x10001), "r"(rest));
  return words;
}

// Before Hopper, bfloat16 has no plain addition.
inline u32 add(u32 a, u32 b) {
  asm("fma.rn." HALF "x2 %0, %0, %1, %2;" : "+r"(a) : "r"(BFLOAT16 ? 0x3f803f80 : 0x3c003c00), "r"(b));
  return a;
}

// `code - zero` for this lane's two of the eight columns from `column` of a unit, in one half of a tile.
inline u32 decode(const u32 (&runs)[BITS][2], int half, int column, Group group) {
  const int bit = column / 8 * LOW_BITS;
  const u32 words = runs[bit / 16][half] >> bit % 16;
  if (IN_TWO_PARTS)
    return add(add(insert(words, 127, BASE), group.zero), add(insert(words, 128, BASE), MINUS_256));
  const u32 low = insert(words, (1 << LOW_BITS) - 1, BASE), high = runs[BITS - 1][half];
  return add(BITS == 3 ? insert(__funnelshift_r(high, high, column / 8 - 2), 4, low) : low, group.zero);
}

// The float32 bits of the scale in the low end of `bits`.
inline u32 widen(u32 bits) {
  if (FLOAT16_SCALES) asm("cvt.f32.f16 %0, %1;" : "=r"(bits) : "h"(u16(bits)));
  return FLOAT16_SCALES || SCALE_BYTES == 4 ? bits : bits << 16;
}

// ---- Filling a stage ----

inline int block_height() {
  return ROWS % BLOCK_ROWS ? min(BLOCK_ROWS, ROWS - int(blockIdx.y) * BLOCK_ROWS) : BLOCK_ROWS;
}

inline bool is_inside(int step, int column) {
  return COLUMNS % STAGE_COLUMNS == 0 || step * STAGE_COLUMNS + column < COLUMNS;
}

// Keeps a pointer in registers. The compiler would rather work it out again at every use.
template <class T>
inline const T* held(const T* pointer) {
  asm volatile("" : "+l"(pointer));
  return pointer;
}

// A thread's share of a HEIGHT x WIDTH table: one column of it, in every STRIDEth row from `top`.
template <int HEIGHT, int WIDTH>
struct Share {
  static_assert(THREADS % WIDTH == 0);
  static constexpr int STRIDE = THREADS / WIDTH, TURNS = (HEIGHT - 1) / STRIDE + 1;
  const int top = threadIdx.x / WIDTH, column = threadIdx.x % WIDTH;

  // Gives `visit` the distance from `top` of each of its rows that is above `height`.
  template <class Visit>
  void for_rows(int height, Visit visit) const {
    __builtin_assume(top < STRIDE);
#pragma unroll
    for (int down = 0; down < HEIGHT; down += STRIDE)
      if (top + down < height) visit(down);
  }
};

// Reads a plane of fields of WIDTH bits, which follows EARLIER bits of each code.
template <int WIDTH, int EARLIER>
struct PlaneReader : Share<BLOCK_ROWS, UNITS * WIDTH> {
  const Run* runs;

  PlaneReader(const Run* codes, i64 row)
      : runs(held(codes + (row + this->top) * ROW_RUNS + COLUMNS / UNIT * EARLIER + this->column)) {}

  void fetch(int step, Table<BLOCK_ROWS, UNITS * WIDTH>& table) const {
    if (!is_inside(step, this->column * (UNIT / WIDTH))) return;
    this->for_rows(block_height(), [&](int down) {
      copy_async(table.address(this->top, this->column, down), runs + step * UNITS * WIDTH + down * ROW_RUNS);
    });
  }
};

// Nothing under four bytes can be copied asynchronously, so this copies the words round scales and zeros.
struct GroupReader : Share<BLOCK_ROWS, SPANS / BUNDLE> {
  static constexpr int BUNDLES = SPANS / BUNDLE, SCALE_WORDS = (BUNDLE * SCALE_BYTES + 3) / 4;
  const u32 *scales, *zeros;

  GroupReader(const u32* all_scales, const u32* all_zeros, i64 slot)
      : scales(held(all_scales + slot * (ROWS * GROUPS / 4 * SCALE_BYTES))),
        zeros(held(all_zeros + slot * (ROWS * GROUPS / 4))) {}

  // Gives `visit` a bundle's place in the stage, and its index in the matrix.
  template <class Visit>
  void for_bundles(int step, Stage& stage, Visit visit) const {
    if (!is_inside(step, column * BUNDLE * SPAN)) return;
    const u32 span = step * SPANS + column * BUNDLE;
    const u32 first = (blockIdx.y * BLOCK_ROWS + top) * GROUPS + span / GROUP_SPANS;
    for_rows(block_height(), [&](int down) {
      visit(stage.groups[top + down] + column, first + down * GROUPS);
    });
  }
  void fetch(int step, Stage& stage) const {
    for_bundles(step, stage, [&](Group* groups, u32 index) {
      each<1, SCALE_WORDS>([&](int, int word) {
        copy_async(address_of(&groups[word * BUNDLES].scale), scales + index / (4 / SCALE_BYTES) + word);
      });
      copy_async(address_of(&groups->zero), zeros + index / 4);
    });
  }
  // Replaces those words with float32 scales, and with the pairs that `decode` adds.
  void unpack(int step, Stage& stage) const {
    for_bundles(step, stage, [&](Group* groups, u32 index) {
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

// Draws 32 KB of this block's rows into L2 while the kernel before finishes. More would hold up the copies.
inline void prefetch_rows(const Run* codes, const u32* scales, const u32* zeros) {
#if OVERLAP
  if (threadIdx.x >= block_height()) return;
  const i64 row = blockIdx.y * BLOCK_ROWS + threadIdx.x;
  const int bytes = 16 * min(ROW_RUNS, (255 / BLOCK_ROWS + 1) * 8);
  prefetch(scales + row * GROUPS * SCALE_BYTES / 4);
  prefetch(zeros + row * GROUPS / 4);
  asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(codes + row * ROW_RUNS), "r"(bytes));
#endif
}

// The tokens, or the pairs of a token and an expert, that a block multiplies together.
struct Batch {
  const int* order;
  int first, size;

  int operator[](int token) const { return IS_SORTED ? order[first + token] : first + token; }
};

struct InputReader : Share<TOKENS, STAGE_COLUMNS / 8> {
  const Run* runs[TURNS];
  const int size;

  InputReader(const Run* x, Batch batch) : size(batch.size) {
    for_rows(size, [&](int down) {
      runs[down / STRIDE] = held(x + i64(batch[top + down] / PAIRS_PER_ROW) * (COLUMNS / 8) + column);
    });
  }
  void fetch(int step, Stage& stage) const {
    if (!is_inside(step, 8 * column)) return;
    for_rows(size, [&](int down) {
      copy_async(stage.x.address(top, column, down), runs[down / STRIDE] + step * (STAGE_COLUMNS / 8));
    });
  }
};

// ---- Multiplying ----

// Rows and tokens that do not exist are left unfetched: whatever they hold stays in their own sums.
struct Warp {
  const int lane = threadIdx.x % 32, index = threadIdx.x / 32;
  const int unit = index / ROW_WARPS, top = index % ROW_WARPS * 16 * ROW_TILES;
  float sums[ROW_TILES][TOKEN_TILES][4] = {};

  void multiply(int step, const Stage& stage) {
    u32 runs[ROW_TILES][BITS][2];
    each<ROW_TILES, LOW_BITS>([&](int tile, int run) {
      load_matrices(runs[tile][run], stage.low.address(top + lane % 16, unit * LOW_BITS + run, 16 * tile));
#if BITS == 3
      if (run == 0) load_matrices(runs[tile][2], stage.high.address(top + lane % 16, unit, 16 * tile));
#endif
    });
#pragma unroll
    for (int start = 0; start < UNIT; start += SPAN)
      if (is_inside(step, unit * UNIT + start)) multiply_span(stage, runs, start);
  }

  void multiply_span(const Stage& stage, const u32 (&runs)[ROW_TILES][BITS][2], int start) {
    const int place = BUNDLE > 1 ? start / SPAN * UNITS + unit : (unit * UNIT + start) / SPAN;
    Group groups[ROW_TILES][2];
    each<ROW_TILES, 2>([&](int tile, int half) {
      groups[tile][half] = stage.groups[top + 16 * tile + 8 * half + lane / 4][place];
    });
    float unscaled[ROW_TILES][TOKEN_TILES][4] = {};
#pragma unroll
    for (int column = start; column < start + SPAN; column += 32) {
      u32 w[ROW_TILES][8], x[4];
      each<ROW_TILES, 8>([&](int tile, int i) {
        w[tile][i] = decode(runs[tile], i % 2, column + i / 2 * 8, groups[tile][i % 2]);
      });
#pragma unroll
      for (int tokens = 0; tokens < TOKEN_TILES; tokens++) {
        load_matrices(x, stage.x.address(lane % 8 % TOKENS, unit * 16 + column / 8 + lane / 8, 8 * tokens));
        each<2, ROW_TILES>([&](int k, int tile) {
          const u32* a = w[tile] + 4 * k;
          mma(unscaled[tile][tokens], a[0], a[1], a[2], a[3], x[2 * k], x[2 * k + 1]);
        });
      }
    }
    each<ROW_TILES, 4 * TOKEN_TILES>([&](int tile, int i) {
      const float scale = __uint_as_float(groups[tile][i % 4 / 2].scale);
      sums[tile][i / 4][i % 4] += unscaled[tile][i / 4][i % 4] * scale;
    });
  }

  void share_sums(Shared& shared) const {
    each<ROW_TILES, 4 * TOKEN_TILES>([&](int tile, int i) {
      const int token = i / 4 * 8 + lane % 4 * 2 + i % 2, row = top + 16 * tile + i % 4 / 2 * 8 + lane / 4;
      if (token < TOKENS) shared.sums[unit][token][row] = sums[tile][i / 4][i % 4];
    });
  }
};

inline void store_sums(const Shared& shared, Batch batch, u16* out) {
  const Share<TOKENS, BLOCK_ROWS> own;
  if (own.column >= block_height()) return;
  own.for_rows(batch.size, [&](int down) {
    float sum = 0;
    each<1, UNITS>([&](int, int unit) { sum += shared.sums[unit][own.top + down][own.column]; });
    out[i64(batch[own.top + down]) * ROWS + blockIdx.y * BLOCK_ROWS + own.column] = to_half(sum);
  });
}

// blockIdx.y counts blocks of rows. With routing, blockIdx.x is a pair or, if they are sorted, 1 + an expert.
extern "C" __global__ void __launch_bounds__(THREADS, 1) int_matmul(
    const Run* x, const Run* codes, const u32* scales, const u32* zeros, u16* out, int num_tokens,
    const int* slots, const int* experts, const int* order, const int* bounds) {
  extern __shared__ Shared memory[];
  Shared& shared = *memory;
  if (IS_ROUTED) await_inputs();
  else prefetch_rows(codes, scales, zeros);

  int slot = 0, first = 0, end = num_tokens;
  if (IS_SORTED) slot = blockIdx.x - 1, first = bounds[blockIdx.x], end = bounds[blockIdx.x + 1];
  else if (IS_ROUTED) slot = experts[blockIdx.x], first = blockIdx.x, end = first + 1;
  if (IS_ROUTED && slots && slot >= 0) slot = slots[slot];
  const int steps = slot < 0 ? 0 : STEPS;

  const i64 row = i64(slot) * ROWS + blockIdx.y * BLOCK_ROWS;
  const PlaneReader<LOW_BITS, 0> low(codes, row);
  const GroupReader groups(scales, zeros, slot);
  for (; !IS_SORTED || first < end; first += TOKENS) {
    const Batch batch = {order, first, min(end - first, TOKENS)};
    const InputReader inputs(x, batch);
    const auto fetch = [&](int step, Stage& stage) {
      if (step < steps) {
        groups.fetch(step, stage);
        low.fetch(step, stage.low);
#if BITS == 3
        PlaneReader<1, LOW_BITS>(codes, row).fetch(step, stage.high);
#endif
        inputs.fetch(step, stage);
      }
      asm volatile("cp.async.commit_group;");
    };
    if (!IS_ROUTED) await_inputs();
    each<1, STAGES - 1>([&](int, int step) { fetch(step, shared.stages[step]); });

    Warp warp;
    int current = 0, spent = STAGES - 1;
#pragma unroll 1
    for (int step = 0; step < steps; step++) {
      asm volatile("cp.async.wait_group %0;" ::"n"(STAGES - 2) : "memory");
      groups.unpack(step, shared.stages[current]);
      __syncthreads();
      fetch(step + STAGES - 1, shared.stages[spent]);
      warp.multiply(step, shared.stages[current]);
      spent = current, current = current == STAGES - 1 ? 0 : current + 1;
    }
    __syncthreads();
    warp.share_sums(shared);
    __syncthreads();
    store_sums(shared, batch, out);
    if (!IS_SORTED) return;
    __syncthreads();
  }
}
