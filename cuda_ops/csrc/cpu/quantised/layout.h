// The layout of a quantised matrix, which stands for
//
//   W[n][k] = scale[n][b] * factor[n][g] * T[code[n][k]] - minimum[n][b] * offset[n][g]
//
// where input k lies in block b and group g: see ftcluster.formats.Scheme. Columns and panels are
// those of matrix.h. A panel is a list of spans of kSpan inputs, of which the last may be shorter:
//
//   span     header, then a unit for each kUnit inputs
//   header   scales and minimums, each [blocks][columns]; factors and offsets, each
//   [groups][columns] unit     its codes, in as many bits as they have: see codes.h
#pragma once

#include "matrix.h"

namespace ftops::quantised {

inline constexpr int kSpan = 256, kUnit = 16;
inline constexpr int kLongestRun = 32;  // the depth is a multiple of this

struct Layout {
  explicit Layout(const Scheme& scheme)
      : scheme(scheme),
        depth(RoundUp(scheme.columns, kLongestRun)),
        unit_bytes(kUnit * kTileColumns * scheme.bits / 8),
        scale_bytes(scheme.scale_dtype == Dtype::kFloat32 ? 4 : 2) {
    const int per_block = kSpan / scheme.block * kTileColumns * scale_bytes;
    const int per_group = kSpan / scheme.group * kTileColumns;
    minimums = scheme.minimums ? per_block : 0;  // with none, the offsets count in scales
    factors = minimums + per_block;
    offsets = factors + (scheme.factors && !scheme.nibbles ? per_group : 0);
    codes = RoundUp(offsets + (scheme.offsets ? per_group : 0), sizeof(Vec));
    span_bytes = codes + kSpan / kUnit * unit_bytes;
    panel_bytes = CeilDiv(depth, kSpan) * codes + depth / kUnit * unit_bytes;
  }

  char* Panel(const Matrix& matrix, int64_t panel) const {
    return static_cast<char*>(matrix.panels) + panel * panel_bytes;
  }
  // The inputs of the span that starts at input k.
  int Length(int64_t k) const { return std::min<int64_t>(kSpan, depth - k); }
  bool subtracts() const { return scheme.minimums || scheme.offsets; }

  // These read a vector of a span's header. `at` is (block or group) * kTileColumns + column.
  template <class Scale>
  Vec Scales(const char* span, int at) const {
    return Load(reinterpret_cast<const Scale*>(span) + at);
  }
  template <class Scale>
  Vec Minimums(const char* span, int at) const {
    return Scales<Scale>(span + minimums, at);
  }
  IntVec Factors(const char* span, int at) const {
    if (!scheme.factors) return IntVec{} + 1;
    const IntVec values = Widen(reinterpret_cast<const int8_t*>(span + factors) + at);
    return scheme.nibbles ? values & 15 : values;
  }
  IntVec Offsets(const char* span, int at) const {
    if (!scheme.offsets) return IntVec{} + 1;
    const IntVec values = Widen(reinterpret_cast<const uint8_t*>(span + offsets) + at);
    return scheme.nibbles ? values >> 4 : values;
  }

  const Scheme scheme;
  const int64_t depth;
  const int unit_bytes, scale_bytes;
  int minimums, factors, offsets, codes;  // where they start in a span
  int64_t span_bytes, panel_bytes;
};

}  // namespace ftops::quantised
