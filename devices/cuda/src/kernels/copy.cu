// Copies boxes of elements of `T`, one for each row of the grid. A null source stands for zeros.

struct Args {
  struct {
    u64 count;
    const T* from;
    T* to;
    Walk<2> walk;
  } boxes[BOXES];
};

KERNEL(256) {
  constexpr int EACH = 4;
  const auto& box = args.boxes[blockIdx.y];
  u64 first = (u64)blockIdx.x * blockDim.x + threadIdx.x, step = (u64)gridDim.x * blockDim.x;
  T values[EACH];
  i64 at[EACH][2];
  UNROLL
  for (int turn = 0; turn < EACH; turn++) {
    if (first + turn * step >= box.count) break;
    box.walk.locate(first + turn * step, at[turn]);
    values[turn] = box.from ? box.from[at[turn][0]] : T(0);
  }
  UNROLL
  for (int turn = 0; turn < EACH; turn++) {
    if (first + turn * step < box.count) box.to[at[turn][1]] = values[turn];
  }
}
