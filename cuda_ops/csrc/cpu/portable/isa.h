// Any 64-bit CPU, through the compiler's generic vectors: NEON on aarch64, SSE2 on x86-64.
#pragma once

#include <cmath>
#include <cstring>

#include "types.h"

namespace ftops {

inline constexpr int kLanes = 4, kTileRows = 4, kTileVecs = 4;

using Vec = float __attribute__((vector_size(16)));
using IntVec = int32_t __attribute__((vector_size(16)));
using BitVec = uint32_t __attribute__((vector_size(16)));
using WordVec = uint16_t __attribute__((vector_size(8)));

inline void Pause() {}

inline Vec Fma(Vec a, Vec b, Vec c) {
#ifdef FP_FAST_FMAF
  for (int i = 0; i < kLanes; ++i) c[i] = std::fma(a[i], b[i], c[i]);
  return c;
#else
  return a * b + c;
#endif
}

// Both give b where either is NaN, on every instruction set.
inline Vec Max(Vec a, Vec b) { return a > b ? a : b; }
inline Vec Min(Vec a, Vec b) { return a < b ? a : b; }

// Replaces each byte, which is below 16, by that byte of the table. Wider vectors repeat the table.
inline BitVec LookUp(BitVec table, BitVec bytes) {
  using Bytes = uint8_t __attribute__((vector_size(16)));
  return BitVec(__builtin_shuffle(Bytes(table), Bytes(bytes)));
}

// From kLanes bytes, and from twice as many.
template <class Byte>
IntVec Widen(const Byte* p) {
  return IntVec{p[0], p[1], p[2], p[3]};
}
inline BitVec WidenToWords(const int8_t* p) {
  using Shorts = int16_t __attribute__((vector_size(16)));
  return BitVec(Shorts{p[0], p[1], p[2], p[3], p[4], p[5], p[6], p[7]});
}

// What holds a code of up to six bits. An instruction set may have a faster product for those.
using Narrow = Int8;

inline BitVec LoadWords(const void* p) {
  WordVec words;
  std::memcpy(&words, p, sizeof words);
  return __builtin_convertvector(words, BitVec);
}

inline void StoreWords(void* p, BitVec bits) {
  const auto words = __builtin_convertvector(bits, WordVec);
  std::memcpy(p, &words, sizeof words);
}

inline Vec Load(const Bfloat16* p) { return Vec(LoadWords(p) << 16); }
inline void Store(Bfloat16* p, Vec x) { StoreWords(p, RoundToBfloat16<BitVec>(x)); }

// A half's exponent is biased by 15 and a float's by 127.
inline constexpr uint32_t kRebias = (127 - 15) << 23;

inline Vec Load(const Half* p) {
  const BitVec bits = LoadWords(p), magnitude = bits & 0x7fff;
  const BitVec normal = (magnitude << 13) + kRebias;
  const auto subnormal = BitVec(__builtin_convertvector(IntVec(magnitude), Vec) * 0x1p-24f);
  const BitVec finite = magnitude < 0x400 ? subnormal : normal;
  return Vec((magnitude < 0x7c00 ? finite : normal + kRebias) | (bits & 0x8000) << 16);
}

inline void Store(Half* p, Vec x) {
  const BitVec magnitude = BitVec(x) & 0x7fffffff;
  const Vec size = Vec(magnitude);
  const BitVec normal = (magnitude - kRebias + 0xfff + (magnitude >> 13 & 1)) >> 13;
  // Floats just above 0.5 are 2^-24 apart, as subnormal halves are, so the sum does the rounding.
  const BitVec subnormal = BitVec(size + 0.5f) & 0x7ff;
  const BitVec rounded = size < 0x1p-14f ? subnormal : size < 0x1p16f ? normal : 0x7c00;
  StoreWords(p, (x == x ? rounded : 0x7e00) | (BitVec(x) >> 16 & 0x8000));
}

}  // namespace ftops
