// A span's header, as vectors that are ready to multiply.
#pragma once

#include "quantised/runs.h"

namespace ftops::quantised {

template <class Plain>
class Header {
 public:
  // Any length of span is read as a whole one, whose header it has.
  template <Shape kShape>
  [[gnu::noinline, gnu::flatten]] void Read(const Layout& layout, const char* span) {
    const Scheme& scheme = layout.scheme;
    const int blocks = layout.blocks, groups = layout.groups;
    const int per_block = std::countr_zero(unsigned(groups)) - std::countr_zero(unsigned(blocks));
    WithScaleType(scheme.scale_dtype, [&]<class Stored>(Stored) {
      Each(blocks,
           [&](int i, int v, int at) { scales[i][v] = Load(layout.Scales<Stored>(span) + at); });
      if (!layout.subtracts()) return;
      const Stored* stored = layout.Minimums<Stored>(span);
      layout.WithOffsets(span, [&](auto offsets) {
        Each(groups, [&](int i, int v, int at) {
          const Vec minimum = Load(stored + (i >> per_block) * kTileColumns + v * kLanes);
          minimums[i][v] = minimum * ToFloats(offsets(at));
        });
      });
    });

    layout.WithFactors(span, [&](auto stored) {
      if constexpr (!kShape.is_block) {
        constexpr int kRuns = kSpan / kShape.run;
        const int per_group =
            std::countr_zero(unsigned(kRuns)) - std::countr_zero(unsigned(groups));
        Each(kRuns, [&](int i, int v, int) {
          factors[i][v] = Runs<Plain>::Factor(stored((i >> per_group) * kTileColumns + v * kLanes));
        });
      }
      if (const float moved = Centre(scheme) - scheme.zero) {
        Each(groups, [&](int i, int v, int at) {
          minimums[i][v] -= scales[i >> per_block][v] * ToFloats(stored(at)) * moved;
        });
      }
    });
  }

  Vec Scale(int64_t block, int v) const { return scales[block][v]; }
  auto Factor(int64_t run, int v) const { return factors[run][v]; }
  Vec Minimum(int64_t group, int v) const { return minimums[group][v]; }  // times its offset

 private:
  static constexpr int kMost = kSpan / kUnit;
  Vec scales[kMost][kTileVecs];
  Runs<Plain>::Weighted factors[kMost][kTileVecs];
  Vec minimums[kMost][kTileVecs];

  // Calls f(i, vector, its place in a stored plane).
  template <class F>
  static void Each(int count, F f) {
#pragma GCC unroll 2
    for (int i = 0; i < count; ++i) {
      Unroll<kTileVecs>([&](int v) { f(i, v, i * kTileColumns + v * kLanes); });
    }
  }
};

// The same values, worked out where they are used. That suits a lone tile, which uses each once,
// and the commonest formats, in which a span is one block and a run is one group.
template <class Codes, class Plain = Codes::Plain>
class StoredHeader {
 public:
  static bool Suits(const Scheme& scheme, Shape shape) {
    const bool nests = scheme.block == kSpan && scheme.group == shape.run;
    const bool has_bytes = scheme.factors && !scheme.nibbles && scheme.minimums == scheme.offsets;
    return nests && has_bytes && (scheme.minimums || Centre(scheme) == scheme.zero);
  }

  StoredHeader(const Layout& layout, const char* span)
      : factors_(reinterpret_cast<const int8_t*>(span + layout.factors)),
        offsets_(reinterpret_cast<const uint8_t*>(span + layout.offsets)),
        moved_(Centre(layout.scheme) - layout.scheme.zero) {
    WithScaleType(layout.scheme.scale_dtype, [&]<class Stored>(Stored) {
      Unroll<kTileVecs>([&](int v) {
        scales_[v] = Load(layout.Scales<Stored>(span) + v * kLanes);
        minimums_[v] = Load(layout.Minimums<Stored>(span) + v * kLanes);
      });
    });
  }

  Vec Scale(int64_t, int v) const { return scales_[v]; }
  auto Factor(int64_t run, int v) const { return Runs<Plain>::Factor(At(factors_, run, v)); }
  Vec Minimum(int64_t group, int v) const {
    const Vec minimum = minimums_[v] * ToFloats(At(offsets_, group, v));
    if constexpr (!IsCentred(Codes::kBits)) return minimum;
    return minimum - scales_[v] * ToFloats(At(factors_, group, v)) * moved_;
  }

 private:
  static IntVec At(const auto* plane, int64_t group, int v) {
    return Widen(plane + group * kTileColumns + v * kLanes);
  }

  const int8_t* factors_;
  const uint8_t* offsets_;
  const float moved_;
  Vec scales_[kTileVecs], minimums_[kTileVecs];
};

}  // namespace ftops::quantised
