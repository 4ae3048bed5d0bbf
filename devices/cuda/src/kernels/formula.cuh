// What a formula is written with. `OPERANDS` and `Result` come before this. After it come
// `formula`, which takes an element, the head's value and each input's, and `with_inputs`, which
// calls a function with an `Input` for each of those inputs.

template <class T> INLINE T clamp(T x, T low, T high) { return Min(Max(x, low), high); }

// Each operator has the name of its variant in `stepwell_graph::ops`, and the same meaning.
template <class T> INLINE T Neg(T x) {
  if constexpr (is_real<T>)
    return -x;
  else
    return Sub(T(0), x);
}
template <class T> INLINE T Abs(T x) {
  if constexpr (is_real<T>)
    return fabs(x);
  else
    return x < T(0) ? Neg(x) : x;
}
template <class T> INLINE T Sign(T x) { return x != x ? x : T((T(0) < x) - (x < T(0))); }
template <class T> INLINE T Relu(T x) { return x < T(0) ? T(0) : x; }
template <class T> INLINE T Square(T x) { return Mul(x, x); }
template <class T> INLINE T LeakyRelu(T x, f32 slope) { return x < 0 ? x * slope : x; }
template <class T> INLINE T HardSigmoid(T x, f32 alpha, f32 beta) {
  return clamp<T>(x * alpha + beta, 0, 1);
}
template <class T> INLINE T HardSwish(T x) { return x * clamp<T>(x / 6 + T(0.5), 0, 1); }
template <class T> INLINE T Clip(T x, f32 low, f32 high) { return clamp<T>(x, low, high); }
template <class T> INLINE T Silu(T x) { return x / (1 + exp(-x)); }
template <class T> INLINE T Gelu(T x) { return T(0.5) * x * erfc(x * T(-0.7071067811865476)); }
template <class T> INLINE T Softplus(T x) { return Relu(x) + log1p(exp(-fabs(x))); }
template <class T> INLINE T Reciprocal(T x) { return 1 / x; }

template <class T> INLINE T Sigmoid(T x) {
  T small = exp(-fabs(x));
  return (x < 0 ? small : 1) / (1 + small);
}

// The same as `x * (1 + tanh(y)) / 2`, which cancels far below zero.
template <class T> INLINE T GeluTanh(T x) {
  return x * Sigmoid(T(1.5957691216057308) * (x + T(0.044715) * x * x * x));
}

#define FUNCTION(Name, function) \
  template <class T> INLINE T Name(T x) { return function(x); }
FUNCTION(Tanh, tanh)
FUNCTION(Erf, erf)
FUNCTION(Exp, exp)
FUNCTION(Log, log)
FUNCTION(Sqrt, sqrt)
FUNCTION(Sin, sin)
FUNCTION(Cos, cos)
FUNCTION(Tan, tan)
FUNCTION(Asin, asin)
FUNCTION(Acos, acos)
FUNCTION(Atan, atan)
FUNCTION(Sinh, sinh)
FUNCTION(Cosh, cosh)
FUNCTION(Asinh, asinh)
FUNCTION(Acosh, acosh)
FUNCTION(Atanh, atanh)
FUNCTION(Expm1, expm1)
FUNCTION(Log1p, log1p)
FUNCTION(Floor, floor)
FUNCTION(Ceil, ceil)
FUNCTION(Round, rint)

// An integer `b` must not be 0. The least number over -1 wraps around.
template <class T> INLINE bool is_minus_one(T b) { return !is_real<T> && b < T(0) && b == T(-1); }
template <class T> INLINE T Div(T a, T b) { return is_minus_one(b) ? Neg(a) : T(a / b); }
template <class T> INLINE T Fmod(T a, T b) {
  if constexpr (is_real<T>)
    return fmod(a, b);
  else
    return is_minus_one(b) ? T(0) : T(a % b);
}
template <class T> INLINE T Mod(T a, T b) {
  T rest = Fmod(a, b);
  if constexpr (is_real<T>)
    if (rest == 0) return copysign(T(0), b);
  return rest != T(0) && (rest < T(0)) != (b < T(0)) ? Add(rest, b) : rest;
}

template <class T> INLINE T Pow(T a, T b) {
  if constexpr (is_real<T>) {
    return pow(a, b);
  } else {
    if (b < T(0) || (u64)b >> 32 != 0) return cast<T>(pow((f64)a, (f64)b));
    T power = 1;
    for (u32 bits = b; bits != 0; bits /= 2, a = Mul(a, a))
      if (bits % 2) power = Mul(power, a);
    return power;
  }
}

template <class T> INLINE T LogAddExp(T a, T b) {
  return a == b ? a + T(0.6931471805599453) : fmax(a, b) + log1p(exp(-fabs(a - b)));
}

template <class T> INLINE T BitAnd(T a, T b) { return a & b; }
template <class T> INLINE T BitOr(T a, T b) { return a | b; }
template <class T> INLINE T BitXor(T a, T b) { return a ^ b; }
template <class T> INLINE bool is_shift(T b) { return (u64)b < 8 * sizeof(T); }
template <class T> INLINE T ShiftLeft(T a, T b) { return is_shift(b) ? T((u64)a << b) : T(0); }
template <class T> INLINE T ShiftRight(T a, T b) {
  return is_shift(b) ? T(a >> b) : T(a < T(0) ? -1 : 0);
}

// A link of a chain rounds to the model's type, as a kernel of its own would.
template <class T> INLINE Wide<T> rounded(Wide<T> x) { return widen(narrow<T>(x)); }

// The result, then the inputs.
struct Operands {
  Fault fault;
  i64 scalars[2];
  void* data[OPERANDS];
  Walk<OPERANDS> walk;
};

// The operands at one element of the result.
struct Element {
  const Operands& all;
  i64 at[OPERANDS];

  INLINE Element(const Operands& all, u64 index) : all(all) { all.walk.locate(index, at); }

  template <class T> INLINE T* pointer(int operand) const {
    return (T*)all.data[operand] + at[operand];
  }

  // Moves on along the innermost axis.
  INLINE void advance() {
    UNROLL
    for (int operand = 0; operand < OPERANDS; operand++)
      at[operand] += all.walk.axes[0].strides[operand];
  }

  template <class T> INLINE Wide<T> scalar(int index) const {
    return widen(*(const T*)&all.scalars[index]);
  }

  template <class T> INLINE T divisor(T b) const {
    if (b == 0) all.fault.report(DIVIDED_BY_ZERO, 0, 0);
    return b == 0 ? 1 : b;
  }

  // Reads `operand` at `index` of an axis whose size and stride are the scalars.
  template <class T> INLINE T pick(int operand, i64 index) const {
    u64 position = index < 0 ? (u64)index + all.scalars[0] : index;
    if (position < (u64)all.scalars[0]) return pointer<T>(operand)[position * all.scalars[1]];
    all.fault.report(OUT_OF_RANGE, index, all.scalars[0]);
    return 0;
  }
};

template <class T, int OPERAND> struct Input {
  INLINE Wide<T> one(const Element& here) const { return widen(*here.pointer<T>(OPERAND)); }

  // The next `count` along the innermost axis, at most four.
  INLINE Quad<T> several(const Element& here, int count) const {
    const T* first = here.pointer<T>(OPERAND);
    i64 stride = here.all.walk.axes[0].strides[OPERAND];
    if (stride == 1 && count == QUAD && Quad<T>::fits(first)) return *(const Quad<T>*)first;
    Quad<T> quad;
    UNROLL
    for (int at = 0; at < QUAD; at++) quad.of[at] = first[at < count ? at * stride : 0];
    return quad;
  }
};
