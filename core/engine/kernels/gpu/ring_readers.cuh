// The readers that fill the ring of ring_matmul.cuh, which explains the terms.

constexpr int UNIT = 128, STAGE_COLUMNS = UNIT * UNITS, STEPS = (COLUMNS - 1) / STAGE_COLUMNS + 1;
constexpr int BLOCK_ROWS = 16 * ROW_TILES * ROW_WARPS;
constexpr int MULTIPLIERS = 32 * ROW_WARPS * UNITS;
constexpr int FETCHERS = FETCH_WARPS ? 32 * FETCH_WARPS : THREADS;
constexpr bool IS_SORTED = EXPERTS && TOKENS > 1;

constexpr int smaller(int a, int b) { return a < b ? a : b; }
constexpr int larger(int a, int b) { return a > b ? a : b; }

inline int block_height() {
  return ROWS % BLOCK_ROWS ? min(BLOCK_ROWS, ROWS - int(blockIdx.y) * BLOCK_ROWS) : BLOCK_ROWS;
}

// A step's number, and the stage that holds it.
struct Step {
  u32 number, stage = 0;

  operator u32() const { return number; }
  void advance() { number++, stage = stage == STAGES - 1 ? 0 : stage + 1; }
};

inline bool is_inside(Step step, int column) {
  return COLUMNS % STAGE_COLUMNS == 0 || step * STAGE_COLUMNS + column < COLUMNS;
}

// Each block has one of SPLITS stretches of the steps.
inline u32 first_step(int later_splits = 0) {
  return ((SPLITS > 1 ? blockIdx.z : 0) + later_splits) * STEPS / SPLITS;
}

// The tokens, or the pairs of a token and an expert, that a block multiplies together.
struct Batch {
  const int* order;
  int first, size, slot;

  int operator[](int token) const { return IS_SORTED ? order[first + token] : first + token; }
};

// The activations of a step. Hopper's tensor cores read tables of 64 columns.
struct Inputs {
  static constexpr int WIDTH = WARPGROUPS ? 8 : STAGE_COLUMNS / 8;
  Table<TOKENS, WIDTH> tables[STAGE_COLUMNS / 8 / WIDTH];
};

// Columns that do not exist become zeros.
struct InputReader : Share<TOKENS, Inputs::WIDTH, FETCHERS> {
  const Run* rows[IS_SORTED ? TURNS : 1];
  const int size;

  InputReader(const Run* x, Batch batch) : size(batch.size) {
    for_rows(size, [&](int down) {
      if (IS_SORTED || down == 0)
        rows[down / STRIDE] = held(x + i64(batch[top + down] / PAIRS_PER_ROW) * (COLUMNS / 8) + column);
    });
  }
  void fetch(Step step, Inputs& inputs) const {
    const u32 start = step * (STAGE_COLUMNS / 8);
    const Run* first = IS_SORTED ? nullptr : held(rows[0] + start);
    for_rows(size, [&](int down) {
      const Run* row = IS_SORTED ? rows[down / STRIDE] + start : first + down * (COLUMNS / 8);
#pragma unroll
      for (int right = 0; right < STAGE_COLUMNS / 8; right += Inputs::WIDTH) {
        const bool exists = is_inside(step, 8 * (column + right));
        copy_run(inputs.tables[right / Inputs::WIDTH].address(top, column, down), row + right, exists);
      }
    });
  }
};

// Streams a tensor that has an entry of BYTES bytes for every SHARERS columns of a row.
//
// Memory is slow to deliver less than a cache line of a row, so a thin plane is fetched for a PERIOD of
// several steps at once. If rows do not start with a run, the runs round their bytes are fetched.
template <int BYTES, int SHARERS, int ROW_BYTES = COLUMNS / SHARERS * BYTES>
struct Plane {
  static constexpr int OWN_LENGTH = STAGE_COLUMNS * BYTES / SHARERS, USED_BYTES = COLUMNS / SHARERS * BYTES;
  static constexpr int LENGTH = larger(larger(OWN_LENGTH, 16), smaller(LEAST_BYTES, 1024 * BYTES / SHARERS));
  static constexpr int PERIOD = LENGTH * SHARERS / BYTES / STAGE_COLUMNS, DEPTH = (STAGES - 2) / PERIOD + 2;
  static constexpr bool IS_ALIGNED = ROW_BYTES % 16 == 0;
  static constexpr int WIDTH = LENGTH / 16 + !IS_ALIGNED;
  using Memory = Table<BLOCK_ROWS, WIDTH>[DEPTH];

  const Memory& tables;
  const Share<BLOCK_ROWS, WIDTH, FETCHERS> share;
  const u8 *block, *own;

  Plane(const Memory& tables, const u8* tensor, i64 slot)
      : tables(tables),
        block(tensor + (slot * ROWS + blockIdx.y * BLOCK_ROWS) * ROW_BYTES),
        own(held(block + share.top * ROW_BYTES + 16 * share.column)) {}

  const auto& table(Step step) const { return tables[PERIOD == 1 ? step.stage : step / PERIOD % DEPTH]; }

  // Draws the first bytes of each row into L2.
  static void prefetch_rows(const u8* tensor, int bytes) {
    const int start = first_step() / PERIOD * LENGTH, size = min(bytes, USED_BYTES - start);
    if (threadIdx.x >= block_height()) return;
    const u8* row = tensor + i64(blockIdx.y * BLOCK_ROWS + threadIdx.x) * ROW_BYTES + start;
    if (IS_ALIGNED && bytes > 128) prefetch(row, size);
    else prefetch(row);
  }

  void fetch(Step step) const {
    if (step % PERIOD && step != first_step()) return;
    const u32 start = step / PERIOD * LENGTH;
    if (IS_ALIGNED && USED_BYTES % LENGTH && start + 16 * share.column >= USED_BYTES) return;
    const u8* first = held(own + start);
    share.for_rows(block_height(), [&](int down) {
      const u32 address = table(step).address(share.top, share.column, down);
      const u8* run = first + down * ROW_BYTES;
      if (IS_ALIGNED) return copy_run(address, run);
      run -= i64(run) & 15;
      const i64 left = i64(ROWS - blockIdx.y * BLOCK_ROWS) * ROW_BYTES - (run - block);
      if (left >= 16) copy_run(address, run);
      else copy_bytes(address, run, left);
    });
  }

  // Pair `lane % 4` of each run of a unit, in the rows `lane / 4` and `lane / 4 + 8` from `top + down`.
  void load_runs(u32* upper, u32* lower, Step step, int top, int down, int unit) const {
    constexpr int RUNS = OWN_LENGTH / UNITS / 16, AT_ONCE = RUNS > 1 ? 2 : 1;
    const int lane = threadIdx.x % 32, first = (step % PERIOD * UNITS + unit) * RUNS + lane / 16 % AT_ONCE;
#pragma unroll
    for (int run = 0; run < RUNS; run += AT_ONCE) {
      u32 pairs[2 * AT_ONCE];
      load_matrices(pairs, table(step).address(top + lane % 16, first + run, down));
      each<1, AT_ONCE>([&](int, int i) { upper[run + i] = pairs[2 * i], lower[run + i] = pairs[2 * i + 1]; });
    }
  }

  // The entry for a column of a step.
  u32 load_entry(Step step, u32 row, u32 down, u32 column) const {
    const u32 skew = IS_ALIGNED ? 0 : (i64(block) + (row + down) * ROW_BYTES) & 15;
    const u32 byte = skew + (step % PERIOD * STAGE_COLUMNS + column) / SHARERS * BYTES;
    const u8* entry = (const u8*)&table(step) + table(step).offset(row, byte / 16, down) + byte % 16;
    return BYTES == 1 ? *entry : BYTES == 2 ? *(const u16*)entry : *(const u32*)entry;
  }
};

// One that a format has only in some of its variants.
template <int SHARERS, int ROW_BYTES>
struct Plane<0, SHARERS, ROW_BYTES> {
  struct alignas(128) Memory {};

  Plane(const Memory&, const u8*, i64) {}
  static void prefetch_rows(const u8*, int) {}
  void fetch(Step) const {}
  void load_runs(u32*, u32*, Step, int, int, int) const {}
  u32 load_entry(Step, u32, u32, u32) const { return 0; }
};

// Of each row's codes, as much as makes 32 KB for a block. More would hold up the first copies.
constexpr int PREFETCHED_BYTES = (255 / BLOCK_ROWS + 1) * 128;
