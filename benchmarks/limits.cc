// The machine's limits, by code that shares nothing with the kernels. Prints one JSON object.
//
//   c++ -std=c++20 -O3 -march=native -pthread benchmarks/limits.cc -o limits && ./limits

#include <sched.h>
#include <sys/mman.h>

#include <algorithm>
#include <chrono>
#include <cstdint>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <thread>
#include <vector>

#if defined(__x86_64__)
#include <immintrin.h>
#endif

namespace {

#if defined(__AVX512F__)
constexpr int kVectorBytes = 64;
#elif defined(__AVX2__)
constexpr int kVectorBytes = 32;
#else
constexpr int kVectorBytes = 16;
#endif
using Floats = float __attribute__((vector_size(kVectorBytes)));
using Words = uint32_t __attribute__((vector_size(kVectorBytes)));

#if defined(__AVX512BF16__)
constexpr const char* kOperands = "bfloat16";
constexpr int kFlopsPerLane = 4;
Floats dot(Floats sum, Floats x) { return _mm512_dpbf16_ps(sum, (__m512bh)x, (__m512bh)x); }
#else
constexpr const char* kOperands = "float32";
constexpr int kFlopsPerLane = 2;
Floats dot(Floats sum, Floats x) { return sum * x + x; }
#endif

constexpr size_t kMemoryBytes = size_t{2} << 30;  // far more than any cache
constexpr int kStreams = 4;                       // one alone leaves the prefetchers idle
constexpr int kChains = 14;                       // enough to hide an instruction's latency
constexpr int kSteps = 20'000'000;
constexpr int kPasses = 7;

volatile float seed = 0.5f;
thread_local volatile float sink;

void read_memory(const Words* words, size_t count) {
  Words seen = {};
  const size_t stride = count / kStreams;
  for (size_t i = 0; i < stride; ++i) {
    for (int stream = 0; stream < kStreams; ++stream) seen |= words[stream * stride + i];
  }
  for (size_t lane = 0; lane < kVectorBytes / 4; ++lane) sink = seen[lane];
}

void multiply() {
  Floats x, sums[kChains];
  for (size_t lane = 0; lane < kVectorBytes / 4; ++lane) x[lane] = seed;
  for (Floats& sum : sums) sum = x * seed;
  for (int step = 0; step < kSteps; ++step) {
#pragma GCC unroll 16
    for (Floats& sum : sums) sum = dot(sum, x);
  }
  for (const Floats& sum : sums) {
    for (size_t lane = 0; lane < kVectorBytes / 4; ++lane) sink = sum[lane];
  }
}

// The shortest time in which one thread on each core does `work(its index)`.
double best_seconds(const std::vector<int>& cores, auto work) {
  double best = 1e9;
  for (int pass = 0; pass < kPasses; ++pass) {
    const auto start = std::chrono::steady_clock::now();
    std::vector<std::thread> threads;
    for (size_t index = 0; index < cores.size(); ++index) {
      threads.emplace_back([&, index] {
        cpu_set_t own = {};
        CPU_SET(cores[index], &own);
        sched_setaffinity(0, sizeof own, &own);
        work(index);
      });
    }
    for (std::thread& thread : threads) thread.join();
    const std::chrono::duration<double> took = std::chrono::steady_clock::now() - start;
    best = std::min(best, took.count());
  }
  return best;
}

}  // namespace

int main() {
  cpu_set_t allowed;
  sched_getaffinity(0, sizeof allowed, &allowed);
  std::vector<int> cores;
  for (int core = 0; core < CPU_SETSIZE; ++core) {
    if (CPU_ISSET(core, &allowed)) cores.push_back(core);
  }

  auto* memory = static_cast<Words*>(std::aligned_alloc(2 << 20, kMemoryBytes));
  madvise(memory, kMemoryBytes, MADV_HUGEPAGE);
  const size_t share = kMemoryBytes / kVectorBytes / cores.size();
  // Each thread touches its share first, which places it on that thread's NUMA node.
  best_seconds(cores, [&](size_t i) { std::memset(memory + i * share, 1, share * kVectorBytes); });
  const double read_s =
      best_seconds(cores, [&](size_t i) { read_memory(memory + i * share, share); });
  const double dot_s = best_seconds(cores, [](size_t) { multiply(); });

  const double flops = 1.0 * cores.size() * kSteps * kChains * kFlopsPerLane * kVectorBytes / 4;
  std::printf(R"({"cores": %zu, "bytes_per_s": %.0f, "flops_per_s": %.0f, "operands": "%s"})"
              "\n",
              cores.size(), kMemoryBytes / read_s, flops / dot_s, kOperands);
}
