// AVX-512 with VNNI and no BF16: Intel's Cascade Lake and Ice Lake. bfloat16 is widened to float32.
#pragma once

#include "avx512.h"

namespace ftops {

// One permutation, where widening and shifting would take two turns of the units that multiply.
inline Vec Load(const Bfloat16* p) {
  const BitVec to_high_halves = BitVec{0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15} << 16;
  const __m512i values = _mm512_castsi256_si512(_mm256_loadu_epi16(p));
  return Vec(_mm512_maskz_permutexvar_epi16(0xaaaaaaaa, __m512i(to_high_halves), values));
}
inline void Store(Bfloat16* p, Vec x) {
  _mm256_storeu_epi16(p, _mm512_maskz_cvtepi32_epi16(0xffff, __m512i(RoundToBfloat16<BitVec>(x))));
}

}  // namespace ftops
