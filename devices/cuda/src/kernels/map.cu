// Applies the formula to each element. The result may lie where an input does.

struct Args {
  u64 count;
  Operands operands;
};

KERNEL(256) {
  // Several loads are under way before the first store.
  constexpr int EACH = 4;
  u64 first = (u64)blockIdx.x * blockDim.x + threadIdx.x, step = (u64)gridDim.x * blockDim.x;
  Wide<Result> values[EACH];
  i64 offsets[EACH];
  UNROLL for (int turn = 0; turn < EACH; turn++) {
    if (first + turn * step >= args.count) break;
    Element here(args.operands, first + turn * step);
    values[turn] = formula(here, 0), offsets[turn] = here.at[0];
  }
  UNROLL for (int turn = 0; turn < EACH; turn++) {
    if (first + turn * step < args.count) write(args.operands, offsets[turn], values[turn]);
  }
}
