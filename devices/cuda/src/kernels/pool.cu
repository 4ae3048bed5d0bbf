// Pools windows of `T` over three spatial axes, one a thread. The result is dense.

typedef Wide<T> W;

enum Pooling { MAX, MEAN, PADDED_MEAN, SUM };

struct Window {
  i64 input, output, taps, stride, dilation, before, after, pitch;
};

struct Args {
  const T* input;
  T* output;
  u64 count;
  Window windows[3];
  Walk<1> planes;
};

// The taps of one window along one axis that fall in a range of the input's positions.
struct Taps {
  i64 first, count;

  INLINE Taps(const Window& window, i64 position, i64 low, i64 high) {
    i64 start = position * window.stride - window.before;
    auto before = [&](i64 bound) {
      return Min(window.taps, (Max(bound - start, 0ll) + window.dilation - 1) / window.dilation);
    };
    first = start + before(low) * window.dilation, count = before(high) - before(low);
  }
};

KERNEL(256) {
  u64 index = (u64)blockIdx.x * blockDim.x + threadIdx.x, rest = index;
  if (index >= args.count) return;
  i64 offset = 0, counts[3], steps[3], divisor = 1;
  UNROLL
  for (int axis = 2; axis >= 0; axis--) {
    const Window& window = args.windows[axis];
    i64 position = rest % window.output;
    rest /= window.output;
    Taps inside(window, position, 0, window.input);
    offset += inside.first * window.pitch;
    counts[axis] = inside.count, steps[axis] = window.dilation * window.pitch;
    if (Pooling(POOLING) == MEAN) divisor *= inside.count;
    if (Pooling(POOLING) == PADDED_MEAN)
      divisor *= Taps(window, position, -window.before, window.input + window.after).count;
  }
  offset += args.planes.offset(rest);
  W result = Pooling(POOLING) == MAX ? lowest<W>() : 0;
  for (i64 z = 0; z < counts[0]; z++) {
    for (i64 y = 0; y < counts[1]; y++) {
      for (i64 x = 0; x < counts[2]; x++) {
        W value = widen(args.input[offset + z * steps[0] + y * steps[1] + x * steps[2]]);
        result = Pooling(POOLING) == MAX ? Max(result, value) : result + value;
      }
    }
  }
  args.output[index] = narrow<T>(result / divisor);
}
