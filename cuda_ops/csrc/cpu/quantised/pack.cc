// Writes a matrix in the layout of layout.h, and reads rows back out of it.

#include "quantised/codes.h"

namespace ftops::quantised {
namespace {

// Where a tile reads input k of a column, in a span or a unit of plain values.
template <class Plain>
int PlainIndex(int k, int column) {
  constexpr int kDepth = Product<Plain>::kDepth;
  return (k / kDepth * kTileColumns + column) * kDepth + k % kDepth;
}

// Copies the values of one row that lie in a span into one column of its header.
template <class T>
void PackColumn(const void* plane, int64_t row, int64_t first, int step, const Scheme& scheme,
                void* to) {
  const int64_t count = CeilDiv(scheme.columns, step);
  const int64_t begin = first / step, end = std::min(count, (first + kSpan) / step);
  for (int64_t i = begin; i < end; ++i) {
    static_cast<T*>(to)[(i - begin) * kTileColumns] = static_cast<const T*>(plane)[row * count + i];
  }
}

void PackHeader(const Planes& planes, const Layout& layout, int64_t row, int column, int64_t first,
                char* span) {
  const Scheme& scheme = layout.scheme;
  WithScaleType(scheme.scale_dtype, [&]<class Scale>(Scale) {
    char* scales = span + column * sizeof(Scale);
    PackColumn<Scale>(planes.scales, row, first, scheme.block, scheme, scales);
    if (scheme.minimums) {
      PackColumn<Scale>(planes.minimums, row, first, scheme.block, scheme,
                        scales + layout.minimums);
    }
  });
  if (scheme.factors && !scheme.nibbles) {
    PackColumn<int8_t>(planes.factors, row, first, scheme.group, scheme,
                       span + layout.factors + column);
  }
  if (scheme.offsets) {
    PackColumn<uint8_t>(planes.offsets, row, first, scheme.group, scheme,
                        span + layout.offsets + column);
  }
}

// The panel starts as zeros, which is what its padding must be.
template <class Codes>
void PackPanel(const Planes& planes, const Layout& layout, const Matrix& matrix, int64_t panel) {
  using Plain = Codes::Plain;
  constexpr int kDepth = Product<Plain>::kDepth;
  const int64_t columns = layout.scheme.columns;
  char* span = layout.Panel(matrix, panel);
  for (int64_t first = 0; first < layout.depth; first += kSpan, span += layout.span_bytes) {
    alignas(64) uint8_t codes[kSpan * kTileColumns] = {};
    const int count = std::min<int64_t>(kSpan, columns - first), whole = count / kDepth * kDepth;
    for (int c = 0; c < kTileColumns; ++c) {
      const int64_t row = RowOf(matrix, panel * kTileColumns + c);
      if (row < 0) continue;
      PackHeader(planes, layout, row, c, first, span);
      const uint8_t* from = planes.codes + row * columns + first;
      for (int k = 0; k < whole; k += kDepth) {
        std::memcpy(codes + k * kTileColumns + c * kDepth, from + k, kDepth);
      }
      for (int k = whole; k < count; ++k) codes[PlainIndex<Plain>(k, c)] = from[k];
    }
    for (int unit = 0; unit < layout.Length(first) / kUnit; ++unit) {
      PackUnit<Codes::kBits>(codes + unit * kUnit * kTileColumns,
                             span + layout.codes + unit * kUnitBytes<Codes>);
    }
  }
}

template <class Scale, class Codes>
void ReadRow(const Codes& codes, const Layout& layout, const Matrix& table, int64_t row,
             float* out) {
  using Plain = Codes::Plain;
  const Scheme& scheme = layout.scheme;
  const int column = row % kTileColumns, lane = column % kLanes, zero = scheme.zero;
  alignas(64) Plain plain[kSpan * kTileColumns] = {};
  const char* span = layout.Panel(table, row / kTileColumns);
  for (int64_t first = 0; first < scheme.columns; first += kSpan, span += layout.span_bytes) {
    UnpackUnits(codes, span + layout.codes, layout.Length(first) / kUnit, plain);
    const int count = std::min<int64_t>(kSpan, scheme.columns - first);
    for (int start = 0; start < count; start += kUnit) {
      const int block = start / scheme.block * kTileColumns + column - lane;
      const int group = start / scheme.group * kTileColumns + column - lane;
      float scale = Load(layout.Scales<Scale>(span) + block)[lane];
      float minimum = Load(layout.Minimums<Scale>(span) + block)[lane];
      layout.WithFactors(span, [&](auto factors) { scale *= factors(group)[lane]; });
      layout.WithOffsets(span, [&](auto offsets) { minimum *= offsets(group)[lane]; });
      for (int k = start; k < std::min(start + kUnit, count); ++k) {
        float value;
        if constexpr (std::same_as<Plain, Half>) {
          value = scale * (Load(plain + PlainIndex<Plain>(k, column - lane))[lane] * kFloat8Scale);
        } else {
          value = scale * (int(plain[PlainIndex<Plain>(k, column)]) - zero);
        }
        const int64_t input = scheme.order ? scheme.order[first + k] : first + k;
        if (input >= 0) out[input] = layout.subtracts() ? value - minimum : value;
      }
    }
  }
}

}  // namespace

int64_t PanelBytes(const Matrix& matrix) {
  return CountPanels(matrix) * Layout(matrix.scheme()).panel_bytes;
}

void Pack(Pool& pool, const Planes& planes, const Matrix& matrix) {
  const Layout layout(matrix.scheme());
  WithCodes(layout.scheme, [&]<class Codes>(const Codes&) {
    pool.Run(CountPanels(matrix),
             [&](int64_t panel) { PackPanel<Codes>(planes, layout, matrix, panel); });
  });
}

void Embed(Pool& pool, const Matrix& table, const int32_t* ids, int64_t tokens, float* out) {
  const Layout layout(table.scheme());
  WithCodes(layout.scheme, [&](const auto& codes) {
    WithScaleType(layout.scheme.scale_dtype, [&]<class Scale>(Scale) {
      pool.RunRows(tokens, table.inputs, [&](int64_t t) {
        ReadRow<Scale>(codes, layout, table, ids[t], out + t * table.inputs);
      });
    });
  });
}

}  // namespace ftops::quantised
