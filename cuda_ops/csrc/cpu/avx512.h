// What the two AVX-512 instruction sets share: everything but bfloat16.
#pragma once

#include <immintrin.h>

#include <cstring>

#include "types.h"

namespace ftops {

inline constexpr int kLanes = 16, kTileRows = 6, kTileVecs = 4;

using Vec = float __attribute__((vector_size(64)));
using IntVec = int32_t __attribute__((vector_size(64)));
using BitVec = uint32_t __attribute__((vector_size(64)));

inline void Pause() { _mm_pause(); }
inline Vec Fma(Vec a, Vec b, Vec c) { return _mm512_fmadd_ps(a, b, c); }
inline Vec Max(Vec a, Vec b) { return _mm512_maskz_max_ps(0xffff, a, b); }
inline Vec Min(Vec a, Vec b) { return _mm512_maskz_min_ps(0xffff, a, b); }
inline BitVec LookUp(BitVec table, BitVec bytes) {
  return BitVec(_mm512_shuffle_epi8(__m512i(table), __m512i(bytes)));
}

inline Vec Load(const Half* p) { return _mm512_maskz_cvtph_ps(0xffff, _mm256_loadu_epi16(p)); }
inline void Store(Half* p, Vec x) {
  _mm256_storeu_epi16(p, _mm512_maskz_cvtps_ph(0xffff, x, _MM_FROUND_TO_NEAREST_INT));
}

inline IntVec Widen(const int8_t* p) {
  return IntVec(_mm512_maskz_cvtepi8_epi32(0xffff, _mm_loadu_epi8(p)));
}
inline IntVec Widen(const uint8_t* p) {
  return IntVec(_mm512_maskz_cvtepu8_epi32(0xffff, _mm_loadu_epi8(p)));
}
inline BitVec WidenToWords(const int8_t* p) {
  return BitVec(_mm512_cvtepi8_epi16(_mm256_loadu_epi8(p)));
}

// The operands of the dot-product instructions: each lane holds four bytes' worth of one column.
template <class Element>
struct PackedLanes {
  using Input = Element;
  static constexpr int kDepth = 4 / sizeof(Element);

  static __m512i Columns(const void* p) { return _mm512_loadu_si512(p); }
  static __m512i Broadcast(const Input* p) {
    int32_t lane;
    std::memcpy(&lane, p, sizeof lane);
    return _mm512_set1_epi32(lane);
  }
};

template <>
struct Product<Int8> : PackedLanes<int8_t> {
  using Sum = IntVec;
  static Sum Add(Sum sum, __m512i columns, __m512i input) {
    // With the intrinsic, GCC copies every sum to another register and back. Were it not
    // volatile, GCC would move a tile's products past its hints, which would then come in bursts.
    asm volatile("vpdpbusd %2, %1, %0" : "+v"(sum) : "v"(columns), "v"(input));
    return sum;
  }
};

using Narrow = Int8;

}  // namespace ftops
