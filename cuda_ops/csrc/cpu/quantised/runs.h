// A run is the 16 or 32 inputs whose products a tile sums before it applies any scale. The runs of
// a block are then added up, each times its group's factor, and the block's scale comes last.
#pragma once

#include "quantised/codes.h"

namespace ftops::quantised {

// How a kernel is specialised. The first suits any scheme, and the others save work where they
// apply.
struct Shape {
  int run;
  bool starts = true;     // T[code] differs from the plain code, so a sum starts at the difference
  bool is_block = false;  // a run is a whole block, and has no factor
};

// What is taken from the plain codes before they are summed. Codes of five or six bits that count
// from 0 would overflow a 16-bit sum, so their middle is taken, and the minimums make up for it.
constexpr bool IsCentred(int bits) { return bits == 5 || bits == 6; }
inline int Centre(const Scheme& scheme) {
  return IsCentred(scheme.bits) ? 1 << (scheme.bits - 1) : scheme.zero;
}

// Calls f.operator()<shape>().
template <class Codes, class F>
void WithShape(const Scheme& scheme, F f) {
  constexpr bool kHasLongRuns = Codes::kBits == 4 || Codes::kBits == 5 || Codes::kBits == 8;
  if constexpr (kHasLongRuns) {
    if (scheme.block == 32 && !scheme.factors && scheme.group == 32) {
      return f.template operator()<Shape{.run = 32, .is_block = true}>();
    }
    if constexpr (std::same_as<Codes, Integers<4, Narrow>>) {
      if (scheme.group >= 32 && scheme.zero == 0) {
        return f.template operator()<Shape{.run = 32, .starts = false}>();
      }
    }
    if (scheme.group >= 32) return f.template operator()<Shape{.run = 32}>();
  }
  f.template operator()<Shape{.run = 16}>();
}

// The arithmetic on a run's sums, which are 32 bits wide, or on AVX2 may be two halves of 16.
template <class Plain>
struct Runs {
  using P = Product<Plain>;
  using Sum = P::Sum;
  static constexpr bool kHalves = sizeof(Sum{}[0]) == 2;
  using Weighted = std::conditional_t<kHalves, IntVec, Vec>;  // a factor, or a sum times one
  using Start = std::conditional_t<std::same_as<Sum, Vec>, float, int32_t>;

  // From the parts that are due to the first two of every four inputs, and to the other two.
  static Start StartOf(int32_t low, int32_t high) {
    return kHalves ? Start(uint32_t(high) << 16 | uint16_t(low)) : Start(low + high);
  }
  static Sum Begin(Start start) {
    return Sum(FromLanes([start](int) { return start; }));
  }
  static Weighted Factor(IntVec factor) {
    if constexpr (kHalves) {
      return P::InBothHalves(factor);
    } else {
      return ToFloats(factor);
    }
  }
  static Weighted Add(Weighted total, Sum sum, Weighted factor) {
    if constexpr (kHalves) {
      return total + P::Join(sum, factor);
    } else {
      return Fma(ToFloats(sum), factor, total);
    }
  }
  static Vec Value(Sum sum) {
    if constexpr (kHalves) {
      return ToFloats(P::Join(sum, IntVec{} + 0x00010001));
    } else {
      return ToFloats(sum);
    }
  }
};

}  // namespace ftops::quantised
