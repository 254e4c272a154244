// A few tokens times an AQLM matrix: codebook entries go straight into the tensor cores.
//
// A block takes a range of one part's rows, a split of the columns, and a batch of TOKENS tokens. Each warp
// keeps the activations of 256 columns in registers and walks down the rows.
//
// Random reads are fastest from shared memory, so a block copies HELD entries of each codebook there; with
// HELD at 0, it reads them from global memory. A codebook that does not fit is cut into SLICES. Each has
// blocks of its own, which read every code and take the entries of other slices as zeros.

constexpr int SPAN = 64;  // the columns of a lane; in whatever order the tensor cores sum them, x follows it
constexpr int ROW_SPANS = COLUMNS / SPAN, SPAN_BYTES = SPAN / GROUP_SIZE * BOOKS * (CODE_BITS > 8 ? 2 : 1);
constexpr int PIECES = GROUP_SIZE / 8;  // of 16 bytes, in an entry
constexpr int QUADS = (TOKENS + 3) / 4, OCTETS = (TOKENS + 7) / 8;

// [PIECES][HELD][WAYS]. With 8 ways, each has banks of its own and holds codebook `way % BOOKS`. Neighbouring
// lanes start at different ways, so their reads never conflict.
extern __shared__ uint4 table[];

struct alignas(SPAN_BYTES < 16 ? SPAN_BYTES : 16) Codes {
  u32 words[SPAN_BYTES / 4];

  // `base + stride * code`. A dot product with one nonzero factor also picks the code, in one instruction.
  u32 offset(int group, int book, u32 stride, u32 base) const {
    if (CODE_BITS > 8) return __dp2a_lo(words[group / 2], stride << group % 2 * 8, base);
    const int first = group * BOOKS;
    const u32 word = book < 4 ? words[first / 4] : words[(first + BOOKS - 1) / 4];
    return __dp4a(word, stride << (first + book) % 4 * 8, base);
  }

  // One codebook's share of eight weights.
  uint4 look_up(int eighth, int way, int slice, const uint4* codebook) const {
    const int group = eighth / PIECES, piece = eighth % PIECES;
    if (!HELD) return codebook[offset(group, 0, PIECES, piece)];
    const u32 place = offset(group, way % BOOKS, 16 * WAYS, 16 * (way - slice * HELD * WAYS));
    const char* start = (const char*)(table + piece * HELD * WAYS);
    return SLICES == 1 || place < 16 * HELD * WAYS ? *(const uint4*)(start + place) : uint4{};
  }
};

// A warp takes 16 rows in a step. A lane has one in each half.
struct Step {
  Codes codes[2];
  float scales[2];
};

inline void start_filling_table(const uint4* codebooks, int slice) {
  for (int i = threadIdx.x; i < HELD * WAYS; i += 32 * WARPS) {
    const int code = min(slice * HELD + i / WAYS, (1 << CODE_BITS) - 1);
    for (int piece = 0; piece < PIECES; piece++) {
      const u32 to = __cvta_generic_to_shared(table + piece * HELD * WAYS + i);
      const uint4* from = codebooks + ((i % BOOKS << CODE_BITS) + code) * PIECES + piece;
      // An entry that goes to several ways must come through the L1 cache, or the L2 cache is swamped.
      if (WAYS > 1) asm volatile("cp.async.ca.shared.global [%0], [%1], 16;" ::"r"(to), "l"(from) : "memory");
      else asm volatile("cp.async.cg.shared.global [%0], [%1], 16;" ::"r"(to), "l"(from) : "memory");
    }
  }
}

// With `experts`, each "token" is a pair, and a row of x serves `pairs_per_row` of them. If slices or splits
// share a sum, `out` is float32 [PARTIALS, tokens, rows].
extern "C" __global__ void __launch_bounds__(32 * WARPS, 1)
    multiply(const uint4* x, const Codes* codes, const uint4* codebooks, const float* scales, void* out,
             const int* experts, const int* slots, int pairs_per_row, int tokens, int block_rows, int parts,
             int first_end, int second_end, int rows) {
  // Two sides, so that one barrier a step is enough.
  __shared__ float exchange[2][WARPS][2 * QUADS][32];
  const int lane = threadIdx.x % 32, warp = threadIdx.x / 32, first_token = blockIdx.z * TOKENS;
  const int slice = blockIdx.x % SLICES, span = (blockIdx.x / SLICES * WARPS + warp) * 4 + lane % 4;

  // Each part's ranges count from its first row.
  int part = 0, begin = blockIdx.y * block_rows, end = first_end;
  if (begin >= end) part = 1, begin -= (begin - end) % block_rows, end = second_end;
  if (begin >= end) part = 2, begin -= (begin - end) % block_rows, end = rows;
  end = min(end, begin + block_rows);

  auto store = [&](int row, int token, float sum) {
    const i64 place = ((i64)blockIdx.x * tokens + token) * rows + row;
    if (PARTIALS > 1) ((float*)out)[place] = sum;
    else ((u16*)out)[place] = to_half(sum);
  };

  await_inputs();
  i64 slot = experts ? experts[first_token] : 0;
  if (slots && slot >= 0) slot = slots[slot];
  if (slot < 0) {
    for (int row = begin + threadIdx.x; row < end; row += 32 * WARPS) store(row, first_token, 0);
    return;
  }
  codes += slot * rows * ROW_SPANS + min(span, ROW_SPANS - 1);
  codebooks += (slot * parts + part) * (BOOKS * PIECES << CODE_BITS);
  scales += slot * rows;

  // Past the last row or column a lane reads that one again: its sums are dropped, or its inputs are zeros.
  auto read_step = [&](int first_row) {
    Step step;
    for (int half = 0; half < 2; half++) {
      const i64 row = min(first_row + 8 * half + lane / 4, end - 1);
      step.codes[half] = codes[row * ROW_SPANS], step.scales[half] = scales[row];
    }
    return step;
  };
  Step next = read_step(begin);
  start_filling_table(codebooks, slice);

  // The even columns of a product are one quad of tokens, and the odd ones the next.
  uint4 inputs[OCTETS][8];
  for (int octet = 0; octet < OCTETS; octet++) {
    const int token = min(first_token + min(8 * octet + lane / 8 + (lane & 4), TOKENS - 1), tokens - 1);
    const uint4* from = x + ((i64)(token / pairs_per_row) * ROW_SPANS + span) * 8;
    for (int eighth = 0; eighth < 8; eighth++)
      inputs[octet][eighth] = span < ROW_SPANS ? from[eighth] : uint4{};
  }
  asm volatile("cp.async.wait_all;" ::: "memory");
  __syncthreads();

  for (int first_row = begin, side = 0; first_row < end; first_row += 16, side ^= 1) {
    const Step step = next;
    next = read_step(first_row + 16);
    float sums[OCTETS][4] = {};
#pragma unroll
    for (int eighth = 0; eighth < 8; eighth++)
      for (int book = 0; book < BOOKS; book++) {
        const int way = (lane + book) % WAYS;
        const uint4 upper = step.codes[0].look_up(eighth, way, slice, codebooks);
        const uint4 lower = step.codes[1].look_up(eighth, way, slice, codebooks);
        for (int octet = 0; octet < OCTETS; octet++) {
          const uint4 input = inputs[octet][eighth];
          mma(sums[octet], upper.x, lower.x, upper.y, lower.y, input.x, input.y);
          mma(sums[octet], upper.z, lower.z, upper.w, lower.w, input.z, input.w);
        }
      }

    for (int half = 0; half < 2; half++)
      for (int quad = 0; quad < QUADS; quad++)
        exchange[side][warp][2 * quad + half][lane] = sums[quad / 2][2 * half + quad % 2] * step.scales[half];
    __syncthreads();
    for (int i = warp; i < 2 * QUADS; i += WARPS) {
      float sum = 0;
      for (int other = 0; other < WARPS; other++) sum += exchange[side][other][i][lane];
      const int row = first_row + i % 2 * 8 + lane / 4, token = first_token + i / 2 * 4 + lane % 4;
      if (row < end && token < min(first_token + TOKENS, tokens)) store(row, token, sum);
    }
  }
}
