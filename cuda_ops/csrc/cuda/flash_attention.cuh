// Attention on the tensor cores, for prompts and decoding alike. See attention.cuh.
//
// A row's queries are its (token, head) pairs that share one KV head, with the head changing
// fastest. A block takes 64 of them, 16 for each warp, so a decoding row's whole group reads its
// keys and values once. Those pass through shared memory 64 at a time, under a running softmax
// whose scores never leave the registers. While K is multiplied V is loading, and the reverse.
//
// For heads wider than 128, Q and K pass through in slices, and each slice of the values has a
// block of its own. Latents fit in no other way, and a tile of 256 seems to fault on an H100.

#pragma once

#include "attention.cuh"

namespace ftops::cuda {

constexpr int kTile = 64;  // queries, and keys

// Shared memory is [kTile, kPitch]: the tiles of Q, K and V side by side, and 16 bytes that put
// neighbouring rows in different banks. Channels from head_size to kSize are zero.
template <int kSize>
constexpr int kPitch = 3 * kSize + 8;

template <int kSize>
constexpr size_t kFlashBytes = kTile * kPitch<kSize> * sizeof(Half);

// A multiprocessor of 8.6, 8.9 or 12.0 has 100 KiB, and keeps back 1 KiB for each block.
static_assert(2 * (kFlashBytes<128> + 1024) <= 100 * 1024);

// Starts to load this warp's 16 rows of a tile. source(r) is row r's address, or null for zeros,
// and `channels` are there from that address on.
template <int kSize, class T, class Source>
__device__ __forceinline__ void StartRows(T* tile, const Attention<T>& a, int channels,
                                          Source source) {
  constexpr int kPieces = kSize / 8;
  const int warp = threadIdx.x / kWarp, lane = threadIdx.x % kWarp, channel = lane % kPieces * 8;
#pragma unroll
  for (int i = 0; i < 16; i += kWarp / kPieces) {
    const int r = i + lane / kPieces;
    const T* row = source(r);
    const bool present = row && channel < channels;
    StartCopy(tile + (16 * warp + r) * kPitch<kSize> + channel, present ? row + channel : a.cache,
              present);
  }
}

// scores[j] is the warp's 16 queries against keys 8j to 8j + 7, laid out as Multiply's C.
template <int kSize, class T>
__device__ __forceinline__ void MultiplyKeys(float (&scores)[kTile / 8][4], const T* queries,
                                             const T* keys) {
  const int warp = threadIdx.x / kWarp, lane = threadIdx.x % kWarp;
  queries += (16 * warp + lane % 16) * kPitch<kSize> + lane / 16 * 8;
  keys += (lane / 16 * 8 + lane % 8) * kPitch<kSize> + lane / 8 % 2 * 8;
#pragma unroll
  for (int channel = 0; channel < kSize; channel += 16) {
    uint32_t q[4], k[4];
    LoadMatrices<false>(q, queries + channel);
#pragma unroll
    for (int j = 0; j < kTile / 8; j += 2) {
      LoadMatrices<false>(k, keys + 8 * j * kPitch<kSize> + channel);
      Multiply<T>(scores[j], q, k[0], k[1]);
      Multiply<T>(scores[j + 1], q, k[2], k[3]);
    }
  }
}

// Two of Multiply's C, side by side, have the layout of its A, so the weights stay where they are.
template <int kSize, class T>
__device__ __forceinline__ void MultiplyValues(float (&out)[kSize / 8][4],
                                               const float (&weights)[kTile / 8][4],
                                               const T* values) {
  const int lane = threadIdx.x % kWarp;
  values += lane % 16 * kPitch<kSize> + lane / 16 * 8;
#pragma unroll
  for (int j = 0; j < kTile / 8; j += 2) {
    uint32_t w[4], v[4];
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      w[i] = RoundPair<T>(weights[j + i / 2][i % 2 * 2], weights[j + i / 2][i % 2 * 2 + 1]);
    }
#pragma unroll
    for (int n = 0; n < kSize / 8; n += 2) {
      LoadMatrices<true>(v, values + 8 * j * kPitch<kSize> + 8 * n);
      Multiply<T>(out[n], w, v[0], v[1]);
      Multiply<T>(out[n + 1], w, v[2], v[3]);
    }
  }
}

// One of the two queries, half 0 or 1, whose scores a lane shares with three neighbours.
struct Query {
  Keys seen;
  int position;
  float scale, slope, highest;
  float sum;  // over this lane's keys only

  // Turns a tile's scores into weights, and rescales what has been summed so far to match.
  template <int kColumns>
  __device__ __forceinline__ void Weigh(float (&scores)[kTile / 8][4], float (&out)[kColumns][4],
                                        int half, int first_key) {
    const int own = first_key + threadIdx.x % 4 * 2;
    const Keys offsets{seen.begin - own, seen.end - own};
    const float distance = own - position;
    float top = highest;
#pragma unroll
    for (int i = 0; i < kTile / 4; ++i) {
      const int offset = i / 2 * 8 + i % 2;
      float& score = scores[i / 2][2 * half + i % 2];
      score = offsets.Has(offset) ? score * scale + slope * (distance + offset) : -INFINITY;
      top = fmaxf(top, score);
    }
    top = WarpReduce<4>(top, Max());
    const float shift = Shift(top), decay = exp2f(highest - shift);
    highest = top;
    sum *= decay;
#pragma unroll
    for (int i = 0; i < kTile / 4; ++i) {
      float& score = scores[i / 2][2 * half + i % 2];
      score = exp2f(score - shift);
      sum += score;
    }
#pragma unroll
    for (int i = 0; i < 2 * kColumns; ++i) out[i / 2][2 * half + i % 2] *= decay;
  }
};

// The grid is (T * group / kTile + rows, kv_heads * slices, splits). Row r's tiles start at number
// row_starts[r] * group / kTile + r, which leaves every row enough of them.
template <class T, int kSize, bool kWide>
__global__ void __launch_bounds__(kAttentionThreads, kWide ? 2 : 0)
    FlashAttentionKernel(Attention<T> a) {
  const int warp = threadIdx.x / kWarp, lane = threadIdx.x % kWarp;
  const int group = a.heads / a.kv_heads, kv_head = kWide ? blockIdx.y % a.kv_heads : blockIdx.y;
  const int slice = kWide ? blockIdx.y / a.kv_heads * kSize : 0;  // its first channel of the values
  const int tile =
      gridDim.x - 1 - blockIdx.x;  // a prompt's end has the most keys, so it goes first
  const auto first_tile = [&](int row) { return a.row_starts[row] * group / kTile + row; };
  const int row = a.FindRow(tile, first_tile);
  const int first = a.row_starts[row] * group + (tile - first_tile(row)) * kTile;
  const int end = min(a.row_starts[row + 1] * group, first + kTile);
  if (first >= end) return;
  const auto index_of = [&](int query) {
    return int64_t{query / group} * a.heads + kv_head * group + query % group;
  };

  const Keys keys =
      a.SplitOf({a.SeenBy(first / group).begin, a.SeenBy((end - 1) / group).end}, kTile);
  if (keys.begin >= keys.end) {
    const int query = first + threadIdx.x;
    if (query < end && slice == 0) a.StoreLogSum(index_of(query), -INFINITY, 0);
    return;
  }

  T* const query_tile = Shared<T>();
  T* const key_tile = query_tile + kSize;
  T* const value_tile = key_tile + kSize;
  const int warp_first = first + 16 * warp;
  const bool computes = warp_first < end;  // otherwise the warp only helps to load

  // Each warp loads one page of a tile. Slots outside `keys` may hold NaN, so they become zeros.
  const auto block_at = [&](int first_key) {
    const int key = first_key + kPageTokens * warp;
    return key < keys.end ? a.Block(row, key) : 0;
  };
  const auto start_page = [&](T* into, const T* page, int channels, int first_key) {
    const int key = first_key + kPageTokens * warp;
    if (first_key < keys.end) {
      StartRows<kSize>(into, a, channels,
                       [&](int r) { return keys.Has(key + r) ? page + r * a.head_size : nullptr; });
    }
    CommitCopies();
  };
  const auto start_keys = [&](int block, int first_key, int from) {
    start_page(key_tile, a.KeyPage(block, kv_head) + from, a.head_size - from, first_key);
  };
  const auto start_values = [&](int block, int first_key) {
    start_page(value_tile, a.ValuePage(block, kv_head) + slice, a.value_size - slice, first_key);
  };
  const auto start_queries = [&](int from) {
    StartRows<kSize>(query_tile, a, a.head_size - from, [&](int r) {
      return warp_first + r < end ? a.query + index_of(warp_first + r) * a.head_size + from
                                  : nullptr;
    });
  };

  int first_key = keys.begin / kTile * kTile, block = block_at(first_key);
  start_queries(0);
  start_keys(block, first_key, 0);
  start_values(block, first_key);

  Query queries[2];
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const int query = min(warp_first + 8 * half + lane / 4, end - 1);
    const int token = query / group, head = kv_head * group + query % group;
    queries[half] = {a.SeenBy(token), a.positions[token], a.Scale(token),
                     a.Slope(head),   a.FirstScore(head), float(a.HasSink() && lane % 4 == 0)};
  }

  float out[kSize / 8][4] = {};
  for (; first_key < keys.end; first_key += kTile) {
    float scores[kTile / 8][4] = {};
    const int next_block = block_at(first_key + kTile);
    AwaitCopies<1>();
    __syncthreads();  // the keys are in
    if (computes) MultiplyKeys<kSize>(scores, query_tile, key_tile);
    __syncthreads();  // the keys are used up
    if constexpr (kWide) {
      for (int from = kSize; from < a.head_size; from += kSize) {
        start_queries(from);
        start_keys(block, first_key, from);
        AwaitCopies<0>();
        __syncthreads();  // the slice is in
        if (computes) MultiplyKeys<kSize>(scores, query_tile, key_tile);
        __syncthreads();  // the slice is used up
      }
      if (first_key + kTile < keys.end) start_queries(0);
    }
    block = next_block;
    start_keys(block, first_key + kTile, 0);
    if (computes) {
      queries[0].Weigh(scores, out, 0, first_key);
      queries[1].Weigh(scores, out, 1, first_key);
    }
    AwaitCopies<1>();
    __syncthreads();  // the values are in
    if (computes) MultiplyValues<kSize>(out, scores, value_tile);
    __syncthreads();  // the values are used up
    start_values(block, first_key + kTile);
  }

#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const float sum = WarpReduce<4>(queries[half].sum, Sum()), scale = sum == 0 ? 0.0f : 1 / sum;
    const int query = warp_first + 8 * half + lane / 4;
    if (query >= end) continue;
    const int64_t index = index_of(query);
    if (lane % 4 == 0 && slice == 0) a.StoreLogSum(index, queries[half].highest, sum);
#pragma unroll
    for (int n = 0; n < kSize / 8; ++n) {
      const float pair[2] = {out[n][2 * half] * scale, out[n][2 * half + 1] * scale};
      if (slice + 8 * n < a.value_size) a.StoreResult(index, slice + 8 * n + lane % 4 * 2, pair);
    }
  }
}

}  // namespace ftops::cuda
