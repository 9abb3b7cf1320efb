// The layout of a packed matrix.
//
// Each row of W [outputs, inputs] becomes a column. The columns are cut into panels as wide as a
// tile, and a panel is [depth / kDepth][kTileColumns][kDepth], so a tile reads memory in order.
// In a gated matrix, kLanes columns of the gate alternate with the kLanes that they multiply.
// Both axes are padded with zeros. A bfloat16 panel may then be shortened as coding.h describes.
//
// An int8 matrix stands for
//
//   W[n][k] = mean[k] + spread[k] * Mix(scale[n] * integer[n])[k]
//
// `mean` and `spread` are taken down each input channel. Models put their largest activations on
// channels whose weights hardly vary, so those weights' rounding errors must shrink with them.
// Mix is a Hadamard transform. It is orthogonal, so applied to both sides it keeps their dot
// product, while it spreads an outlier of either side over 64 values.
#pragma once

#include "coding.h"
#include "kernels.h"
#include "tile.h"

namespace ftops {

inline constexpr int kMixWidth = 64;  // the depth is a multiple of this

inline int64_t Depth(const Matrix& matrix) { return RoundUp(matrix.inputs, kMixWidth); }

inline int64_t CountPanels(const Matrix& matrix) {
  return CeilDiv(matrix.gated ? 2 * RoundUp(matrix.outputs, kLanes) : matrix.outputs, kTileColumns);
}

inline int64_t CountRows(const Matrix& matrix) { return matrix.outputs * (matrix.gated ? 2 : 1); }

// The row of W that a column holds, or -1 for padding.
inline int64_t RowOf(const Matrix& matrix, int64_t column) {
  if (!matrix.gated) return column < matrix.outputs ? column : -1;
  const int64_t vec = column / kLanes, output = vec / 2 * kLanes + column % kLanes;
  return output < matrix.outputs ? vec % 2 * matrix.outputs + output : -1;
}

template <class Stored>
inline constexpr bool kIsInt8 = std::is_same_v<Stored, Int8>;

// Where bfloat16 has to be widened too, decoding it costs more than the bytes that it saves.
template <class Stored>
inline constexpr bool kIsCoded = std::is_same_v<typename Product<Stored>::Input, Bfloat16>;

inline bool IsCoded(const Matrix& matrix) {
  return kIsCoded<Bfloat16> && matrix.dtype == Dtype::kBfloat16;
}

// A panel is read in units, each of which covers this many inputs.
template <class Stored>
inline constexpr int kUnitDepth = kUnitVecs * sizeof(Vec) / (kTileColumns * sizeof(Stored));

// The index of a coded matrix holds its base. Then each panel has the number of plain units before
// it, and a bit for each of its own units that is plain. Last comes the number in all.
class Index {
 public:
  explicit Index(const Matrix& matrix)
      : units(Depth(matrix) / kUnitDepth<Bfloat16>),
        values_(static_cast<int64_t*>(matrix.tables)),
        stride_(1 + CeilDiv(units, 64)) {}

  int64_t Size(int64_t panels) const { return panels * stride_ + 2; }
  int64_t& base() const { return values_[0]; }
  int64_t& Before(int64_t panel) const { return values_[1 + panel * stride_]; }
  uint64_t* Plain(int64_t panel) const { return reinterpret_cast<uint64_t*>(&Before(panel) + 1); }

  const int64_t units;  // of a panel

 private:
  int64_t* values_;
  int64_t stride_;
};

// Every unit takes the same room, because an uneven stride throws the hardware's prefetcher off.
// The last vectors of a coded matrix's plain units thus lie apart, after the last panel.
template <class Stored>
inline constexpr int kStoredVecs = kIsCoded<Stored> ? kCodedVecs : kUnitVecs;

template <class Stored>
int64_t PanelVecs(const Matrix& matrix) {
  return Depth(matrix) / kUnitDepth<Stored> * kStoredVecs<Stored>;
}

template <class Stored>
Words* Panel(const Matrix& matrix, int64_t panel) {
  return static_cast<Words*>(matrix.panels) + panel * PanelVecs<Stored>(matrix);
}

inline Words* Overflow(const Matrix& matrix, int64_t panel) {
  return Panel<Bfloat16>(matrix, CountPanels(matrix)) + Index(matrix).Before(panel);
}

// Both readers go down a panel, and each call of Next gives f the address of one more unit.

template <class Stored>
struct PlainReader {
  template <class F>
  void Next(F f) {
    f(reinterpret_cast<const Stored*>(at));
    at += kUnitVecs;
  }

  const Words* at;
};

struct CodedReader {
  template <class F>
  void Next(F f) {
    Words values[kUnitVecs];
    if (plain[unit / 64] >> unit % 64 & 1) [[unlikely]] {
      Unroll<kCodedVecs>([&](int v) { values[v] = at[v]; });
      values[kCodedVecs] = *overflow++;
      Prefetch(overflow + 2);
    } else {
      Decode(at, base, values);
    }
    at += kCodedVecs;
    ++unit;
    f(reinterpret_cast<const Bfloat16*>(values));
  }

  const Words *at, *overflow;
  const uint64_t* plain;
  uint16_t base;
  uint64_t unit = 0;
};

template <class Stored>
auto Read(const Matrix& matrix, int64_t panel) {
  const Words* start = Panel<Stored>(matrix, panel);
  if constexpr (kIsCoded<Stored>) {
    const Index index(matrix);
    Prefetch(index.Plain(panel + 2));
    return CodedReader{start, Overflow(matrix, panel), index.Plain(panel), uint16_t(index.base())};
  } else {
    return PlainReader<Stored>{start};
  }
}

struct Scales {
  explicit Scales(const Matrix& matrix)
      : mean(static_cast<float*>(matrix.tables)),
        spread(mean + Depth(matrix)),
        column(spread + Depth(matrix)) {}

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
