// What the attention kernels for the tensor cores share. See attention.cuh.
//
// A row's queries are its (token, head) pairs that share one KV head, with the head changing
// fastest. A block takes a tile of them, so a decoding row's whole group reads its keys and values
// once. A warp has 16 queries, whose scores and results are laid out as Multiply's C.

#pragma once

#include "attention.cuh"

namespace ftops::cuda {

// One of the two queries, half 0 or 1, whose scores a lane shares with three neighbours.
struct Query {
  Keys seen;
  int position;
  float scale, slope, highest;
  float sum;  // over this lane's keys only

  // Turns a tile's scores into weights, and rescales what has been summed so far to match.
  template <int kEights, int kColumns>
  __device__ __forceinline__ void Weigh(float (&scores)[kEights][4], float (&out)[kColumns][4],
                                        int half, int first_key) {
    const int own = first_key + threadIdx.x % 4 * 2;
    const Keys offsets{seen.begin - own, seen.end - own};
    const float distance = own - position;
    float top = highest;
#pragma unroll
    for (int i = 0; i < 2 * kEights; ++i) {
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
    for (int i = 0; i < 2 * kEights; ++i) {
      float& score = scores[i / 2][2 * half + i % 2];
      score = exp2f(score - shift);
      sum += score;
    }
#pragma unroll
    for (int i = 0; i < 2 * kColumns; ++i) out[i / 2][2 * half + i % 2] *= decay;
  }
};

// Two of Multiply's C, side by side, have the layout of its A, so the weights stay where they are.
template <int kPitch, int kColumns, int kEights, class T>
__device__ __forceinline__ void MultiplyValues(float (&out)[kColumns][4],
                                               const float (&weights)[kEights][4],
                                               const T* values) {
  const int lane = threadIdx.x % kWarp;
  values += lane % 16 * kPitch + lane / 16 * 8;
#pragma unroll
  for (int j = 0; j < kEights; j += 2) {
    uint32_t w[4], v[4];
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      w[i] = RoundPair<T>(weights[j + i / 2][i % 2 * 2], weights[j + i / 2][i % 2 * 2 + 1]);
    }
#pragma unroll
    for (int n = 0; n < kColumns; n += 2) {
      LoadMatrices<true>(v, values + 8 * j * kPitch + 8 * n);
      Multiply<T>(out[n], w, v[0], v[1]);
      Multiply<T>(out[n + 1], w, v[2], v[3]);
    }
  }
}

// Row r's tiles start at number row_starts[r] * group / size + r, which leaves it enough of them.
template <class T>
dim3 GridOfTiles(const Attention<T>& a, int tokens, int size, int splits) {
  return dim3(tokens * (a.heads / a.kv_heads) / size + a.rows, a.kv_heads, splits);
}

// A block's queries, and its split of their keys. Every thread of the block must make it.
template <class T>
struct QueryTile {
  __device__ __forceinline__ QueryTile(const Attention<T>& a, int size, int keys_at_once)
      : a(a), group(a.heads / a.kv_heads) {
    const int number = gridDim.x - 1 - blockIdx.x;  // a prompt's end has the most keys
    const auto first_tile = [&](int r) { return a.row_starts[r] * group / size + r; };
    row = a.FindRow(number, first_tile);
    first = a.row_starts[row] * group + (number - first_tile(row)) * size;
    end = min(a.row_starts[row + 1] * group, first + size);
    if (first >= end) return;
    keys =
        a.SplitOf({a.SeenBy(first / group).begin, a.SeenBy((end - 1) / group).end}, keys_at_once);
  }

  // If there is nothing to do, it says so in the splits' sums.
  __device__ __forceinline__ bool EndsAtOnce() const {
    if (keys.begin < keys.end) return false;
    const int query = first + threadIdx.x;
    if (query < end) a.StoreLogSum(IndexOf(query), -INFINITY, 0);
    return true;
  }

  // A query's channels, or null past the end.
  __device__ __forceinline__ const T* Row(int query) const {
    return query < end ? a.query + IndexOf(query) * a.head_size : nullptr;
  }

  __device__ __forceinline__ Query Begin(int query) const {
    query = min(query, end - 1);
    const int token = query / group, head = blockIdx.y * group + query % group;
    return {a.SeenBy(token), a.positions[token], a.Scale(token),
            a.Slope(head),   a.FirstScore(head), float(a.HasSink() && threadIdx.x % 4 == 0)};
  }

  // Stores a warp's results, which start at this query and this channel.
  template <int kColumns>
  __device__ __forceinline__ void Finish(const Query (&queries)[2], const float (&out)[kColumns][4],
                                         int first_query, int first_channel) const {
    const int g = threadIdx.x % kWarp / 4, t = threadIdx.x % 4;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const float sum = WarpReduce<4>(queries[half].sum, Sum()), scale = sum == 0 ? 0.0f : 1 / sum;
      const int query = first_query + 8 * half + g;
      if (query >= end) continue;
      const int64_t index = IndexOf(query);
      if (t == 0 && first_channel == 0) a.StoreLogSum(index, queries[half].highest, sum);
#pragma unroll
      for (int n = 0; n < kColumns; ++n) {
        const int channel = first_channel + 8 * n + 2 * t;
        const float pair[2] = {out[n][2 * half] * scale, out[n][2 * half + 1] * scale};
        if (channel < a.value_size) a.StoreResult(index, channel, pair);
      }
    }
  }

  __device__ int64_t IndexOf(int query) const {
    return int64_t{query / group} * a.heads + blockIdx.y * group + query % group;
  }

  const Attention<T>& a;
  const int group;
  int row, first, end;
  Keys keys = {0, 0};
};

}  // namespace ftops::cuda
