// Applies the formula to each element, four of a row to a thread. The result has no gaps, and may
// lie where an input does.

struct Args {
  u64 rows, length;
  Divisor quads_a_row;
  Operands operands;
};

KERNEL(256) {
  u64 quad = (u64)blockIdx.x * blockDim.x + threadIdx.x;
  u64 row = args.quads_a_row.size == 1 ? quad : args.quads_a_row.into(quad);
  u64 column = (quad - row * args.quads_a_row.size) * QUAD;
  if (row >= args.rows) return;
  int count = Min<u64>(args.length - column, QUAD);
  Element here(args.operands, row * args.length + column);
  Result* target = here.pointer<Result>(0);

  Quad<Result> results;
  auto compute = [&](auto... quads) {
    UNROLL
    for (int at = 0; at < QUAD; at++, here.advance()) {
      if (at < count) results.of[at] = narrow<Result>(formula(here, 0, widen(quads.of[at])...));
    }
  };
  with_inputs([&](auto... inputs) { compute(inputs.several(here, count)...); });
  if (count == QUAD && Quad<Result>::fits(target)) {
    *(Quad<Result>*)target = results;
  } else {
    UNROLL
    for (int at = 0; at < QUAD; at++)
      if (at < count) target[at] = results.of[at];
  }
}
