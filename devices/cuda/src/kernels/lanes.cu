// Softmax and the norms: one block for each contiguous lane, with the formula as their tail.

typedef Wide<Result> W;

enum Kind { SOFTMAX, LOG_SOFTMAX, LAYER_NORM, RMS_NORM };

struct Args {
  const Result* input;
  i64 length;
  f64 epsilon;
  Operands operands;
};

// Combines the `x` of the block's threads, and gives each the result.
template <class Combine> INLINE W across_block(W x, W identity, Combine combine) {
  __shared__ W shares[WARP];
  x = across_warp(x, combine);
  if (blockDim.x == WARP) return x;
  u32 lane = threadIdx.x % WARP;
  __syncthreads();
  if (lane == 0) shares[threadIdx.x / WARP] = x;
  __syncthreads();
  return across_warp(lane < blockDim.x / WARP ? shares[lane] : identity, combine);
}

KERNEL(1024) {
  u64 first = (u64)blockIdx.x * args.length;
  auto for_each = [&](auto visit) {
    for (i64 at = threadIdx.x; at < args.length; at += blockDim.x)
      visit(first + at, widen(args.input[first + at]));
  };
  auto sum_of = [&](auto term) {
    W sum = 0;
    for_each([&](u64, W x) { sum += term(x); });
    return across_block(sum, 0, Sum());
  };
  auto give = [&](auto result) {
    for_each([&](u64 index, W x) { finish(args.operands, index, result(x)); });
  };

  if constexpr (Kind(KIND) == LAYER_NORM || Kind(KIND) == RMS_NORM) {
    W mean = Kind(KIND) == LAYER_NORM ? sum_of([](W x) { return x; }) / args.length : 0;
    W variance = sum_of([&](W x) { return (x - mean) * (x - mean); }) / args.length;
    W factor = 1 / sqrt(variance + (W)args.epsilon);
    give([&](W x) { return (x - mean) * factor; });
  } else {
    W peak = lowest<W>();
    for_each([&](u64, W x) { peak = fmax(peak, x); });
    peak = across_block(peak, lowest<W>(), Peak());
    if constexpr (Kind(KIND) == SOFTMAX) {
      W factor = 1 / sum_of([&](W x) { return exp(x - peak); });
      give([&](W x) { return exp(x - peak) * factor; });
    } else {
      // One peak's own 1 stays out of the sum, in which it would swamp the small terms.
      W peaks = sum_of([&](W x) { return W(x - peak == 0); });
      W shift = log1p(peaks - 1 + sum_of([&](W x) { return x - peak == 0 ? 0 : exp(x - peak); }));
      give([&](W x) { return x - peak - shift; });
    }
  }
}
