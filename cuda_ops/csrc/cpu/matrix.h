// The layout of a packed matrix.
//
// Each row of W [outputs, inputs] becomes a column. The columns are cut into panels as wide as a
// tile, and a panel is [depth / kDepth][kTileColumns][kDepth], so a tile reads memory in order.
// In a gated matrix, kLanes columns of the gate alternate with the kLanes that they multiply.
// Both axes are padded with zeros.
//
// A quantised matrix stands for
//
//   W[n][k] = mean[k] + spread[k] * Mix(scale[n] * integer[n])[k]
//
// `mean` and `spread` are taken down each input channel. Models put their largest activations on
// channels whose weights hardly vary, so those weights' rounding errors must shrink with them.
// Mix is a Hadamard transform. It is orthogonal, so applied to both sides it keeps their dot
// product, while it spreads an outlier of either side over 64 values.
#pragma once

#include "kernels.h"
#include "tile.h"

namespace ftops {

inline constexpr int kMixWidth = 64;  // the depth is a multiple of this

template <class Stored>
inline constexpr bool kIsQuantised = std::is_same_v<Stored, Quantised>;

template <class Stored>
Stored* Panel(const Matrix& matrix, int64_t panel) {
  return static_cast<Stored*>(matrix.data) + panel * matrix.depth() * kTileColumns;
}

struct Scales {
  explicit Scales(const Matrix& matrix)
      : mean(matrix.scales), spread(mean + matrix.depth()), column(spread + matrix.depth()) {}

  float *mean, *spread, *column;
};

template <int kBit = 1>
Vec MixLanes(Vec x) {
  x = Fma(x, FromLanes([](int i) { return i & kBit ? -1.0f : 1.0f; }), Exchange<kBit>(x));
  if constexpr (2 * kBit < kLanes) return MixLanes<2 * kBit>(x);
  return x;
}

// Transforms each run of kMixWidth values in place. It is its own inverse.
inline void Mix(float* values, int64_t count) {
  constexpr int kVecs = kMixWidth / kLanes;
  for (float* run = values; run < values + count; run += kMixWidth) {
    Vec x[kVecs];
    for (int v = 0; v < kVecs; ++v) x[v] = MixLanes(Load(run + v * kLanes));
    Unroll<std::countr_zero(unsigned{kVecs})>([&](int level) {
      Unroll<kVecs>([&](int v) {
        if (v >> level & 1) return;
        const Vec a = x[v], b = x[v | 1 << level];
        x[v] = a + b;
        x[v | 1 << level] = a - b;
      });
    });
    for (int v = 0; v < kVecs; ++v) Store(run + v * kLanes, x[v] * 0.125f);
  }
}

struct Rounded {
  float scale, sum;  // sum is that of the integers
};

// Writes `zero` + the integers from -127 to 127 that, times the scale, are nearest to the values.
template <class T>
Rounded Quantise(const float* values, int64_t count, T* out, float zero) {
  Vec largest = Splat(1e-30f), sum = {};
  for (int64_t i = 0; i < count; i += kLanes) largest = Max(Abs(Load(values + i)), largest);
  const float scale = ReduceMax(largest) / 127, inverse = 1 / scale;
  for (int64_t i = 0; i < count; i += kLanes) {
    const Vec integers = Round(Load(values + i) * inverse);
    sum += integers;
    Store(out + i, integers + zero);
  }
  return {scale, ReduceSum(sum)};
}

}  // namespace ftops
