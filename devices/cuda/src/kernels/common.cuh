// What every kernel starts with. NVRTC has no headers, so the types are declared here.

typedef signed char i8;
typedef short i16;
typedef int i32;
typedef long long i64;
typedef unsigned char u8;
typedef unsigned short u16;
typedef unsigned int u32;
typedef unsigned long long u64;
typedef float f32;
typedef double f64;
struct f16 {
  u16 bits;
};
struct bf16 {
  u16 bits;
};

#define INLINE __device__ __forceinline__
#define PRAGMA(text) _Pragma(#text)
#define UNROLL PRAGMA(unroll)
#define UNROLL_BY(count) PRAGMA(unroll count)

// A kernel may start while the one before it ends. It must touch no tensor until this returns.
INLINE void await_inputs() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
  asm volatile("griddepcontrol.launch_dependents;");
#endif
}

// Opens the body of the kernel, whose blocks have at most so many threads, and which sees `args`.
#define KERNEL(threads)                                                                          \
  INLINE void body(const Args& args);                                                            \
  extern "C" __global__ void __launch_bounds__(threads) run(const __grid_constant__ Args args) { \
    await_inputs();                                                                              \
    body(args);                                                                                  \
  }                                                                                              \
  INLINE void body(const Args& args)

template <class A, class B> constexpr bool is_same = false;
template <class A> constexpr bool is_same<A, A> = true;
template <class T> constexpr bool is_real = is_same<T, f32> || is_same<T, f64>;

// The type that arithmetic on `T` is done in.
template <class T> struct Widened {
  typedef T Type;
};
template <> struct Widened<f16> {
  typedef f32 Type;
};
template <> struct Widened<bf16> {
  typedef f32 Type;
};
template <class T> using Wide = typename Widened<T>::Type;

template <class T> INLINE T widen(T x) { return x; }
INLINE f32 widen(bf16 x) { return __uint_as_float((u32)x.bits << 16); }
INLINE f32 widen(f16 x) {
  f32 wide;
  asm("cvt.f32.f16 %0, %1;" : "=f"(wide) : "h"(x.bits));
  return wide;
}

template <class T> INLINE T narrow(Wide<T> x) { return x; }
template <> INLINE f16 narrow<f16>(f32 x) {
  f16 rounded;
  asm("cvt.rn.f16.f32 %0, %1;" : "=h"(rounded.bits) : "f"(x));
  return rounded;
}
template <> INLINE bf16 narrow<bf16>(f32 x) {
  bf16 rounded;
  asm("cvt.rn.bf16.f32 %0, %1;" : "=h"(rounded.bits) : "f"(x));
  return rounded;
}

template <class T> INLINE T highest() {
  if constexpr (is_real<T>)
    return __uint_as_float(0x7f800000);
  else if constexpr (T(-1) < T(1) && T(-1) != T(0))
    return T((1ull << (8 * sizeof(T) - 1)) - 1);
  else
    return T(-1);
}

template <class T> INLINE T lowest() {
  if constexpr (is_real<T>)
    return -highest<T>();
  else if constexpr (is_same<T, bool>)
    return false;
  else
    return T(~highest<T>());
}

// Floats truncate and saturate on the way to integers, and NaN gives 0.
template <class To, class From> INLINE To cast(From x) {
  if constexpr (is_real<From> && !is_real<To> && !is_same<To, bool>) {
    if (x != x) return 0;
    if (x <= (From)lowest<To>()) return lowest<To>();
    if (x >= (From)highest<To>()) return highest<To>();
  }
  return (To)x;
}

// Integers wrap around, and the larger or smaller of a NaN and a number is NaN.
template <class T> INLINE T Add(T a, T b) {
  if constexpr (is_real<T>)
    return a + b;
  else
    return T((u64)a + (u64)b);
}
template <class T> INLINE T Sub(T a, T b) {
  if constexpr (is_real<T>)
    return a - b;
  else
    return T((u64)a - (u64)b);
}
template <class T> INLINE T Mul(T a, T b) {
  if constexpr (is_real<T>)
    return a * b;
  else
    return T((u64)a * (u64)b);
}
template <class T> INLINE T Max(T a, T b) { return a < b || b != b ? b : a; }
template <class T> INLINE T Min(T a, T b) { return b < a || b != b ? b : a; }

// A size of 2 or more, with 2^64 over it, rounded up.
struct Divisor {
  u64 size, reciprocal;

  __device__ __noinline__ u64 slowly_into(u64 number) const { return number / size; }

  // The product is exact for numbers of 32 bits.
  INLINE u64 into(u64 number) const {
    return (number | size) >> 32 ? slowly_into(number) : __umul64hi((u32)number, reciprocal);
  }
};

// A loop nest over N operands, innermost axis first. Strides are in elements, and those of the axes
// past its rank are 0.
template <int N> struct Walk {
  i64 rank;
  struct {
    Divisor length;
    i64 strides[N];
  } axes[RANK];

  // Finds element number `index` of each operand.
  INLINE void locate(u64 index, i64 (&at)[N]) const {
    UNROLL
    for (int operand = 0; operand < N; operand++) at[operand] = 0;
    UNROLL
    for (int axis = 0; axis < RANK; axis++) {
      bool is_last = axis + 1 == RANK || axis + 1 >= (int)rank;
      u64 outer = is_last ? 0 : axes[axis].length.into(index);
      i64 position = index - outer * axes[axis].length.size;
      UNROLL
      for (int operand = 0; operand < N; operand++) {
        at[operand] += position * axes[axis].strides[operand];
      }
      if (is_last) break;
      index = outer;
    }
  }

  // The same for the first operand alone.
  INLINE i64 offset(u64 index) const {
    i64 at[N];
    locate(index, at);
    return at[0];
  }
};

enum FaultKind { OUT_OF_RANGE = 1, DIVIDED_BY_ZERO, TOO_LONG };

// Where a kernel reports that it rejects its data. It goes on, within its operands. The first
// kernel to report keeps the record, and any of its threads may.
struct Fault {
  volatile i64* record;
  i64 kernel;

  __device__ __noinline__ void report(FaultKind kind, i64 value, i64 size) const {
    if (record[0] != 0) return;
    record[1] = kernel, record[2] = value, record[3] = size;
    record[0] = kind;
  }
};

constexpr int WARP = 32, QUAD = 4;

// Elements that one instruction loads or stores.
template <class T> struct alignas(QUAD * sizeof(T)) Quad {
  T of[QUAD];

  static INLINE bool fits(const T* at) { return (u64)at % sizeof(Quad) == 0; }
};

template <class T> INLINE T exchange(T x, int lanes) { return __shfl_xor_sync(~0u, x, lanes); }

// Combines the `x` of each so many lanes of a warp, and gives each the result.
template <int LANES = WARP, class T, class Combine> INLINE T across_warp(T x, Combine combine) {
  UNROLL
  for (int lanes = LANES / 2; lanes > 0; lanes /= 2) x = combine(x, exchange(x, lanes));
  return x;
}

struct Sum {
  template <class T> INLINE T operator()(T a, T b) const { return a + b; }
};

// It passes over NaN.
struct Peak {
  template <class T> INLINE T operator()(T a, T b) const { return fmax(a, b); }
};
