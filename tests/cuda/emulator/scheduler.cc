// Runs a grid on one CPU thread, with a fiber for each thread of the current block.
//
// The order is as unkind as CUDA allows. Blocks, warps and lanes are shuffled, and a warp runs all
// the way to the next barrier before another moves. Shared memory starts as NaN, in an allocation
// of exactly its size. The limits on a launch are those of the smallest supported card.

#include <sys/mman.h>
#include <ucontext.h>

#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <map>
#include <numeric>
#include <random>
#include <utility>
#include <vector>

#include "hardware.cuh"

dim3 threadIdx, blockIdx, blockDim, gridDim;

namespace emulator {
namespace {

constexpr size_t kDefaultShared = 48 * 1024, kMostShared = 99 * 1024, kStackBytes = 256 * 1024;
constexpr int kMostThreads = 1024;

// Where a thread is waiting. One that has returned has neither a line nor an operation.
struct Wait {
  int barrier_line = 0;
  WarpOperation operation = nullptr;

  bool operator==(const Wait&) const = default;
};

struct Copy {
  uint4* target;
  uint4 value;
  int group;
};

struct Thread {
  void* registers[5];
  bool started = false;
  Wait wait;
  std::vector<Copy> copies;
  int groups = 0;
};

Thread threads[kMostThreads];
void* operands[kMostThreads];
void* scheduler_registers[5];
const std::function<void()>* body;
void* shared_memory;
int votes, last_votes;
std::map<const void*, size_t> allowed_shared;
std::minstd_rand order;

[[noreturn]] void Fail(const char* fault) {
  fprintf(stderr, "emulator: %s, in block (%u, %u, %u)\n", fault, blockIdx.x, blockIdx.y,
          blockIdx.z);
  _Exit(1);
}

// swapcontext makes a system call each time, so ucontext only starts a fiber.
[[gnu::noinline]] void Jump(void** registers) { __builtin_longjmp(registers, 1); }

[[gnu::noinline]] void Yield(Wait wait) {
  Thread& thread = threads[threadIdx.x];
  thread.wait = wait;
  if (!__builtin_setjmp(thread.registers)) Jump(scheduler_registers);
}

void Fiber() {
  while (true) {
    (*body)();
    if (!threads[threadIdx.x].copies.empty()) Fail("a thread returned with a copy in flight");
    Yield({});
  }
}

[[gnu::noinline]] void Start() {
  static ucontext_t context;
  getcontext(&context);
  context.uc_stack.ss_sp =
      mmap(nullptr, kStackBytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  context.uc_stack.ss_size = kStackBytes - threadIdx.x % 64 * 64;  // spread over the cache's sets
  makecontext(&context, Fiber, 0);
  threads[threadIdx.x].started = true;
  setcontext(&context);
}

[[gnu::noinline]] void Resume(int id) {
  threadIdx.x = id;
  if (__builtin_setjmp(scheduler_registers)) return;
  threads[threadIdx.x].started ? Jump(threads[threadIdx.x].registers) : Start();
}

std::vector<unsigned> Shuffled(size_t count) {
  std::vector<unsigned> items(count);
  std::iota(items.begin(), items.end(), 0);
  std::shuffle(items.begin(), items.end(), order);
  return items;
}

bool WaitTogether(int first, int count) {
  return std::all_of(threads + first, threads + first + count,
                     [&](const Thread& thread) { return thread.wait == threads[first].wait; });
}

void RunWarp(int first) {
  while (true) {
    const unsigned stride = order() | 1, offset = order();
    for (unsigned i = 0; i < 32; ++i) Resume(first + (offset + i * stride) % 32);
    if (!WaitTogether(first, 32)) Fail("the lanes of a warp wait at different places");
    if (!threads[first].wait.operation) return;
    threads[first].wait.operation(operands + first);
  }
}

void RunBlock(size_t shared_bytes) {
  if (posix_memalign(&shared_memory, 16, shared_bytes)) Fail("no memory");
  memset(shared_memory, 0xff, shared_bytes);
  do {
    for (unsigned warp : Shuffled(blockDim.x / 32)) RunWarp(32 * warp);
    if (!WaitTogether(0, blockDim.x)) Fail("not all of a block's threads reach a barrier");
    last_votes = std::exchange(votes, 0);
  } while (threads[0].wait.barrier_line);
  free(shared_memory);
}

}  // namespace

uint64_t bytes_streamed;

cudaError_t AllowShared(const void* kernel, size_t bytes) {
  if (bytes > kMostShared) return "more shared memory than the card has";
  allowed_shared[kernel] = bytes;
  return cudaSuccess;
}

cudaError_t Launch(const cudaLaunchConfig_t& config, const void* kernel,
                   const std::function<void()>& thread) {
  gridDim = config.gridDim;
  blockDim = config.blockDim;
  const size_t blocks = size_t{gridDim.x} * gridDim.y * gridDim.z;
  if (blocks == 0 || gridDim.y > 65535 || gridDim.z > 65535) return "invalid grid";
  if (blockDim.x == 0 || blockDim.x > kMostThreads || blockDim.x % 32) return "invalid block";
  if (config.dynamicSmemBytes > std::max(kDefaultShared, allowed_shared[kernel])) {
    return "more shared memory than the kernel was allowed";
  }
  body = &thread;
  for (unsigned block : Shuffled(blocks)) {
    blockIdx =
        dim3(block % gridDim.x, block / gridDim.x % gridDim.y, block / gridDim.x / gridDim.y);
    RunBlock(config.dynamicSmemBytes);
  }
  return cudaSuccess;
}

int Barrier(int line, bool vote) {
  votes += vote;
  Yield({.barrier_line = line});
  return last_votes;
}

void AsWarp(WarpOperation operation, void* own) {
  operands[threadIdx.x] = own;
  Yield({.operation = operation});
}

void* SharedMemory() { return shared_memory; }

void StartCopy(uint4* shared, uint4 value) {
  Thread& thread = threads[threadIdx.x];
  thread.copies.push_back({shared, value, thread.groups});
}

void CommitCopies() { ++threads[threadIdx.x].groups; }

void AwaitCopies(int pending) {
  Thread& thread = threads[threadIdx.x];
  std::erase_if(thread.copies, [&](const Copy& copy) {
    const bool due = copy.group < thread.groups - pending;
    if (due) *copy.target = copy.value;
    return due;
  });
}

}  // namespace emulator
