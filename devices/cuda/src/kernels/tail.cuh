// Writes element number `index` of the result, given what the kernel has computed for it.
INLINE void finish(const Operands& operands, u64 index, Wide<Result> head) {
  Element here(operands, index);
  with_inputs([&](auto... inputs) {
    *here.pointer<Result>(0) =
        narrow<Result>(formula(here, rounded<Result>(head), inputs.one(here)...));
  });
}
