// The layout of a quantised matrix, which stands for
//
//   W[n][k] = scale[n][b] * factor[n][g] * T[code[n][k]] - minimum[n][b] * offset[n][g]
//
// where input k lies in block b and group g: see ftcluster.formats.Scheme. Columns and panels are
// those of matrix.h. A panel is a list of spans of kSpan inputs, of which the last may be shorter:
//
//   span     header, then a unit for each kUnit inputs
//   header   scales and minimums, each [blocks][columns], then
//            factors and offsets, each [groups][columns]
//   unit     its codes, in as many bits as they have: see codes.h
#pragma once

#include "matrix.h"

namespace ftops::quantised {

inline constexpr int kSpan = 256, kUnit = 16;
inline constexpr int kLongestRun = 32;  // the depth is a multiple of this

using ftops::Load;

inline Vec Load(const Exponent* p) {
  const IntVec e = Widen(reinterpret_cast<const uint8_t*>(p));
  return Vec(e < 2 ? (e + 1) << 21 : (e - 1) << 23);  // the first two are subnormal
}

struct Layout {
  explicit Layout(const Scheme& scheme)
      : scheme(scheme),
        depth(RoundUp(scheme.columns, kLongestRun)),
        blocks(kSpan / scheme.block),
        groups(kSpan / scheme.group) {
    int block_plane = blocks * kTileColumns;
    WithScaleType(scheme.scale_dtype, [&](auto scale) { block_plane *= sizeof scale; });
    const int group_plane = groups * kTileColumns;
    minimums = scheme.minimums ? block_plane : 0;  // with none, the offsets count in scales
    factors = minimums + block_plane;
    offsets = factors + (scheme.factors && !scheme.nibbles ? group_plane : 0);
    codes = RoundUp(offsets + (scheme.offsets ? group_plane : 0), sizeof(Vec));
    span_bytes = codes + kSpan * kTileColumns * scheme.bits / 8;
    panel_bytes = CeilDiv(depth, kSpan) * codes + depth * kTileColumns * scheme.bits / 8;
  }

  char* Panel(const Matrix& matrix, int64_t panel) const {
    return static_cast<char*>(matrix.panels) + panel * panel_bytes;
  }
  // The inputs of the span that starts at input k.
  int Length(int64_t k) const { return std::min<int64_t>(kSpan, depth - k); }
  bool subtracts() const { return scheme.minimums || scheme.offsets; }

  template <class Scale>
  const Scale* Scales(const char* span) const {
    return reinterpret_cast<const Scale*>(span);
  }
  template <class Scale>
  const Scale* Minimums(const char* span) const {
    return Scales<Scale>(span + minimums);
  }
  // These call f with a function from a place in the plane to the vector that starts there.
  template <class F>
  void WithFactors(const char* span, F f) const {
    const auto* plane = reinterpret_cast<const int8_t*>(span + factors);
    if (!scheme.factors) return f([](int) { return IntVec{} + 1; });
    if (scheme.nibbles) return f([plane](int at) { return Widen(plane + at) & 15; });
    f([plane](int at) { return Widen(plane + at); });
  }
  template <class F>
  void WithOffsets(const char* span, F f) const {
    const auto* plane = reinterpret_cast<const uint8_t*>(span + offsets);
    if (!scheme.offsets) return f([](int) { return IntVec{} + 1; });
    if (scheme.nibbles) return f([plane](int at) { return Widen(plane + at) >> 4; });
    f([plane](int at) { return Widen(plane + at); });
  }

  const Scheme scheme;
  const int64_t depth;
  const int blocks, groups;               // of a span
  int minimums, factors, offsets, codes;  // where they start in it
  int64_t span_bytes, panel_bytes;
};

}  // namespace ftops::quantised
