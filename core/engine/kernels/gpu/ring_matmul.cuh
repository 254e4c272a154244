// Activations times a packed matrix, for any format. ring_matmul.py supplies the constants.
//
// A block owns some rows of a matrix and a batch of up to TOKENS tokens. It streams them, step by step,
// through a ring of STAGES stages in shared memory. Of each step, a warp takes ROW_TILES tiles of 16 rows by
// one *unit* of 128 columns. Rows and tokens that do not exist are left unfetched: whatever they hold stays
// in their own sums.
//
// A format supplies a subclass of `WarpSums` or takes `DecodingWarp`, and a class of weights, which has:
// - `Memory`, its part of the ring;
// - a constructor from that, a slot, and the format's tensors;
// - `prefetch_rows(tensors)`, which starts to fill L2 while the kernel before finishes;
// - `fetch(step)`, which starts a thread's copies;
// - `unpack(step)`, which may rewrite what those brought, but is not called if there are FETCH_WARPS.

struct Operands {
  const Run* x;
  void* out;  // with splits, float32 and with a leading axis for them
  int num_tokens;
  const int *slots, *experts, *order, *bounds;
};

// ---- Finding the batch ----

// Over the lanes up to this one.
inline int running_sum(int value) {
  each<1, 5>([&](int, int level) {
    const int earlier = __shfl_up_sync(~0u, value, 1 << level);
    if (threadIdx.x % 32 >= 1 << level) value += earlier;
  });
  return value;
}

// blockIdx.x counts batches, and blockIdx.y blocks of rows. blockIdx.z counts splits or further batches.
inline Batch find_batch(const Operands& operands) {
  const int index = blockIdx.x + (IS_SORTED ? blockIdx.z * gridDim.x : 0), *bounds = operands.bounds;
  int slot = 0, first = index * TOKENS, end = operands.num_tokens;
  if (IS_SORTED) {
    int group = 0, passed = 0, counted = 0;
#pragma unroll
    for (int start = 0; start < EXPERTS; start += 32) {
      const int own = start + threadIdx.x % 32;
      const u32 batches = own < EXPERTS ? u32(bounds[own + 1] - bounds[own] + TOKENS - 1) / TOKENS : 0;
      const bool is_passed = counted + running_sum(batches) <= index && own < EXPERTS;
      group += __popc(__ballot_sync(~0u, is_passed));
      passed += __reduce_add_sync(~0u, is_passed ? batches : 0);
      counted += __reduce_add_sync(~0u, batches);
    }
    slot = group - 1, first = bounds[group] + (index - passed) * TOKENS, end = bounds[group + 1];
  } else if (EXPERTS) {
    slot = operands.experts[index];
  }
  if (EXPERTS && operands.slots && slot >= 0) slot = operands.slots[slot];
  return {operands.order, first, TOKENS == 1 ? 1 : min(end - first, TOKENS), slot};
}

// ---- Storing the result ----

inline void await_multipliers() { asm volatile("bar.sync 1, %0;" ::"n"(MULTIPLIERS) : "memory"); }

inline void store_sums(const WarpSums& warp, BlockSums& block, Batch batch, const Operands& operands) {
  await_multipliers();
  warp.share(block);
  await_multipliers();
  constexpr int COUNT = TOKENS >= 32 && ROWS % 4 == 0 ? 4 : 1;
  const Share<TOKENS, BLOCK_ROWS / COUNT, MULTIPLIERS> own;
  const int row = own.column * COUNT;
  if (row >= block_height()) return;
  own.for_rows(batch.size, [&](int down) {
    float sums[4];
    each<UNITS, COUNT>([&](int unit, int i) {
      sums[i] = (unit ? sums[i] : -0.f) + block.of[unit][own.top + down][row + i];
    });
    const u64 token = (SPLITS > 1 ? blockIdx.z * operands.num_tokens : 0) + batch[own.top + down];
    const u64 place = (token * ROWS + blockIdx.y * BLOCK_ROWS + row) / COUNT;
    void* out = operands.out;
    if (SPLITS > 1 && COUNT > 1) ((float4*)out)[place] = {sums[0], sums[1], sums[2], sums[3]};
    else if (SPLITS > 1) ((float*)out)[place] = sums[0];
    else if (COUNT > 1) ((uint2*)out)[place] = {to_pair(sums[0], sums[1]), to_pair(sums[2], sums[3])};
    else ((u16*)out)[place] = to_half(sums[0]);
  });
}

// ---- The ring ----

// The warps that multiply hand a stage back to those that fetch.
inline void release(u32 stage) {
  asm volatile("bar.arrive %0, %1;" ::"r"(2 + stage), "n"(THREADS) : "memory");
}
inline void await_release(u32 stage) {
  asm volatile("bar.sync %0, %1;" ::"r"(2 + stage), "n"(THREADS) : "memory");
}

template <class Weights>
struct Shared {
  union {
    struct {
      Inputs inputs[STAGES];
      typename Weights::Memory weights;
    } ring;
    BlockSums sums;
  };
  CopyBarrier filled[STAGES];
};

template <class Weights, class Warp, class... Tensors>
inline void ring_matmul(const Operands& operands, Tensors... tensors) {
  static_assert(sizeof(Shared<Weights>) <= SHARED_BYTES);
  extern __shared__ __align__(1024) u8 memory[];
  auto& shared = *(Shared<Weights>*)memory;
  auto& ring = shared.ring;

  if (EXPERTS) await_inputs();
  else if (OVERLAP) Weights::prefetch_rows(tensors...);
  const Batch batch = find_batch(operands);
  if (IS_SORTED && batch.size <= 0) return;
  const Weights weights(ring.weights, batch.slot, tensors...);
  const u32 first = first_step(), end = batch.slot < 0 ? 0 : first_step(1);

#if FETCH_WARPS
  // Copies stall a warp while the memory is busy. With others to make them, no warp waits for its neighbours.
  if (threadIdx.x < STAGES) shared.filled[threadIdx.x].expect(FETCHERS);
  __syncthreads();
  if (!EXPERTS) await_inputs();
  if (uniform(threadIdx.x) >= MULTIPLIERS) {
    const InputReader inputs(operands.x, batch);
#pragma unroll 1
    for (Step step = {first}; step < end; step.advance()) {
      if (step >= first + STAGES) await_release(step.stage);
      weights.fetch(step), inputs.fetch(step, ring.inputs[step.stage]);
      shared.filled[step.stage].arrive();
    }
    asm volatile("cp.async.wait_all;" ::: "memory");
    return;
  }
  Warp warp(batch);
#pragma unroll 1
  for (Step step = {first}; step < end; step.advance()) {
    shared.filled[step.stage].await((step - first) / STAGES);
    publish_copies();
    warp.multiply(step, weights, ring.inputs[step.stage]);
    if (step + STAGES < end) release(step.stage);
  }
#else
  const InputReader inputs(operands.x, batch);
  Step ahead = {first};
  const auto fetch_next = [&] {
    if (ahead < end) weights.fetch(ahead), inputs.fetch(ahead, ring.inputs[ahead.stage]);
    asm volatile("cp.async.commit_group;");
    ahead.advance();
  };
  if (!EXPERTS) await_inputs();
  each<1, STAGES - 1>([&](int, int) { fetch_next(); });
  Warp warp(batch);
#pragma unroll 1
  for (Step step = {first}; step < end; step.advance()) {
    asm volatile("cp.async.wait_group %0;" ::"n"(STAGES - 2) : "memory");
    weights.unpack(step);
    publish_copies();
    __syncthreads();
    fetch_next();
    warp.multiply(step, weights, ring.inputs[step.stage]);
  }
#endif
  store_sums(warp, shared.sums, batch, operands);
}
