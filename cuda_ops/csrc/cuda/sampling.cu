// From scores [S, vocabulary] to token ids. One block takes one row, and passes over it a few
// times in L2. Nothing is sorted and nothing is atomic, so equal inputs give equal results.

#include "common.cuh"

namespace ftops::cuda {
namespace {

// An integer that orders as the score does. Adding zero turns -0 into +0.
__device__ __forceinline__ uint32_t Level(float score) {
  const uint32_t bits = __float_as_uint(score + 0.0f);
  return bits >> 31 ? ~bits : bits | 0x80000000u;
}

// A token's place in a row: by score, and then the lower id first. Every rank is above 0.
using Rank = unsigned long long;

__device__ __forceinline__ Rank RankOf(float score, int id) {
  return Rank{Level(score)} << 32 | ~static_cast<uint32_t>(id);
}

__device__ __forceinline__ int IdOf(Rank rank) { return ~static_cast<uint32_t>(rank); }

// The block's row of scores, in which NaN counts as -inf.
struct Row {
  const float* scores;
  int size;

  __device__ Row(const float* all, int size)
      : scores(all + int64_t{blockIdx.x} * size), size(size) {}

  __device__ float operator[](int id) const { return fmaxf(scores[id], -INFINITY); }

  // Calls visit(score, id) for the ids that equal this thread's number modulo the block's size.
  template <class Visit>
  __device__ __forceinline__ void ForEach(Visit visit) const {
    constexpr int kInFlight = 8;
    const int step = blockDim.x;
    for (int first = threadIdx.x; first < size; first += kInFlight * step) {
      float loaded[kInFlight];
#pragma unroll
      for (int i = 0; i < kInFlight; ++i) loaded[i] = (*this)[min(first + i * step, size - 1)];
#pragma unroll
      for (int i = 0; i < kInFlight; ++i) {
        if (first + i * step < size) visit(loaded[i], first + i * step);
      }
    }
  }

  __device__ Rank OwnBest() const {
    Rank best = 0;
    ForEach([&](float score, int id) { best = Max()(best, RankOf(score, id)); });
    return best;
  }

  __device__ int Best() const { return IdOf(BlockReduce(OwnBest(), Max())); }

  // A level that the k best scores and their ties reach, and no others. It is found two bits at a
  // time, and the search ends early once a level parts exactly k scores from the rest.
  __device__ uint32_t LevelOfTop(int k) const {
    uint32_t level = 0;
    for (int shift = 30; shift >= 0; shift -= 2) {
      const uint32_t base = level;
      int counts[3] = {};
      ForEach([&](float score, int) {
#pragma unroll
        for (uint32_t i = 0; i < 3; ++i) counts[i] += Level(score) >= (base | (i + 1) << shift);
      });
#pragma unroll
      for (uint32_t i = 0; i < 3; ++i) {
        const int count = BlockReduce(counts[i], Sum());
        if (count >= k) level = base | (i + 1) << shift;
        if (count == k) return level;
      }
    }
    return level;
  }
};

__global__ void __launch_bounds__(1024) LogSumExpKernel(float* out, const float* logits, int size) {
  const Row row(logits, size);
  const float highest = row[row.Best()];
  float sum = 0;
  // A NaN must reach the result, so what counts as -inf is read again as it is.
  row.ForEach([&](float score, int id) {
    sum += expf((score > -INFINITY ? score : row.scores[id]) - highest);
  });
  sum = BlockReduce(sum, Sum());
  if (threadIdx.x == 0) out[blockIdx.x] = highest + logf(sum);
}

// Each thread holds the best of its own ids that are left. After the block has taken the best of
// those, it searches only the winning thread's ids for a successor.
__global__ void __launch_bounds__(1024) TopKKernel(int* out, const float* scores, int size, int k) {
  const Row row(scores, size);
  Rank own = row.OwnBest();
  for (int i = 0; i < k; ++i) {
    const Rank taken = BlockReduce(own, Max());
    if (threadIdx.x == 0) out[int64_t{blockIdx.x} * k + i] = IdOf(taken);
    const unsigned winner = IdOf(taken) % blockDim.x;
    Rank next = 0;
    for (int id = winner + threadIdx.x * blockDim.x; id < size; id += blockDim.x * blockDim.x) {
      const Rank rank = RankOf(row[id], id);
      if (rank < taken) next = Max()(next, rank);
    }
    next = BlockReduce(next, Max());
    if (threadIdx.x == winner) own = next;
  }
}

// As ftops.reference.gumbel_noise.
__device__ __forceinline__ float GumbelNoise(uint32_t key0, uint32_t key1, uint32_t id) {
  const auto mix = [](uint32_t h) {
    h = (h ^ h >> 16) * 0x85ebca6bu;
    h = (h ^ h >> 13) * 0xc2b2ae35u;
    return h ^ h >> 16;
  };
  return -logf(-logf(((mix(mix(id ^ key0) + key1) >> 9) + 0.5f) / (1 << 23)));
}

// The noise lies between -2.9 and 16.7, so a token this far below the best cannot win.
constexpr float kHopeless = -20;

struct Draws {
  const float *temperature, *top_p, *min_p;
  const int *top_k, *keys;
};

// The top-p cut is never computed. The noise is fixed, so the winner among more tokens, if it
// proves to lie inside the cut, is also the winner among those inside. If it does not, the draw is
// repeated among the tokens that score higher. The first draw stands with probability top_p.
__global__ void __launch_bounds__(1024)
    SampleKernel(int* out, const float* scores, int size, Draws draws) {
  const Row row(scores, size);
  const int s = blockIdx.x, top_k = draws.top_k[s];
  const float temperature = draws.temperature[s], top_p = draws.top_p[s];
  int drawn = row.Best();
  const float highest = row[drawn];

  if (temperature > 0 && fabsf(highest) < INFINITY) {
    const uint32_t key0 = draws.keys[2 * s], key1 = draws.keys[2 * s + 1];
    const uint32_t top_k_level = 0 < top_k && top_k < size ? row.LevelOfTop(top_k) : 0;
    const float lowest = fminf(fmaxf(logf(draws.min_p[s]), kHopeless), 0.0f);

    for (uint32_t level = top_k_level;; level = Level(row[drawn]) + 1) {
      Rank best = 0;
      row.ForEach([&](float score, int id) {
        if (Level(score) < level) return;
        const float scaled = score == highest ? 0.0f : (score - highest) / temperature;
        if (scaled >= lowest) best = Max()(best, RankOf(scaled + GumbelNoise(key0, key1, id), id));
      });
      drawn = IdOf(BlockReduce(best, Max()));
      const float drawn_score = row[drawn];
      if (top_p >= 1 || drawn_score == highest) break;

      float above = 0, all = 0;
      row.ForEach([&](float score, int) {
        if (Level(score) < top_k_level) return;
        const float mass = expf((score - highest) / temperature);
        all += mass;
        if (score > drawn_score) above += mass;
      });
      above = BlockReduce(above, Sum());
      if (above < top_p * BlockReduce(all, Sum())) break;
    }
  }
  if (threadIdx.x == 0) out[s] = drawn;
}

int ThreadsForRow(const Array& scores) { return ThreadsFor(scores.shape[1] / 8); }

}  // namespace

void LogSumExp(Array out, Array logits) {
  Launch(LogSumExpKernel, logits.shape[0], ThreadsForRow(logits), kReduceBytes, Data<float>(out),
         Data<float>(logits), logits.shape[1]);
}

void TopK(Array out, Array scores) {
  Require(out.shape[1] <= scores.shape[1], "top_k exceeds the vocabulary");
  Launch(TopKKernel, scores.shape[0], ThreadsForRow(scores), kReduceBytes, Data<int>(out),
         Data<float>(scores), scores.shape[1], out.shape[1]);
}

void Sample(Array out, Array scores, Array temperature, Array top_k, Array top_p, Array min_p,
            Array keys) {
  const Draws draws{Data<float>(temperature), Data<float>(top_p), Data<float>(min_p),
                    Data<int>(top_k), Data<int>(keys)};
  Launch(SampleKernel, scores.shape[0], ThreadsForRow(scores), kReduceBytes, Data<int>(out),
         Data<float>(scores), scores.shape[1], draws);
}

}  // namespace ftops::cuda
