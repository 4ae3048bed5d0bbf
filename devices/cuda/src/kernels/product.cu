// Matrix products that are too small to fill the device, with the formula as their tail.
//
// What they cost is the wait for memory. So tiles are small, to make many blocks, and a block's
// threads share out the depth, to have all of its loads under way at once.

typedef Result T;
typedef Wide<T> W;

constexpr int ROWS = 8, COLUMNS = 16, GROUPS = COLUMNS / QUAD, MOST_THREADS = 512;

// How aligned operands can be read four elements at a time. The left one is read along its rows.
enum Reading { ONE_BY_ONE, ALONG_ROWS, DOWN_COLUMNS };

struct Matrix {
  const T* data;
  i64 down, across;
};

struct Args {
  i64 rows, depth, columns, reading;
  Matrix a, b;
  Walk<2> matrices;
  Operands operands;
};

INLINE void load(W (&to)[QUAD], const T* from) {
  Quad<T> quad = *(const Quad<T>*)from;
  UNROLL
  for (int at = 0; at < QUAD; at++) to[at] = widen(quad.of[at]);
}

// Adds this thread's share of the depth to `sums`. Rows and columns past the end repeat the last.
template <Reading READING> INLINE void accumulate(const Args& args, const T* a, const T* b, i64 top,
                                                  i64 left, W (&sums)[ROWS * QUAD]) {
  auto row = [&](int at) { return a + Min(top + at, args.rows - 1) * args.a.down; };
  auto column = [&](int at) { return b + Min(left + at, args.columns - 1) * args.b.across; };
  UNROLL_BY(2)
  for (i64 k = threadIdx.x / GROUPS * QUAD; k < args.depth; k += blockDim.x / GROUPS * QUAD) {
    W lefts[ROWS][QUAD], rights[QUAD][QUAD];
    UNROLL
    for (int at = 0; at < QUAD; at++) {
      if (READING == ALONG_ROWS)
        load(rights[at], b + Min(left, args.columns - QUAD) + (k + at) * args.b.down);
      if (READING == DOWN_COLUMNS) load(rights[at], column(at) + k);
      UNROLL
      for (int c = 0; c < QUAD && READING == ONE_BY_ONE; c++) {
        rights[at][c] = k + at < args.depth ? widen(column(c)[(k + at) * args.b.down]) : 0;
      }
    }
    UNROLL
    for (int r = 0; r < ROWS; r++) {
      if (READING != ONE_BY_ONE) load(lefts[r], row(r) + k);
      UNROLL
      for (int at = 0; at < QUAD && READING == ONE_BY_ONE; at++) {
        lefts[r][at] = k + at < args.depth ? widen(row(r)[(k + at) * args.a.across]) : 0;
      }
    }
    UNROLL
    for (int at = 0; at < QUAD; at++) {
      UNROLL
      for (int r = 0; r < ROWS; r++) {
        UNROLL
        for (int c = 0; c < QUAD; c++) {
          sums[r * QUAD + c] +=
              lefts[r][at] * (READING == DOWN_COLUMNS ? rights[c][at] : rights[at][c]);
        }
      }
    }
  }
}

KERNEL(MOST_THREADS) {
  u32 across = (args.columns + COLUMNS - 1) / COLUMNS, down = (args.rows + ROWS - 1) / ROWS;
  u64 matrix = blockIdx.x / across / down;
  i64 top = (i64)(blockIdx.x / across % down) * ROWS, left = (i64)(blockIdx.x % across) * COLUMNS,
      at[2];
  args.matrices.locate(matrix, at);
  const T *a = args.a.data + at[0], *b = args.b.data + at[1];

  W sums[ROWS * QUAD] = {};
  i64 own = left + threadIdx.x % GROUPS * QUAD;
  bool is_aligned = Quad<T>::fits(a) && Quad<T>::fits(b);
  if (is_aligned && args.reading == ALONG_ROWS)
    accumulate<ALONG_ROWS>(args, a, b, top, own, sums);
  else if (is_aligned && args.reading == DOWN_COLUMNS)
    accumulate<DOWN_COLUMNS>(args, a, b, top, own, sums);
  else
    accumulate<ONE_BY_ONE>(args, a, b, top, own, sums);

  // Each exchange halves a thread's rows. Lane `n` ends with elements `4n` to `4n + 3` of the tile.
  UNROLL
  for (int half = WARP / 2; half >= QUAD; half /= 2) {
    bool is_upper = threadIdx.x & half;
    UNROLL
    for (int index = 0; index < WARP / 2; index++) {
      if (index >= half) break;
      W low = sums[index], high = sums[index + half];
      sums[index] = (is_upper ? high : low) + exchange(is_upper ? low : high, half);
    }
  }
  __shared__ W shares[MOST_THREADS * QUAD];
  UNROLL
  for (int c = 0; c < QUAD; c++) shares[threadIdx.x * QUAD + c] = sums[c];
  __syncthreads();

  for (u32 element = threadIdx.x; element < ROWS * COLUMNS; element += blockDim.x) {
    i64 row = top + element / COLUMNS, column = left + element % COLUMNS;
    if (row >= args.rows || column >= args.columns) continue;
    W sum = 0;
    for (u32 share = element; share < blockDim.x * QUAD; share += ROWS * COLUMNS)
      sum += shares[share];
    finish(args.operands, (matrix * args.rows + row) * args.columns + column, sum);
  }
}
