// Writes bytes that come with the launch.

struct Args {
  u8* to;
  u64 count;
  u8 bytes[BYTES];
};

KERNEL(BYTES) {
  if (threadIdx.x < args.count) args.to[threadIdx.x] = args.bytes[threadIdx.x];
}
