// Attention on the tensor cores for heads wider than 128, such as latents. See queries.cuh.
//
// No warp's registers hold such a head, so four warps share 16 queries, and each has a quarter of
// the channels. They add up their parts of the scores in shared memory, and then each makes its
// quarter of the results. A block has two such teams, and takes the keys a page at a time.

#pragma once

#include "queries.cuh"

namespace ftops::cuda {

constexpr int kQuarters = 4, kWideTile = 32;
constexpr int kWideThreads = kWideTile / 16 * kQuarters * kWarp;

// The most channels of a key and of a value. If kLatent, the values are the keys' last channels,
// and are not loaded again. kStages pages are in shared memory, or on their way there.
template <int kKeyChannels, int kValueChannels, bool kIsLatent, int kStageCount>
struct WideHead {
  static constexpr int kKeys = kKeyChannels, kValues = kValueChannels, kStages = kStageCount;
  static constexpr bool kLatent = kIsLatent;
  // The 16 bytes more put neighbouring keys in different banks.
  static constexpr int kPitch = kKeys + (kLatent ? 0 : kValues) + 8;
  static constexpr int kPage = kPageTokens * kPitch;
  static constexpr size_t kBytes =
      kStages * kPage * sizeof(Half) + kWideThreads * 8 * sizeof(float);
};

// Starts to load one key's or value's channels, and zeros up to kChannels. 16 threads share that.
template <int kChannels, class T>
__device__ __forceinline__ void StartChannels(T* into, const T* from, int present) {
#pragma unroll
  for (int i = 0; i < kChannels; i += 16 * 8) {
    const int c = i + threadIdx.x % 16 * 8;
    if (c < kChannels) StartCopy(into + c, c < present ? from + c : from, c < present);
  }
}

template <class T, class Head>
__global__ void __launch_bounds__(kWideThreads, 1) WideAttentionKernel(Attention<T> a) {
  constexpr int kOwnKeys = Head::kKeys / kQuarters, kOwnValues = Head::kValues / kQuarters;
  const int warp = threadIdx.x / kWarp, lane = threadIdx.x % kWarp;
  const int team = warp / kQuarters, quarter = warp % kQuarters;
  const QueryTile<T> tile(a, kWideTile, kPageTokens);
  if (tile.EndsAtOnce()) return;
  const Keys keys = tile.keys;
  const int team_first = tile.first + 16 * team;
  const bool computes = team_first < tile.end;  // otherwise the team only helps to load

  const auto page_at = [&](unsigned first_key) {
    return Shared<T>() + first_key / kPageTokens % Head::kStages * Head::kPage;
  };
  const auto block_at = [&](int first_key) {
    return first_key < keys.end ? a.Block(tile.row, first_key) : 0;
  };
  // Slots outside `keys` may hold NaN, so they become zeros.
  const auto start_page = [&](int block, int first_key) {
    const int r = threadIdx.x / 16;
    const bool seen = keys.Has(first_key + r);
    T* const into = page_at(first_key) + r * Head::kPitch;
    if (first_key < keys.end) {
      const T* key = a.KeyPage(block, blockIdx.y) + r * a.head_size;
      StartChannels<Head::kKeys>(into, key, seen ? a.head_size : 0);
      if constexpr (!Head::kLatent) {
        const T* value = a.ValuePage(block, blockIdx.y) + r * a.head_size;
        StartChannels<Head::kValues>(into + Head::kKeys, value, seen ? a.value_size : 0);
      }
    }
    CommitCopies();
  };

  constexpr int kAhead = (Head::kStages - 1) * kPageTokens;
  int first_key = keys.begin / kPageTokens * kPageTokens, blocks[Head::kStages];
#pragma unroll
  for (int i = 0; i < Head::kStages; ++i) blocks[i] = block_at(first_key + i * kPageTokens);
#pragma unroll
  for (int i = 0; i < Head::kStages - 1; ++i) start_page(blocks[i], first_key + i * kPageTokens);
  int next_block = blocks[Head::kStages - 1];

  uint32_t q[kOwnKeys / 16][4];
  Query queries[2];
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const T* row = tile.Row(team_first + 8 * half + lane / 4);
#pragma unroll
    for (int i = 0; i < kOwnKeys / 8; ++i) {
      const int c = quarter * kOwnKeys + 8 * i + lane % 4 * 2;
      const bool present = row && c < a.head_size;
      q[i / 2][i % 2 * 2 + half] = present ? *reinterpret_cast<const uint32_t*>(row + c) : 0;
    }
    queries[half] = tile.Begin(team_first + 8 * half + lane / 4);
  }

  // [team][quarter][8 keys of the page][lane][4]
  float* const parts = reinterpret_cast<float*>(Shared<T>() + Head::kStages * Head::kPage);
  const auto part = [&](int of_quarter, int eight) {
    return parts + (((team * kQuarters + of_quarter) * 2 + eight) * kWarp + lane) * 4;
  };
  const int own_key = (lane / 16 * 8 + lane % 8) * Head::kPitch + lane / 8 % 2 * 8;
  const int first_value = Head::kLatent ? a.head_size - a.value_size : Head::kKeys;

  float out[kOwnValues / 8][4] = {};
#pragma unroll 1
  for (; first_key < keys.end; first_key += kPageTokens) {
    AwaitCopies<Head::kStages - 2>();
    __syncthreads();  // this page is in, and the last one is used up
    start_page(next_block, first_key + kAhead);
    next_block = block_at(first_key + kAhead + kPageTokens);
    const T* const page = page_at(first_key);
    if (computes) {
      float own[2][4] = {};
#pragma unroll
      for (int i = 0; i < kOwnKeys / 16; ++i) {
        uint32_t k[4];
        LoadMatrices<false>(k, page + own_key + quarter * kOwnKeys + 16 * i);
        Multiply<T>(own[0], q[i], k[0], k[1]);
        Multiply<T>(own[1], q[i], k[2], k[3]);
      }
      Store(part(quarter, 0), own[0]);
      Store(part(quarter, 1), own[1]);
    }
    __syncthreads();  // the parts are in
    if (!computes) continue;
    float scores[2][4] = {};
#pragma unroll
    for (int i = 0; i < 2 * kQuarters; ++i) {
      const auto four = Load<4>(part(i / 2, i % 2));
#pragma unroll
      for (int j = 0; j < 4; ++j) scores[i % 2][j] += four.values[j];
    }
    queries[0].Weigh(scores, out, 0, first_key);
    queries[1].Weigh(scores, out, 1, first_key);
    MultiplyValues<Head::kPitch>(out, scores, page + first_value + quarter * kOwnValues);
  }
  tile.Finish(queries, out, team_first, quarter * kOwnValues);
}

}  // namespace ftops::cuda
