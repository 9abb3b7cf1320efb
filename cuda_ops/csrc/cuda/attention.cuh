// softmax(scale * q·k + slope * (key position - own position)) v, over the paged cache.
//
// Queries are [T, heads, head_size], and results [T, heads, value_size]. A grid's z axis splits
// each context, so that a few long rows still fill the card. A split leaves its own softmax's
// result in `partials` [T * heads, splits, value_size], and the logarithm of its denominator in
// `log_sums`. Scores are kept in base 2, which the hardware exponentiates in one instruction.
//
// Lengths are read on the device, so one captured launch serves any step with as many tokens. The
// grid has splits for the longest row, and a shorter row leaves the last of them empty.

#pragma once

#include "common.cuh"

namespace ftops::cuda {

constexpr float kLog2e = 1.44269504f;
constexpr int kAttentionThreads = 128;

struct Keys {
  int begin, end;

  __device__ bool Has(int key) const { return begin <= key && key < end; }
};

template <class T>
struct Attention {
  T* out;
  float *partials, *log_sums;  // null if there is one split
  const T *query, *cache;
  const int *row_starts, *block_tables, *positions, *visible;
  const float *slopes, *sinks;
  int rows, table_width, heads, kinds, kv_heads, head_size, value_size, window, period;
  float scale, growth;
  int split_keys;  // the fewest that are worth a split

  __device__ float Scale(int token) const {
    return scale * kLog2e * (growth ? 1 + growth * log1pf(positions[token] / period) : 1.0f);
  }

  // The first split counts a head's sink, as if it were a key that came before the others.
  __device__ bool HasSink() const { return sinks && blockIdx.z == 0; }
  __device__ float FirstScore(int head) const {
    return HasSink() ? sinks[head] * kLog2e : -INFINITY;
  }

  // Of a block's first token. In a cache of one kind, the values are the keys' last channels.
  __device__ const T* KeyPage(int block, int kv_head) const {
    return cache + PageOffset(block, 0, kv_head, kinds, kv_heads, head_size);
  }
  __device__ const T* ValuePage(int block, int kv_head) const {
    return cache + PageOffset(block, kinds - 1, kv_head, kinds, kv_heads, head_size) + head_size -
           value_size;
  }

  __device__ Keys SeenBy(int token) const {
    return {window ? max(positions[token] - window + 1, 0) : 0, visible[token]};
  }

  // This block's share of some keys. Shares meet at multiples of `tile`.
  __device__ Keys SplitOf(Keys keys, int tile) const {
    const int first = keys.begin / tile, split = blockIdx.z;
    const int each = max(CeilDiv(CeilDiv(keys.end, tile) - first, gridDim.z), split_keys / tile);
    return {max(keys.begin, (first + split * each) * tile),
            min(keys.end, (first + (split + 1) * each) * tile)};
  }

  __device__ float Slope(int head) const { return slopes ? slopes[head] * kLog2e : 0.0f; }

  __device__ int Block(int row, int key) const {
    return block_tables[int64_t{row} * table_width + key / kPageTokens];
  }

  // The last row whose first item is at most `item`. Every thread of the block must call this.
  template <class FirstItem>
  __device__ int FindRow(int item, FirstItem first_item) const {
    int count = 0;
    for (int base = 0; base < rows; base += blockDim.x) {
      const int row = base + threadIdx.x;
      count += __syncthreads_count(row < rows && first_item(row) <= item);
    }
    return count - 1;
  }

  // `index` is token * heads + head.
  template <int kCount>
  __device__ void StoreResult(int64_t index, int channel, const float (&values)[kCount]) const {
    if (partials) {
      Store(partials + (index * gridDim.z + blockIdx.z) * value_size + channel, values);
    } else {
      Store(out + index * value_size + channel, values);
    }
  }

  // A split that saw no key stores -inf here, and need not store a result.
  __device__ void StoreLogSum(int64_t index, float highest, float sum) const {
    if (log_sums) log_sums[index * gridDim.z + blockIdx.z] = highest + log2f(sum);
  }
};

// What to subtract from scores before exponentiating. -inf minus itself would be NaN.
__device__ __forceinline__ float Shift(float highest) {
  return highest == -INFINITY ? 0.0f : highest;
}

}  // namespace ftops::cuda
