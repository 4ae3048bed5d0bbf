// Attention on `T`, whose scores never reach memory.
//
// A block takes some queries of one head, and each of its warps a few of those. Keys and values pass
// through shared memory a tile at a time. A lane scores one key of the tile, and then sums some
// columns of the values, with weights that are rescaled whenever a larger score turns up.

constexpr int WARPS = 4, EACH = QUERIES / WARPS, KEYS = WARP, DEPTH = 64, SPREAD = WIDTH / WARP;

struct Heads {
  const T* data;
  i64 down, across;
  Walk<1> numbers, offsets;

  INLINE const T* matrix(u64 head) const { return data + offsets.offset(numbers.offset(head)); }
};

struct Args {
  i64 queries, keys, depth, width, has_mask, zero_nan;
  f64 scale;
  // The rows of the key and of the value are keys, and those of the other two are queries.
  Heads query, key, value, mask;
  T* output;
  i64 output_down;
  Walk<1> outputs;
};

struct alignas(4 * EACH) PerQuery { f32 of[EACH]; };

// Calls `keep(row, column, element)` for a tile of a matrix. What lies outside `rows` by `columns` is 0.
template <int HEIGHT, int BREADTH, class Keep>
INLINE void fetch(const Heads& heads, const T* first, i64 rows, i64 columns, Keep keep) {
  f32 elements[HEIGHT / WARPS][BREADTH / WARP];
  auto for_each = [&](auto visit) {
    UNROLL for (int down = 0; down < HEIGHT / WARPS; down++) {
      UNROLL for (int across = 0; across < BREADTH / WARP; across++) {
        visit(down * WARPS + threadIdx.x / WARP, across * WARP + threadIdx.x % WARP, elements[down][across]);
      }
    }
  };
  for_each([&](int row, int column, f32& element) {
    element = row < rows && column < columns ? widen(first[row * heads.down + column * heads.across]) : 0;
  });
  for_each(keep);
}

KERNEL(WARPS * WARP) {
  __shared__ PerQuery queries[WARPS][DEPTH], weights[WARPS][KEYS];
  __shared__ f32 keys[KEYS][DEPTH + 1], values[KEYS][WIDTH];
  int warp = threadIdx.x / WARP, lane = threadIdx.x % WARP;
  u32 bands = (args.queries + QUERIES - 1) / QUERIES, head = blockIdx.x / bands;
  i64 top = (i64)(blockIdx.x % bands) * QUERIES, left = (i64)blockIdx.y * WIDTH, own = top + warp * EACH;
  const T* query = args.query.matrix(head) + top * args.query.down;
  const T *key = args.key.matrix(head), *mask = args.mask.matrix(head);
  const T* value = args.value.matrix(head) + left * args.value.across;

  // A finite start keeps a tile that is all masked from making NaN.
  f32 peaks[EACH], totals[EACH] = {}, sums[EACH][SPREAD] = {}, unweighted[SPREAD] = {};
  UNROLL for (int q = 0; q < EACH; q++) peaks[q] = -3.4028234663852886e38f;

  for (i64 first = 0; first < args.keys; first += KEYS) {
    i64 count = args.keys - first;
    f32 masks[EACH] = {}, scores[EACH] = {};
    UNROLL for (int q = 0; q < EACH; q++) {
      if (args.has_mask && own + q < args.queries && lane < count) {
        masks[q] = widen(mask[(own + q) * args.mask.down + (first + lane) * args.mask.across]);
      }
    }
    for (i64 start = 0; start == 0 || start < args.depth; start += DEPTH) {
      __syncthreads();
      if (first == 0 || args.depth > DEPTH) {
        fetch<QUERIES, DEPTH>(args.query, query + start * args.query.across, args.queries - top, args.depth - start,
                              [&](int row, int column, f32 x) { queries[row / EACH][column].of[row % EACH] = x; });
      }
      fetch<KEYS, DEPTH>(args.key, key + first * args.key.down + start * args.key.across, count, args.depth - start,
                         [&](int row, int column, f32 x) { keys[row][column] = x; });
      if (start == 0) {
        fetch<KEYS, WIDTH>(args.value, value + first * args.value.down, count, args.width - left,
                           [&](int row, int column, f32 x) { values[row][column] = x; });
      }
      __syncthreads();
      int depth = Min<i64>(args.depth - start, DEPTH);
      _Pragma("unroll 8")
      for (int at = 0; at < depth; at++) {
        PerQuery factors = queries[warp][at];
        UNROLL for (int q = 0; q < EACH; q++) scores[q] += factors.of[q] * keys[lane][at];
      }
    }

    PerQuery shares;
    UNROLL for (int q = 0; q < EACH; q++) {
      f32 score = lane < count ? scores[q] * (f32)args.scale + masks[q] : lowest<f32>();
      f32 peak = fmax(peaks[q], across_warp(score, Peak())), kept = exp(peaks[q] - peak);
      shares.of[q] = exp(score - peak), peaks[q] = peak;
      totals[q] = totals[q] * kept + shares.of[q];
      UNROLL for (int c = 0; c < SPREAD; c++) sums[q][c] *= kept;
    }
    weights[warp][lane] = shares;
    __syncwarp();
    UNROLL for (int c = 0; c < SPREAD; c++) {
      if (left + c * WARP >= args.width) break;
      _Pragma("unroll 8")
      for (int at = 0; at < KEYS; at++) {
        PerQuery factors = weights[warp][at];
        f32 x = values[at][c * WARP + lane];
        UNROLL for (int q = 0; q < EACH; q++) sums[q][c] += factors.of[q] * x;
        unweighted[c] += 0.0f * x;
      }
    }
  }

  T* output = args.output + args.outputs.offset(head);
  UNROLL for (int q = 0; q < EACH; q++) {
    f32 total = across_warp(totals[q], Sum());
    bool is_void = args.keys == 0 || (args.zero_nan && !(total > 0));
    UNROLL for (int c = 0; c < SPREAD; c++) {
      i64 column = left + c * WARP + lane;
      if (own + q >= args.queries || column >= args.width) continue;
      output[(own + q) * args.output_down + column] = narrow<T>(is_void ? unweighted[c] : sums[q][c] / total);
    }
  }
}
