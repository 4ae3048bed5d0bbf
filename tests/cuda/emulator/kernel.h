// What a kernel's text needs in order to compile for the CPU.

#define __device__
#define __global__
#define __forceinline__ inline
#define __noinline__
#define __grid_constant__
#define __launch_bounds__(threads)
#define __shared__ static

struct Index {
  unsigned x, y;
};
extern "C" Index threadIdx, blockIdx, blockDim, gridDim;
extern "C" void __syncthreads(), __syncwarp();
extern "C" unsigned long long exchange_bits(unsigned long long bits, int lanes);

template <class T> T __shfl_xor_sync(unsigned, T x, int lanes) {
  unsigned long long bits = 0;
  __builtin_memcpy(&bits, &x, sizeof x);
  bits = exchange_bits(bits, lanes);
  __builtin_memcpy(&x, &bits, sizeof x);
  return x;
}

inline unsigned long long __umul64hi(unsigned long long a, unsigned long long b) {
  return (unsigned __int128)a * b >> 64;
}
inline float __uint_as_float(unsigned bits) { return __builtin_bit_cast(float, bits); }

inline unsigned short to_bf16(float x) {
  unsigned bits = __builtin_bit_cast(unsigned, x);
  return x != x ? 0x7fff : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
}

// <cmath> would take longer to compile than the kernel.
#define ONE(name)                                               \
  inline float name(float x) { return __builtin_##name##f(x); } \
  inline double name(double x) { return __builtin_##name(x); }
#define TWO(name)                                                           \
  inline float name(float a, float b) { return __builtin_##name##f(a, b); } \
  inline double name(double a, double b) { return __builtin_##name(a, b); }
ONE(fabs)
ONE(exp)
ONE(expm1)
ONE(log)
ONE(log1p)
ONE(sqrt)
ONE(erf)
ONE(erfc)
ONE(floor)
ONE(ceil)
ONE(rint)
ONE(sin)
ONE(cos)
ONE(tan)
ONE(asin)
ONE(acos)
ONE(atan)
ONE(sinh)
ONE(cosh)
ONE(tanh)
ONE(asinh)
ONE(acosh)
ONE(atanh)
TWO(pow)
TWO(fmod)
TWO(fmax)
TWO(copysign)
