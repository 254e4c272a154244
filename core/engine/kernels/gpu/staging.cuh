// Tables in shared memory: filling them asynchronously, and reading them as operands of tensor cores.

// Unrolled loops, so that the arrays that they index stay in registers.
template <int OUTER, int INNER, class Visit>
inline void each(Visit visit) {
#pragma unroll
  for (int i = 0; i < OUTER * INNER; i++) visit(i / INNER, i % INNER);
}

struct alignas(16) Run { u32 pairs[4]; };

inline u32 address_of(const void* shared) { return __cvta_generic_to_shared(shared); }

// Runs are permuted so that those of a column lie in different banks. Padding would slow the copies down.
template <int HEIGHT, int WIDTH>
struct Table {
  Run runs[HEIGHT][WIDTH];

  // `down` is a constant that adds to the row.
  u32 offset(u32 row, u32 column, u32 down) const {
    const u32 flips = (row + down % 8) % 8 * min(WIDTH & -WIDTH, 8) / 8;
    return sizeof(Run) * (row * WIDTH + (column ^ flips)) + sizeof(Run) * WIDTH * down;
  }
  u32 address(u32 row, u32 column, u32 down) const { return address_of(this) + offset(row, column, down); }
};

// The share of a table that falls to one of SHARERS consecutive threads: a column, in every STRIDEth row.
template <int HEIGHT, int WIDTH, int SHARERS>
struct Share {
  static constexpr int STRIDE = SHARERS / WIDTH, TURNS = (HEIGHT - 1) / STRIDE + 1;
  const int thread = SHARERS < THREADS ? threadIdx.x % SHARERS : threadIdx.x;
  const int top = thread / WIDTH, column = thread % WIDTH;

  // Gives `visit` the distance from `top` of each of its rows that is above `height`.
  template <class Visit>
  void for_rows(int height, Visit visit) const {
    if (SHARERS % WIDTH && top == STRIDE) return;
    __builtin_assume(top < STRIDE);
#pragma unroll
    for (int down = 0; down < HEIGHT; down += STRIDE)
      if (top + down < height) visit(down);
  }
};

// Keeps a pointer in registers. The compiler would rather work it out again at every use.
template <class T>
inline const T* held(const T* pointer) {
  asm volatile("" : "+l"(pointer));
  return pointer;
}

// The first lane's value, which the compiler then knows to be the same throughout the warp.
inline int uniform(int value) { return __shfl_sync(~0u, value, 0); }

// For a run that does not exist, it reads nothing and writes zeros.
inline void copy_run(u32 address, const void* run, bool exists = true) {
  const int size = exists ? 16 : 0;
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(address), "l"(run), "r"(size));
}
inline void copy_word(u32 address, const u32* word) {
  asm volatile("cp.async.ca.shared.global [%0], [%1], 4;" ::"r"(address), "l"(word));
}

// The first bytes of a run, at once. An asynchronous copy would read all 16.
inline void copy_bytes(u32 address, const u8* bytes, int count) {
#pragma unroll 1
  for (int i = 0; i < count; i++)
    asm volatile("st.shared.u8 [%0], %1;" ::"r"(address + i), "r"(u32(bytes[i])));
}

// A round of this barrier is over when the copies of all the threads that it expects have arrived.
struct CopyBarrier {
  u64 state;

  void expect(int threads) {
    asm volatile("mbarrier.init.shared.b64 [%0], %1;" ::"r"(address_of(this)), "r"(threads) : "memory");
  }
  // For what this thread has copied, or started to. It does not wait.
  void arrive() {
    asm volatile("cp.async.mbarrier.arrive.shared.b64 [%0]; mbarrier.arrive.shared.b64 _, [%0];"
                 ::"r"(address_of(this)) : "memory");
  }
  // The round must be the current one, or the last.
  void await(u32 round) {
    asm volatile("{ .reg .pred is_over; again: mbarrier.try_wait.parity.shared.b64 is_over, [%0], %1;"
                 "@!is_over bra again; }" ::"r"(address_of(this)), "r"(round % 2) : "memory");
  }
};

// Each eight lanes name the runs of a matrix. Of each matrix, a lane gets pair `lane % 4` of run `lane / 4`.
inline void load_matrices(u32 (&to)[2], u32 address) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x2.shared.b16 {%0, %1}, [%2];"
               : "=r"(to[0]), "=r"(to[1]) : "r"(address));
}
inline void load_matrices(u32 (&to)[4], u32 address) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(to[0]), "=r"(to[1]), "=r"(to[2]), "=r"(to[3]) : "r"(address));
}
