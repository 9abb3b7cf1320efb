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
    WithScaleType(scheme.scale_dtype, [&]<class Scale>(Scale) {
      Each(blocks,
           [&](int i, int v, int at) { scales[i][v] = Load(layout.Scales<Scale>(span) + at); });
      if (!layout.subtracts()) return;
      const Scale* stored = layout.Minimums<Scale>(span);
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

  static constexpr int kMost = kSpan / kUnit;
  Vec scales[kMost][kTileVecs];                     // of each block
  Runs<Plain>::Weighted factors[kMost][kTileVecs];  // of each run
  Vec minimums[kMost][kTileVecs];                   // of each group, times its offset

 private:
  // Calls f(i, vector, its place in a stored plane).
  template <class F>
  static void Each(int count, F f) {
#pragma GCC unroll 2
    for (int i = 0; i < count; ++i) {
      Unroll<kTileVecs>([&](int v) { f(i, v, i * kTileColumns + v * kLanes); });
    }
  }
};

}  // namespace ftops::quantised
