// Writes bytes that come with the launch.

struct Args {
  u8* to;
  u64 count;
  u8 bytes[BYTES];
};

KERNEL(WARP) {
  u32 at = blockIdx.x * WARP + threadIdx.x;
  if (at < args.count) args.to[at] = args.bytes[at];
}
