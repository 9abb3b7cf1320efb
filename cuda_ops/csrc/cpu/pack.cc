// Writes a matrix in the layout of matrix.h, and reads rows back out of it.

#include <cmath>

#include "matrix.h"

namespace ftops {
namespace {

// The row of W that a column holds, or -1 for padding.
int64_t RowOf(const Matrix& matrix, int64_t column) {
  if (!matrix.gated) return column < matrix.outputs ? column : -1;
  const int64_t vec = column / kLanes, output = vec / 2 * kLanes + column % kLanes;
  return output < matrix.outputs ? vec % 2 * matrix.outputs + output : -1;
}

// Finds each input channel's mean and standard deviation.
template <class Source>
void MeasureChannels(Pool& pool, const Source* weight, const Matrix& matrix) {
  constexpr int64_t kChannels = 512;  // to a task
  const Scales scales(matrix);
  const int64_t rows = matrix.outputs * (matrix.gated ? 2 : 1);
  std::fill_n(scales.mean, matrix.depth(), 0);
  std::fill_n(scales.spread, matrix.depth(), 0);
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
  const int64_t depth = matrix.depth();
  if constexpr (kIsQuantised<Stored>) {
    thread_local Scratch<float> scratch;
    float* values = scratch.Get(depth);
    Convert(row, count, values, depth);
    const Scales scales(matrix);
    for (int64_t k = 0; k < count; k += kLanes) {
      const Vec spread = Load(scales.spread + k);
      Store(values + k, spread > 0 ? (Load(values + k) - Load(scales.mean + k)) / spread : 0);
    }
    Mix(values, depth);
    scales.column[column] = Quantise(values, depth, out, kQuantisedZero).scale;
  } else {
    Convert(row, count, out, depth);
  }
}

template <class Source, class Stored>
void PackPanel(const Source* weight, const Matrix& matrix, int64_t panel) {
  constexpr int kDepth = Product<Stored>::kDepth;
  const int64_t depth = matrix.depth();
  const int64_t stride = depth + 64 / sizeof(Stored);  // keeps the columns in different cache sets
  thread_local Scratch<Stored> scratch;
  Stored* columns = scratch.Get(kTileColumns * stride);
  for (int c = 0; c < kTileColumns; ++c) {
    const int64_t column = panel * kTileColumns + c, row = RowOf(matrix, column);
    EncodeColumn(matrix, column, weight + std::max<int64_t>(row, 0) * matrix.inputs,
                 row < 0 ? 0 : matrix.inputs, columns + c * stride);
  }
  Stored* out = Panel<Stored>(matrix, panel);
  for (int64_t k = 0; k < depth; k += kDepth) {
    for (int c = 0; c < kTileColumns; ++c, out += kDepth) {
      std::memcpy(out, columns + c * stride + k, kDepth * sizeof(Stored));
    }
  }
}

template <class Stored>
void ReadRow(const Matrix& table, int64_t row, float* out) {
  constexpr int kDepth = Product<Stored>::kDepth;
  const int64_t depth = table.depth();
  thread_local Scratch<Stored> stored_scratch;
  thread_local Scratch<float> value_scratch;
  Stored* stored = stored_scratch.Get(depth);
  float* values = value_scratch.Get(depth);

  const Stored* column = Panel<Stored>(table, row / kTileColumns) + row % kTileColumns * kDepth;
  for (int64_t k = 0; k < depth; k += kDepth) {
    std::memcpy(stored + k, column + k * kTileColumns, kDepth * sizeof(Stored));
  }
  Convert(stored, depth, values, depth);
  if constexpr (kIsQuantised<Stored>) {
    const Scales scales(table);
    for (int64_t k = 0; k < depth; ++k) values[k] -= kQuantisedZero;
    Mix(values, depth);
    for (int64_t k = 0; k < depth; ++k) {
      values[k] = scales.mean[k] + scales.spread[k] * scales.column[row] * values[k];
    }
  }
  std::copy_n(values, table.inputs, out);
}

}  // namespace

int64_t Matrix::columns() const {
  return RoundUp(gated ? 2 * RoundUp(outputs, kLanes) : outputs, kTileColumns);
}

int64_t Matrix::depth() const { return RoundUp(inputs, kMixWidth); }

void Pack(Pool& pool, const void* weight, Dtype weight_dtype, const Matrix& matrix) {
  WithFloatType(weight_dtype, [&]<class Source>(Source) {
    const auto* source = static_cast<const Source*>(weight);
    if (matrix.dtype == Dtype::kQuantised) MeasureChannels(pool, source, matrix);
    WithType(matrix.dtype, [&]<class Stored>(Stored) {
      pool.Run(matrix.columns() / kTileColumns,
               [&](int64_t panel) { PackPanel<Source, Stored>(source, matrix, panel); });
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
