// Attention on `T`, whose scores never reach memory.
//
// A block takes some queries of one head. Keys and values pass through shared memory a tile at a
// time. Each sixteen lanes have four queries: a lane scores four keys of the tile for them, and
// then sums some columns of the values, with weights that are rescaled whenever a larger score
// turns up.
//
// If the keys are shared out between blocks, each leaves its sums, and a second launch merges
// those.

constexpr int LANES = KEYS / QUAD, COLUMNS = BREADTH / LANES;
static_assert(THREADS == QUERIES / QUAD * LANES, "each thread has four queries");

struct Heads {
  const T* data;
  i64 down, across;
  Walk<1> numbers, offsets;

  __device__ __noinline__ const T* matrix(u64 head) const {
    return data + offsets.offset(numbers.offset(head));
  }
};

struct Args {
  i64 queries, keys, depth, width, has_mask, zero_nan, parts, keys_a_part;
  f64 scale;
  // For each query and part: the peak, the total of the weights, and the sums.
  f32* partial;
  // The rows of the key and of the value are keys, and those of the other two are queries.
  Heads query, key, value, mask;
  T* output;
  i64 output_down;
  Walk<1> outputs;
  i64 merges;
};

// What a thread has summed for one query.
struct Sums {
  // A finite start keeps a tile that is all masked from making NaN.
  f32 peak = -3.4028234663852886e38f, total = 0, columns[COLUMNS] = {};

  INLINE void raise_peak(f32 score) {
    f32 kept = exp(peak - fmax(peak, score));
    peak = fmax(peak, score), total *= kept;
    UNROLL
    for (int c = 0; c < COLUMNS; c++) columns[c] *= kept;
  }
};

// Where a thread works.
struct Place {
  u64 head, part;
  // The block's first query, the thread's among the block's, and the block's first column.
  i64 top, own, left;
  int lane;

  INLINE i64 column(int c) const { return left + lane * COLUMNS + c; }
};

// Copies a tile of a matrix, of which `rows` by `columns` are there, with zeros for the rest.
template <int HEIGHT, int PITCH>
INLINE void fetch(f32 (*tile)[PITCH], const Heads& heads, const T* first, i64 rows, i64 columns) {
  constexpr int STEP = THREADS / BREADTH;
  int row = threadIdx.x / BREADTH, column = threadIdx.x % BREADTH;
  int count = column < columns ? Min<i64>(rows, HEIGHT) - row : 0;
  first += row * heads.down + column * heads.across;
  f32 elements[HEIGHT / STEP];
  UNROLL
  for (int at = 0; at < HEIGHT; at += STEP, first += STEP * heads.down)
    elements[at / STEP] = at < count ? widen(*first) : 0;
  UNROLL
  for (int at = 0; at < HEIGHT; at += STEP) tile[row + at][column] = elements[at / STEP];
}

INLINE Quad<f32> quad_at(const f32* first) { return *(const Quad<f32>*)first; }

INLINE void attend(const Args& args, const Place& place, Sums (&sums)[QUAD]) {
  __shared__ Quad<f32>
      storage[(QUERIES * BREADTH + KEYS * BREADTH + KEYS * (BREADTH + QUAD)) / QUAD];
  auto queries = (f32(*)[BREADTH])storage, values = queries + QUERIES;
  auto keys = (f32(*)[BREADTH + QUAD])(values + KEYS);
  // They take the place of the keys.
  auto weights = (f32(*)[KEYS])keys;

  const T* query = args.query.matrix(place.head) + place.top * args.query.down;
  const T* value = args.value.matrix(place.head) + place.left * args.value.across;
  const T *key = args.key.matrix(place.head), *mask = args.mask.matrix(place.head);
  i64 begin = place.part * args.keys_a_part, end = Min(begin + args.keys_a_part, args.keys);
  bool is_idle = place.top + threadIdx.x / WARP * (WARP / LANES * QUAD) >= args.queries;

  for (i64 first = begin; first < end; first += KEYS) {
    f32 masks[QUAD][QUAD], scores[QUAD][QUAD] = {};
    UNROLL
    for (int q = 0; q < QUAD; q++) {
      const T* row = mask + Min(place.top + place.own + q, args.queries - 1) * args.mask.down;
      UNROLL
      for (int k = 0; k < QUAD; k++) {
        i64 at = first + k * LANES + place.lane;
        masks[q][k] = at < end && args.has_mask ? widen(row[at * args.mask.across]) : 0;
      }
    }
    for (i64 start = 0; start == 0 || start < args.depth; start += BREADTH) {
      __syncthreads();
      if (first == begin || args.depth > BREADTH) {
        fetch<QUERIES>(queries, args.query, query + start * args.query.across,
                       args.queries - place.top, args.depth - start);
      }
      fetch<KEYS>(keys, args.key, key + first * args.key.down + start * args.key.across,
                  end - first, args.depth - start);
      if (start == 0)
        fetch<KEYS>(values, args.value, value + first * args.value.down, end - first,
                    args.width - place.left);
      __syncthreads();
      UNROLL_BY(2)
      for (int at = 0; at < BREADTH && !is_idle; at += QUAD) {
        Quad<f32> a[QUAD], b[QUAD];
        UNROLL
        for (int n = 0; n < QUAD; n++)
          a[n] = quad_at(&queries[place.own + n][at]),
          b[n] = quad_at(&keys[n * LANES + place.lane][at]);
        UNROLL
        for (int n = 0; n < QUAD * QUAD * QUAD; n++) {
          int term = n / QUAD / QUAD, q = n / QUAD % QUAD, k = n % QUAD;
          scores[q][k] += a[q].of[term] * b[k].of[term];
        }
      }
    }
    __syncthreads();
    if (is_idle) continue;

    UNROLL
    for (int q = 0; q < QUAD; q++) {
      f32 peak = lowest<f32>();
      UNROLL
      for (int k = 0; k < QUAD; k++) {
        scores[q][k] = first + k * LANES + place.lane < end
                           ? scores[q][k] * (f32)args.scale + masks[q][k]
                           : lowest<f32>();
        peak = fmax(peak, scores[q][k]);
      }
      sums[q].raise_peak(across_warp<LANES>(peak, Peak()));
      UNROLL
      for (int k = 0; k < QUAD; k++)
        sums[q].total += weights[place.own + q][k * LANES + place.lane] =
            exp(scores[q][k] - sums[q].peak);
    }
    __syncwarp();
    int count = Min<i64>(end - first, KEYS);
    UNROLL_BY(2)
    for (int at = 0; at < count; at += QUAD) {
      Quad<f32> shares[QUAD];
      UNROLL
      for (int q = 0; q < QUAD; q++) shares[q] = quad_at(&weights[place.own + q][at]);
      UNROLL
      for (int k = 0; k < QUAD; k++) {
        struct alignas(4 * COLUMNS) Row {
          f32 of[COLUMNS];
        } row = ((const Row*)values[at + k])[place.lane];
        UNROLL
        for (int n = 0; n < QUAD * COLUMNS; n++)
          sums[n / COLUMNS].columns[n % COLUMNS] += shares[n / COLUMNS].of[k] * row.of[n % COLUMNS];
      }
    }
  }
  UNROLL
  for (int q = 0; q < QUAD; q++) sums[q].total = across_warp<LANES>(sums[q].total, Sum());
}

// The sum of a column of the values with weights of 0, which is NaN if one of them is not finite.
__device__ __noinline__ f32 unweighted(const Args& args, u64 head, i64 column) {
  const T* value = args.value.matrix(head) + column * args.value.across;
  f32 sum = 0;
  for (i64 at = 0; at < args.keys; at++) sum += 0.0f * widen(value[at * args.value.down]);
  return sum;
}

KERNEL(THREADS) {
  u32 bands = (args.queries + QUERIES - 1) / QUERIES,
      stripes = (args.width + BREADTH - 1) / BREADTH;
  Place place = {blockIdx.x / bands,
                 blockIdx.y / stripes,
                 (i64)(blockIdx.x % bands) * QUERIES,
                 threadIdx.x / LANES * QUAD,
                 (i64)(blockIdx.y % stripes) * BREADTH,
                 (int)threadIdx.x % LANES};
  Sums all[QUAD];
  if (!args.merges) attend(args, place, all);

  T* output = args.output + args.outputs.offset(place.head);
  UNROLL
  for (int q = 0; q < QUAD; q++) {
    i64 query = place.top + place.own + q;
    if (query >= args.queries) break;
    Sums& sums = all[q];
    auto for_each_column = [&](auto visit) {
      UNROLL
      for (int c = 0; c < COLUMNS; c++)
        if (place.column(c) < args.width) visit(place.column(c), sums.columns[c]);
    };
    f32* partial = args.partial + ((place.head * args.queries + query) * args.parts + place.part) *
                                      (args.width + 2);
    if (args.parts > 1 && !args.merges) {
      if (place.column(0) == 0) partial[0] = sums.peak, partial[1] = sums.total;
      for_each_column([&](i64 column, f32 sum) { partial[2 + column] = sum; });
      continue;
    }
    for (i64 part = 0; args.merges && part < args.parts; part++, partial += args.width + 2) {
      sums.raise_peak(partial[0]);
      f32 weight = exp(partial[0] - sums.peak);
      sums.total += weight * partial[1];
      for_each_column([&](i64 column, f32& sum) { sum += weight * partial[2 + column]; });
    }
    bool is_void = args.keys == 0 || (args.zero_nan && !(sums.total > 0));
    for_each_column([&](i64 column, f32 sum) {
      output[query * args.output_down + column] =
          narrow<T>(is_void ? unweighted(args, place.head, column) : sum / sums.total);
    });
  }
}
