// Writes a matrix in the layout of matrix.h, and reads rows back out of it.

#include <array>
#include <cmath>
#include <numeric>
#include <ranges>

#include "matrix.h"

namespace ftops {
namespace {

// Finds each input channel's mean and standard deviation.
template <class Source>
void MeasureChannels(Pool& pool, const Source* weight, const Matrix& matrix) {
  constexpr int64_t kChannels = 512;  // to a task
  const Scales scales(matrix);
  const int64_t rows = CountRows(matrix);
  pool.Run(CeilDiv(matrix.inputs, kChannels), [&](int64_t task) {
    const int64_t first = task * kChannels, count = std::min(kChannels, matrix.inputs - first);
    // Measured from the first row, so that a large mean does not swamp a small deviation.
    float origin[kChannels], sums[kChannels] = {}, squares[kChannels] = {};
    Convert(weight + first, count, origin, kChannels);
    for (int64_t row = 0; row < rows; ++row) {
      for (int64_t k = 0; k < count; k += kLanes) {
        const Vec d = Load(weight + row * matrix.inputs + first + k, count - k) - Load(origin + k);
        Store(sums + k, Load(sums + k) + d);
        Store(squares + k, Fma(d, d, Load(squares + k)));
      }
    }
    for (int64_t k = 0; k < count; ++k) {
      const float offset = sums[k] / rows;
      scales.mean[first + k] = origin[k] + offset;
      scales.spread[first + k] = std::sqrt(std::max(squares[k] / rows - offset * offset, 0.0f));
    }
  });
}

// `count` is the number of values in `row`, which is 0 for a column of padding.
template <class Source, class Stored>
void EncodeColumn(const Matrix& matrix, int64_t column, const Source* row, int64_t count,
                  Stored* out) {
  const int64_t depth = Depth(matrix);
  if constexpr (kIsInt8<Stored>) {
    thread_local Scratch<float> scratch;
    float* values = scratch.Get(depth);
    Convert(row, count, values, depth);
    const Scales scales(matrix);
    for (int64_t k = 0; k < count; k += kLanes) {
      const Vec spread = Load(scales.spread + k);
      Store(values + k, spread > 0 ? (Load(values + k) - Load(scales.mean + k)) / spread : 0);
    }
    Mix(values, depth);
    scales.column[column] = Quantise(values, depth, out, kInt8Zero).scale;
  } else {
    Convert(row, count, out, depth);
  }
}

// Lays a panel out plainly.
template <class Stored, class Source>
void Transpose(const Source* weight, const Matrix& matrix, int64_t panel, Words* to) {
  constexpr int kDepth = Product<Stored>::kDepth;
  const int64_t depth = Depth(matrix);
  const int64_t stride = depth + 64 / sizeof(Stored);  // keeps the columns in different cache sets
  thread_local Scratch<Stored> scratch;
  Stored* columns = scratch.Get(kTileColumns * stride);
  for (int c = 0; c < kTileColumns; ++c) {
    const int64_t column = panel * kTileColumns + c, row = RowOf(matrix, column);
    EncodeColumn(matrix, column, weight + std::max<int64_t>(row, 0) * matrix.inputs,
                 row < 0 ? 0 : matrix.inputs, columns + c * stride);
  }
  Stored* out = reinterpret_cast<Stored*>(to);
  for (int64_t k = 0; k < depth; k += kDepth) {
    for (int c = 0; c < kTileColumns; ++c, out += kDepth) {
      std::memcpy(out, columns + c * stride + k, kDepth * sizeof(Stored));
    }
  }
}

// Calls f(number, vectors) on each unit of a panel that is to be coded.
template <class Source, class F>
void ForEachUnit(const Source* weight, const Matrix& matrix, int64_t panel, F f) {
  thread_local Scratch<Vec> scratch;
  const int64_t units = Index(matrix).units;
  auto* plain = reinterpret_cast<Words*>(scratch.Get(units * kUnitVecs));
  Transpose<Bfloat16>(weight, matrix, panel, plain);
  for (int64_t unit = 0; unit < units; ++unit) f(unit, plain + unit * kUnitVecs);
}

// The base that suits the most weights, judged by a vector of them from each row.
template <class Source>
uint16_t ChooseBase(const Source* weight, const Matrix& matrix) {
  std::array<int64_t, 256> counts = {};
  for (int64_t row = 0; row < CountRows(matrix); ++row) {
    const int64_t k = row * kLanes % matrix.inputs;
    const Vec sample = Load(weight + row * matrix.inputs + k, matrix.inputs - k);
    for (int lane = 0; lane < kLanes; ++lane) ++counts[BitVec(sample)[lane] >> 23 & 255];
  }
  const auto covered = [&](int lowest) {
    return std::reduce(&counts[lowest], &counts[lowest] + kCodedExponents);
  };
  const auto choices = std::views::iota(0, 256 - kCodedExponents + 1);
  return std::ranges::max(choices, {}, covered) << kMantissaBits;
}

template <class Source>
void WriteIndex(Pool& pool, const Source* weight, const Matrix& matrix) {
  const Index index(matrix);
  const int64_t panels = CountPanels(matrix);
  index.base() = ChooseBase(weight, matrix);
  pool.Run(panels, [&](int64_t panel) {
    ForEachUnit(weight, matrix, panel, [&](int64_t unit, const Words* values) {
      const bool plain = !CanEncode(values, index.base());
      index.Plain(panel)[unit / 64] |= uint64_t{plain} << unit % 64;
      index.Before(panel + 1) += plain;
    });
  });
  for (int64_t panel = 0; panel < panels; ++panel) index.Before(panel + 1) += index.Before(panel);
}

template <class Source>
void CodePanel(const Source* weight, const Matrix& matrix, int64_t panel) {
  const Index index(matrix);
  Words *out = Panel<Bfloat16>(matrix, panel), *overflow = Overflow(matrix, panel);
  ForEachUnit(weight, matrix, panel, [&](int64_t unit, const Words* values) {
    if (index.Plain(panel)[unit / 64] >> unit % 64 & 1) {
      std::memcpy(out, values, kCodedVecs * sizeof(Words));
      *overflow++ = values[kCodedVecs];
    } else {
      Encode(values, index.base(), out);
    }
    out += kCodedVecs;
  });
}

template <class Stored>
void ReadRow(const Matrix& table, int64_t row, float* out) {
  constexpr int kDepth = Product<Stored>::kDepth;
  const int64_t depth = Depth(table);
  thread_local Scratch<Stored> stored_scratch;
  thread_local Scratch<float> value_scratch;
  Stored* stored = stored_scratch.Get(depth);
  float* values = value_scratch.Get(depth);

  auto reader = Read<Stored>(table, row / kTileColumns);
  for (int64_t first = 0; first < depth; first += kUnitDepth<Stored>) {
    reader.Next([&](const Stored* unit) {
      const Stored* column = unit + row % kTileColumns * kDepth;
      for (int k = 0; k < kUnitDepth<Stored>; k += kDepth) {
        std::memcpy(stored + first + k, column + k * kTileColumns, kDepth * sizeof(Stored));
      }
    });
  }
  Convert(stored, depth, values, depth);
  if constexpr (kIsInt8<Stored>) {
    const Scales scales(table);
    for (int64_t k = 0; k < depth; ++k) values[k] -= kInt8Zero;
    Mix(values, depth);
    for (int64_t k = 0; k < depth; ++k) {
      values[k] = scales.mean[k] + scales.spread[k] * scales.column[row] * values[k];
    }
  }
  std::copy_n(values, table.inputs, out);
}

}  // namespace

int64_t Matrix::table_bytes() const {
  if (dtype == Dtype::kInt8)
    return (CountPanels(*this) * kTileColumns + 2 * Depth(*this)) * sizeof(float);
  if (IsCoded(*this)) return Index(*this).Size(CountPanels(*this)) * 8;
  return 0;
}

int64_t Matrix::panel_bytes() const {
  const int64_t count = CountPanels(*this);
  int64_t vecs = IsCoded(*this) ? Index(*this).Before(count) : 0;
  WithType(dtype, [&]<class Stored>(Stored) { vecs += count * PanelVecs<Stored>(*this); });
  return vecs * sizeof(Words);
}

void Survey(Pool& pool, const void* weight, Dtype weight_dtype, const Matrix& matrix) {
  WithFloatType(weight_dtype, [&]<class Source>(Source) {
    const auto* source = static_cast<const Source*>(weight);
    if (matrix.dtype == Dtype::kInt8) MeasureChannels(pool, source, matrix);
    if (IsCoded(matrix)) WriteIndex(pool, source, matrix);
  });
}

void Pack(Pool& pool, const void* weight, Dtype weight_dtype, const Matrix& matrix) {
  WithFloatType(weight_dtype, [&]<class Source>(Source) {
    const auto* source = static_cast<const Source*>(weight);
    WithType(matrix.dtype, [&]<class Stored>(Stored) {
      pool.Run(CountPanels(matrix), [&](int64_t panel) {
        if constexpr (kIsCoded<Stored>) {
          CodePanel(source, matrix, panel);
        } else {
          Transpose<Stored>(source, matrix, panel, Panel<Stored>(matrix, panel));
        }
      });
    });
  });
}

void Embed(Pool& pool, const Matrix& table, const int32_t* ids, int64_t tokens, float* out) {
  WithType(table.dtype, [&]<class Stored>(Stored) {
    pool.RunRows(tokens, table.inputs,
                 [&](int64_t t) { ReadRow<Stored>(table, ids[t], out + t * table.inputs); });
  });
}

}  // namespace ftops
