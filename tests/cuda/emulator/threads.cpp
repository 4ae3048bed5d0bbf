// Runs the threads of a block as coroutines, which take turns at each barrier.

#include <ucontext.h>

#include <algorithm>
#include <csetjmp>
#include <vector>

#include "emulator.h"

struct Index {
  unsigned x, y;
};
extern "C" {
Index threadIdx, blockIdx, blockDim, gridDim;
}

namespace {

constexpr unsigned MOST_THREADS = 1024, WARP = 32, STACK = 64 << 10;

struct Barrier {
  unsigned members, arrived, round;

  void open_if_full() {
    if (arrived >= members) arrived = 0, round++;
  }
};

// `swapcontext` makes a system call, so it only starts each coroutine.
struct Thread {
  jmp_buf resumption;
  bool is_running;
  uint64_t offered;
} threads[MOST_THREADS];

jmp_buf scheduler;
Barrier block, warps[MOST_THREADS / WARP];
const std::function<void()>* kernel;

[[gnu::noinline]] void pass(jmp_buf from, jmp_buf to) {
  if (!_setjmp(from)) _longjmp(to, 1);
}

void wait_at(Barrier& barrier) {
  unsigned round = barrier.round;
  barrier.arrived++;
  barrier.open_if_full();
  while (barrier.round == round) pass(threads[threadIdx.x].resumption, scheduler);
}

void serve() {
  for (Thread& own = threads[threadIdx.x];; own.is_running = false) {
    pass(own.resumption, scheduler);
    (*kernel)();
    for (Barrier* barrier : {&block, &warps[threadIdx.x / WARP]})
      barrier->members--, barrier->open_if_full();
  }
}

[[gnu::noinline]] void start(unsigned number) {
  ucontext_t context;
  getcontext(&context);
  context.uc_stack = {new char[STACK], 0, STACK};
  makecontext(&context, serve, 0);
  threadIdx.x = number;
  if (!_setjmp(scheduler)) setcontext(&context);
}

void run_block() {
  block = {blockDim.x, 0, 0};
  for (unsigned first = 0; first < blockDim.x; first += WARP)
    warps[first / WARP] = {std::min(WARP, blockDim.x - first), 0, 0};
  for (unsigned number = 0; number < blockDim.x; number++) threads[number].is_running = true;
  while (block.members > 0) {
    for (unsigned number = 0; number < blockDim.x; number++) {
      threadIdx.x = number;
      if (threads[number].is_running) pass(scheduler, threads[number].resumption);
    }
  }
}

}  // namespace

extern "C" void __syncthreads() { wait_at(block); }
extern "C" void __syncwarp() { wait_at(warps[threadIdx.x / WARP]); }

extern "C" uint64_t exchange_bits(uint64_t bits, int lanes) {
  threads[threadIdx.x].offered = bits;
  __syncwarp();
  bits = threads[threadIdx.x ^ lanes].offered;
  __syncwarp();
  return bits;
}

void run_grid(unsigned across, unsigned down, unsigned count, const std::function<void()>& thread) {
  for (static unsigned started; started < count; started++) start(started);
  kernel = &thread, gridDim = {across, down}, blockDim = {count, 1};
  for (blockIdx.y = 0; blockIdx.y < down; blockIdx.y++) {
    for (blockIdx.x = 0; blockIdx.x < across; blockIdx.x++) run_block();
  }
}
