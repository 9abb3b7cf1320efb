// AVX-512 with BF16 and VNNI: AMD from Zen 4, Intel from Sapphire Rapids.
#pragma once

#include "avx512.h"

namespace ftops {

inline Vec Load(const Bfloat16* p) {
  return Vec(BitVec(_mm512_maskz_cvtepu16_epi32(0xffff, _mm256_loadu_epi16(p))) << 16);
}
inline void Store(Bfloat16* p, Vec x) { _mm256_storeu_epi16(p, __m256i(_mm512_cvtneps_pbh(x))); }

template <>
struct Product<Bfloat16> : PackedLanes<Bfloat16> {
  using Sum = Vec;
  static Sum Add(Sum sum, __m512i columns, __m512i input) {
    return _mm512_dpbf16_ps(sum, __m512bh(columns), __m512bh(input));
  }
};

}  // namespace ftops
