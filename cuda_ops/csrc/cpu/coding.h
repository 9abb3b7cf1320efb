// bfloat16 weights in 12 bits each, with nothing lost. Decoding a token is bound by memory, so a
// quarter fewer bytes are a third more tokens.
//
// All but about one in 10,000 of a trained matrix's weights have one of 16 neighbouring exponents.
// Less the lowest of those, the `base`, a weight has four bits to spare:
//
//   sign | 4 spare bits | 4 bits of exponent | 7 of mantissa
//
// So in a unit of four vectors, the spare bits of three hold the fourth. A unit with any other
// exponent in it stays as it is, and the matrix's index marks it as plain.
#pragma once

#include "vec.h"

namespace ftops {

using Words = uint16_t __attribute__((vector_size(sizeof(Vec)), may_alias));

inline constexpr int kUnitVecs = 4, kCodedVecs = 3;
inline constexpr int kMantissaBits = 7, kCodedExponents = 16;

inline bool CanEncode(const Words* unit, uint16_t base) {
  Words offsets = {};
  for (int v = 0; v < kUnitVecs; ++v) offsets |= (unit[v] & 0x7fff) - base;
  uint16_t any = 0;
  for (int lane = 0; lane < 2 * kLanes; ++lane) any |= offsets[lane];
  return any < kCodedExponents << kMantissaBits;
}

// Moves the spare bits of three vectors to where a weight has its bits: a's to the sign and bits 0
// to 2, b's to bits 3 to 6, and c's to bits 7 to 10. The other bits come along, which saves masking
// them, and Encode allows for that.
inline Words Fold(Words a, Words b, Words c) {
  return Words((BitVec(a) >> 12 | BitVec(a) << 20) ^ BitVec(b) >> 8 ^ BitVec(c) >> 4);
}

inline void Encode(const Words* unit, uint16_t base, Words* coded) {
  const Words a = unit[0] - base, b = unit[1] - base, c = unit[2] - base;
  const Words flips = Fold(a, b, c) ^ (unit[3] - base);
  const auto ends = BitVec(flips & 0x8007);
  coded[0] = a | Words(ends << 12 | ends >> 20);
  coded[1] = b | (flips & 0x0078) << 8;
  coded[2] = c | (flips & 0x0780) << 4;
}

inline void Decode(const Words* coded, uint16_t base, Words* unit) {
  const auto weights = [&](Words words) { return (words & 0x87ff) + base; };
  for (int v = 0; v < kCodedVecs; ++v) unit[v] = weights(coded[v]);
  unit[3] = weights(Fold(coded[0], coded[1], coded[2]));
}

}  // namespace ftops
