// AVX2 with FMA and F16C: AMD from Zen, Intel from Haswell.
#pragma once

#include <immintrin.h>

#include <cstring>

#include "types.h"

namespace ftops {

inline constexpr int kLanes = 8, kTileRows = 6, kTileVecs = 2;

using Vec = float __attribute__((vector_size(32)));
using IntVec = int32_t __attribute__((vector_size(32)));
using BitVec = uint32_t __attribute__((vector_size(32)));

inline void Pause() { _mm_pause(); }
inline Vec Fma(Vec a, Vec b, Vec c) {
  // With the intrinsic, GCC moves a tile's sums from register to register, and some to the stack.
  asm("vfmadd231ps %2, %1, %0" : "+x"(c) : "x"(b), "xm"(a));
  return c;
}
inline Vec Max(Vec a, Vec b) { return _mm256_max_ps(a, b); }
inline Vec Min(Vec a, Vec b) { return _mm256_min_ps(a, b); }
inline BitVec LookUp(BitVec table, BitVec bytes) {
  return BitVec(_mm256_shuffle_epi8(__m256i(table), __m256i(bytes)));
}

inline __m128i Load128(const void* p) { return _mm_loadu_si128(static_cast<const __m128i*>(p)); }
inline void Store128(void* p, __m128i x) { _mm_storeu_si128(static_cast<__m128i*>(p), x); }

// One shuffle, where widening and shifting would take two turns of a unit that also multiplies.
inline Vec Load(const Bfloat16* p) {
  const BitVec to_high_halves = 0x0100ffff + 0x02020000 * BitVec{0, 1, 2, 3, 4, 5, 6, 7};
  return Vec(_mm256_shuffle_epi8(_mm256_broadcastsi128_si256(Load128(p)), __m256i(to_high_halves)));
}
inline Vec Load(const Half* p) { return _mm256_cvtph_ps(Load128(p)); }
inline void Store(Bfloat16* p, Vec x) {
  const auto bits = __m256i(RoundToBfloat16<BitVec>(x));
  Store128(p, _mm_packus_epi32(_mm256_castsi256_si128(bits), _mm256_extracti128_si256(bits, 1)));
}
inline void Store(Half* p, Vec x) { Store128(p, _mm256_cvtps_ph(x, _MM_FROUND_TO_NEAREST_INT)); }

inline void Store(int8_t* p, Vec x) {  // GCC narrows lane by lane
  const __m256i all = _mm256_cvttps_epi32(x);
  const __m128i words =
      _mm_packs_epi32(_mm256_castsi256_si128(all), _mm256_extracti128_si256(all, 1));
  _mm_storeu_si64(p, _mm_packs_epi16(words, words));
}

inline IntVec Widen(const int8_t* p) { return IntVec(_mm256_cvtepi8_epi32(_mm_loadu_si64(p))); }
inline IntVec Widen(const uint8_t* p) { return IntVec(_mm256_cvtepu8_epi32(_mm_loadu_si64(p))); }
inline BitVec WidenToWords(const int8_t* p) { return BitVec(_mm256_cvtepi8_epi16(Load128(p))); }

inline __m256i BroadcastLane(const void* p) {
  int32_t lane;
  std::memcpy(&lane, p, sizeof lane);
  return _mm256_set1_epi32(lane);
}

// Multiplies 16-bit pairs, because AVX2's product of bytes saturates.
template <>
struct Product<Int8> {
  using Input = int16_t;
  using Sum = IntVec;
  static constexpr int kDepth = 2;

  static __m256i Columns(const Int8* p) { return _mm256_cvtepu8_epi16(Load128(p)); }
  static __m256i Broadcast(const Input* p) { return BroadcastLane(p); }
  static Sum Add(Sum sum, __m256i columns, __m256i input) {
    sum += Sum(_mm256_madd_epi16(columns, input));
    asm("" : "+x"(sum));  // or GCC puts the additions off, and keeps the products on the stack
    return sum;
  }
};

// Codes of up to six bits are too small to saturate it, so they get twice the products at a time.
// Each lane holds two 16-bit sums, which may wrap around on the way as long as they end in range.
enum class Narrow : uint8_t {};

template <>
struct Product<Narrow> {
  using Input = int8_t;
  using Sum = uint16_t __attribute__((vector_size(32)));
  static constexpr int kDepth = 4;

  static __m256i Columns(const Narrow* p) { return *reinterpret_cast<const __m256i_u*>(p); }
  static __m256i Broadcast(const Input* p) { return BroadcastLane(p); }
  static Sum Add(Sum sum, __m256i columns, __m256i input) {
    sum += Sum(_mm256_maddubs_epi16(columns, input));
    asm("" : "+x"(sum));
    return sum;
  }
  static IntVec InBothHalves(IntVec values) {
    const BitVec low_twice = 0x01000100 + 0x04040404 * BitVec{0, 1, 2, 3, 0, 1, 2, 3};
    return IntVec(LookUp(BitVec(values), low_twice));
  }
  // Each lane's two sums, times the two halves of `factors`, added up.
  static IntVec Join(Sum sum, IntVec factors) {
    return IntVec(_mm256_madd_epi16(__m256i(sum), __m256i(factors)));
  }
};

}  // namespace ftops
