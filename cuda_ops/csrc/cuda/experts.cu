// What surrounds the products of a mixture of experts, none of which waits for the host.
//
// A pair is a token with one of its `active` experts, and its number is token * active + choice.
// Route chooses them, and SortPairs cuts them into tiles of one expert each for few_rows.cuh.
// Combine then adds each token's results, in the order in which it chose them.

#include "common.cuh"

namespace ftops::cuda {
namespace {

struct Routing {
  int count, active, groups, kept_groups;
  bool sigmoid, renormalise;
  const float *bias, *scales;
};

// How many keys come before number `own`: the higher ones, and the earlier among equals.
__device__ __forceinline__ int RankOf(const float* keys, int count, int own) {
  int rank = 0;
  for (int i = 0; i < count; ++i) rank += keys[i] > keys[own] || (keys[i] == keys[own] && i < own);
  return rank;
}

// A block takes a token, and a thread an expert. No key is NaN, so all ranks differ.
__global__ void __launch_bounds__(1024)
    RouteKernel(int* experts, float* weights, const float* logits, Routing r) {
  const int64_t token = blockIdx.x;
  const int expert = threadIdx.x, size = r.count / r.groups;
  const bool exists = expert < r.count;
  float* const keys = Shared<float>() + kReduceBytes / sizeof(float);
  float* const group_keys = keys + r.count;

  const float logit = exists ? logits[token * r.count + expert] : -INFINITY;
  float score = 1 / (1 + expf(-logit));
  if (!r.sigmoid) {
    score = expf(logit - BlockReduce(logit, Max(), -INFINITY));
    score /= BlockReduce(score, Sum());
  }
  if (exists) keys[expert] = fmaxf(r.bias ? score + r.bias[expert] : score, -1e30f);
  __syncthreads();

  if (r.kept_groups < r.groups) {
    if (expert < r.groups) {
      float best = -INFINITY, second = -INFINITY;
      for (int i = expert * size; i < (expert + 1) * size; ++i) {
        second = fmaxf(second, fminf(best, keys[i]));
        best = fmaxf(best, keys[i]);
      }
      group_keys[expert] = size > 1 ? best + second : best;
    }
    __syncthreads();
    if (exists && RankOf(group_keys, r.groups, expert / size) >= r.kept_groups) {
      keys[expert] = -INFINITY;
    }
    __syncthreads();
  }

  const int rank = exists ? RankOf(keys, r.count, expert) : r.active;
  const float total = BlockReduce(rank < r.active ? score : 0.0f, Sum()) + 1e-20f;
  if (rank >= r.active) return;
  experts[token * r.active + rank] = expert;
  weights[token * r.active + rank] = (r.renormalise ? score / total : score) * r.scales[expert];
}

// One block, in which a thread has an expert. The order within an expert changes no result.
__global__ void __launch_bounds__(1024)
    SortKernel(int* pairs, int* tiles, const int* experts, int pair_count, int tile_count,
               int count, int tile_size) {
  const int expert = threadIdx.x;
  int* const counts = Shared<int>();
  int* const places = counts + count;
  if (expert < count) counts[expert] = 0;
  for (int i = threadIdx.x; i < 3 * tile_count; i += blockDim.x) tiles[i] = 0;
  __syncthreads();
  for (int i = threadIdx.x; i < pair_count; i += blockDim.x) atomicAdd(counts + experts[i], 1);
  __syncthreads();

  if (expert < count) {
    int first = 0, tile = 0;
    for (int other = 0; other < expert; ++other) {
      first += counts[other];
      tile += CeilDiv(counts[other], tile_size);
    }
    places[expert] = first;
    for (int done = 0; done < counts[expert]; done += tile_size, ++tile) {
      tiles[3 * tile] = expert;
      tiles[3 * tile + 1] = first + done;
      tiles[3 * tile + 2] = min(tile_size, counts[expert] - done);
    }
  }
  __syncthreads();
  for (int i = threadIdx.x; i < pair_count; i += blockDim.x) {
    pairs[atomicAdd(places + experts[i], 1)] = i;
  }
}

constexpr int kCombineThreads = 256;

template <class T>
__global__ void CombineKernel(float* out, const T* results, const float* weights,
                              const float* residual, float residual_scale, int active, int width) {
  const int64_t token = blockIdx.x;
  const int c = blockIdx.y * kCombineThreads + threadIdx.x;
  if (c >= width) return;
  float sum = residual ? residual_scale * residual[token * width + c] : 0.0f;
  for (int64_t pair = token * active; pair < (token + 1) * active; ++pair) {
    sum += weights[pair] * float(results[pair * width + c]);
  }
  out[token * width + c] = sum;
}

}  // namespace

void Route(Array experts, Array weights, Array logits, int active, bool sigmoid, bool renormalise,
           int groups, int kept_groups, Array bias, Array scales) {
  const int count = logits.shape[1];
  Require(count <= 1024, "a layer has at most 1024 experts");
  const Routing routing{count,
                        active,
                        groups,
                        kept_groups,
                        sigmoid,
                        renormalise,
                        Data<float>(bias),
                        Data<float>(scales)};
  Launch(RouteKernel, logits.shape[0], ThreadsFor(count),
         kReduceBytes + (count + groups) * sizeof(float), Data<int>(experts), Data<float>(weights),
         Data<float>(logits), routing);
}

void SortPairs(Array pairs, Array tiles, Array experts, int count, int tile_size) {
  Launch(SortKernel, 1, ThreadsFor(std::max(count, pairs.shape[0])), 2 * count * sizeof(int),
         Data<int>(pairs), Data<int>(tiles), Data<int>(experts), pairs.shape[0], tiles.shape[0],
         count, tile_size);
}

void Combine(Array out, Array results, Array weights, Array residual, float residual_scale) {
  const int width = out.shape[1];
  DispatchFloat(results.type, [&](auto element) {
    using T = decltype(element);
    Launch(CombineKernel<T>, dim3(out.shape[0], CeilDiv(width, kCombineThreads)), kCombineThreads,
           0, Data<float>(out), Data<T>(results), Data<float>(weights), Data<float>(residual),
           residual_scale, weights.shape[1], width);
  });
}

}  // namespace ftops::cuda
