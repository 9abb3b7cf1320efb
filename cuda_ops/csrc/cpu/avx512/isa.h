// AVX-512 with BF16 and VNNI: AMD from Zen 4, Intel from Sapphire Rapids.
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

inline Vec Load(const Bfloat16* p) {
  return Vec(BitVec(_mm512_maskz_cvtepu16_epi32(0xffff, _mm256_loadu_epi16(p))) << 16);
}
inline Vec Load(const Half* p) { return _mm512_maskz_cvtph_ps(0xffff, _mm256_loadu_epi16(p)); }
inline void Store(Bfloat16* p, Vec x) { _mm256_storeu_epi16(p, __m256i(_mm512_cvtneps_pbh(x))); }
inline void Store(Half* p, Vec x) {
  _mm256_storeu_epi16(p, _mm512_maskz_cvtps_ph(0xffff, x, _MM_FROUND_TO_NEAREST_INT));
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
struct Product<Bfloat16> : PackedLanes<Bfloat16> {
  using Sum = Vec;
  static Sum Add(Sum sum, __m512i columns, __m512i input) {
    return _mm512_dpbf16_ps(sum, __m512bh(columns), __m512bh(input));
  }
};

template <>
struct Product<Quantised> : PackedLanes<int8_t> {
  using Sum = IntVec;
  static Sum Add(Sum sum, __m512i columns, __m512i input) {
    // With the intrinsic, GCC copies every sum to another register and back.
    asm("vpdpbusd %2, %1, %0" : "+v"(sum) : "v"(columns), "v"(input));
    return sum;
  }
};

}  // namespace ftops
