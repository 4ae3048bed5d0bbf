// Reductions of `T` along any axes. `REDUCTION` names one of the classes below.
//
// A block works on several results at once, and `along` of its threads share the elements of each.
// When results are few, each row of the grid reduces a part, and a second launch their states.

typedef Wide<T> W;

template <class S, class R> struct Plain {
  typedef S State;
  typedef R Result;
  static INLINE S lift(W x, i64) { return x; }
  static INLINE R result(S state, i64) { return narrow<R>(state); }
};

struct SumOf : Plain<W, T> {
  static INLINE W identity() { return 0; }
  static INLINE W merge(W a, W b) { return Add(a, b); }
};

struct ProdOf : Plain<W, T> {
  static INLINE W identity() { return 1; }
  static INLINE W merge(W a, W b) { return Mul(a, b); }
};

struct MaxOf : Plain<W, T> {
  static INLINE W identity() { return lowest<W>(); }
  static INLINE W merge(W a, W b) { return Max(a, b); }
};

struct MinOf : Plain<W, T> {
  static INLINE W identity() { return highest<W>(); }
  static INLINE W merge(W a, W b) { return Min(a, b); }
};

// Integers are summed as `f64`.
typedef decltype(W() + f32()) Promoted;
template <bool> struct Total {
  typedef f64 Type;
};
template <> struct Total<true> {
  typedef Promoted Type;
};

struct MeanOf : Plain<Total<is_real<W>>::Type, T> {
  static INLINE State identity() { return 0; }
  static INLINE State merge(State a, State b) { return a + b; }
  static INLINE T result(State sum, i64 length) { return narrow<T>(cast<W>(sum / length)); }
};

// As in NumPy, a NaN beats every number.
template <bool LARGEST, bool LAST> struct ArgOf {
  struct State {
    W value;
    i64 index;
  };
  typedef i64 Result;
  static INLINE bool beats(W a, W b) { return (LARGEST ? a > b : a < b) || (a != a && b == b); }
  static INLINE State identity() { return {0, -1}; }
  static INLINE State lift(W x, i64 index) { return {x, index}; }
  static INLINE i64 result(State state, i64) { return state.index; }
  static INLINE State merge(State a, State b) {
    if (a.index < 0 || b.index < 0) return a.index < 0 ? b : a;
    if (beats(a.value, b.value) || beats(b.value, a.value)) return beats(a.value, b.value) ? a : b;
    return (a.index > b.index) == LAST ? a : b;
  }
};

typedef REDUCTION Reduction;
typedef Reduction::State State;
static_assert(sizeof(State) <= 16, "the workspace has this much for each");

struct Args {
  const void* input;
  void* output;
  u64 results, length, whole_length, along, is_along_innermost, reads_states;
  Walk<1> kept, reduced;
};

KERNEL(THREADS) {
  u32 along = args.along, across = THREADS / along, step = args.is_along_innermost ? 1 : across;
  u32 turn = threadIdx.x / step % along;
  u32 own = args.is_along_innermost ? threadIdx.x / along : threadIdx.x % across;
  u64 index = (u64)blockIdx.x * across + own;

  State state = Reduction::identity();
  if (index < args.results) {
    i64 first = args.kept.offset(index);
    UNROLL_BY(4)
    for (u64 at = blockIdx.y * along + turn; at < args.length; at += gridDim.y * along) {
      i64 offset = first + args.reduced.offset(at);
      state = Reduction::merge(
          state, args.reads_states ? ((const State*)args.input)[offset]
                                   : Reduction::lift(widen(((const T*)args.input)[offset]), at));
    }
  }
  __shared__ State states[THREADS];
  for (u32 half = along / 2; half > 0; half /= 2) {
    if (turn >= half && turn < 2 * half) states[threadIdx.x] = state;
    __syncthreads();
    if (turn < half) state = Reduction::merge(state, states[threadIdx.x + half * step]);
  }
  if (turn != 0 || index >= args.results) return;
  if (gridDim.y > 1)
    ((State*)args.output)[index * gridDim.y + blockIdx.y] = state;
  else
    ((Reduction::Result*)args.output)[index] = Reduction::result(state, args.whole_length);
}
