// Attention on the tensor cores, for prompts and decoding alike. See attention.cuh.
//
// It takes heads of up to 128 channels. A block has 64 queries, 16 for each warp. Keys and values
// pass through shared memory 64 at a time, under a running softmax whose scores never leave the
// registers. While K is multiplied V is loading, and the reverse.

#pragma once

#include "queries.cuh"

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

template <class T, int kSize>
__global__ void __launch_bounds__(kAttentionThreads) FlashAttentionKernel(Attention<T> a) {
  const int warp = threadIdx.x / kWarp, lane = threadIdx.x % kWarp;
  const QueryTile<T> tile(a, kTile, kTile);
  if (tile.EndsAtOnce()) return;
  const Keys keys = tile.keys;

  T* const query_tile = Shared<T>();
  T* const key_tile = query_tile + kSize;
  T* const value_tile = key_tile + kSize;
  const int warp_first = tile.first + 16 * warp;
  const bool computes = warp_first < tile.end;  // otherwise the warp only helps to load

  // Each warp loads one page of a tile. Slots outside `keys` may hold NaN, so they become zeros.
  const auto block_at = [&](int first_key) {
    const int key = first_key + kPageTokens * warp;
    return key < keys.end ? a.Block(tile.row, key) : 0;
  };
  const auto start_page = [&](T* into, const T* page, int channels, int first_key) {
    const int key = first_key + kPageTokens * warp;
    if (first_key < keys.end) {
      StartRows<kSize>(into, a, channels,
                       [&](int r) { return keys.Has(key + r) ? page + r * a.head_size : nullptr; });
    }
    CommitCopies();
  };
  const auto start_keys = [&](int block, int first_key) {
    start_page(key_tile, a.KeyPage(block, blockIdx.y), a.head_size, first_key);
  };
  const auto start_values = [&](int block, int first_key) {
    start_page(value_tile, a.ValuePage(block, blockIdx.y), a.value_size, first_key);
  };

  int first_key = keys.begin / kTile * kTile, block = block_at(first_key);
  StartRows<kSize>(query_tile, a, a.head_size, [&](int r) { return tile.Row(warp_first + r); });
  start_keys(block, first_key);
  start_values(block, first_key);

  Query queries[2] = {tile.Begin(warp_first + lane / 4), tile.Begin(warp_first + 8 + lane / 4)};
  float out[kSize / 8][4] = {};
  for (; first_key < keys.end; first_key += kTile) {
    float scores[kTile / 8][4] = {};
    block = block_at(first_key + kTile);
    AwaitCopies<1>();
    __syncthreads();  // the keys are in
    if (computes) MultiplyKeys<kSize>(scores, query_tile, key_tile);
    __syncthreads();  // the keys are used up
    start_keys(block, first_key + kTile);
    if (computes) {
      queries[0].Weigh(scores, out, 0, first_key);
      queries[1].Weigh(scores, out, 1, first_key);
    }
    AwaitCopies<1>();
    __syncthreads();  // the values are in
    if (computes) MultiplyValues<kPitch<kSize>>(out, scores, value_tile);
    __syncthreads();  // the values are used up
    start_values(block, first_key + kTile);
  }
  tile.Finish(queries, out, warp_first, 0);
}

}  // namespace ftops::cuda
