// Stands in for the compiler's header, so that the AVX-512 kernels' source runs on any CPU. Each
// function does what Intel's Intrinsics Guide says, one element at a time.

#pragma once

#include <array>
#include <bit>
#include <cmath>
#include <cstdint>
#include <cstring>

using __m128i = long long __attribute__((vector_size(16)));
using __m256i = long long __attribute__((vector_size(32)));
using __m512i = long long __attribute__((vector_size(64)));
using __m512 = float __attribute__((vector_size(64)));
using __m512bh = short __attribute__((vector_size(64)));

namespace emulator {

template <class Element, class Vector>
auto As(Vector vector) {
  return std::bit_cast<std::array<Element, sizeof(Vector) / sizeof(Element)>>(vector);
}

// The vector whose element i is f(i), or 0 where the mask lacks bit i.
template <class Vector, class Element, class F>
Vector Make(uint64_t mask, F f) {
  std::array<Element, sizeof(Vector) / sizeof(Element)> elements;
  for (size_t i = 0; i < elements.size(); ++i)
    elements[i] = mask >> i & 1 ? Element(f(i)) : Element();
  return std::bit_cast<Vector>(elements);
}

template <class To, class Wide, class From, class Vector>
To Convert(uint64_t mask, Vector vector) {
  return Make<To, Wide>(mask, [from = As<From>(vector)](int i) { return from[i]; });
}

template <class Vector>
Vector Load(const void* p) {
  Vector vector;
  std::memcpy(&vector, p, sizeof vector);
  return vector;
}

// The BF16 instructions take subnormal values for zeros.
inline float Flushed(float x) {
  return std::fpclassify(x) == FP_SUBNORMAL ? std::copysign(0.0f, x) : x;
}
inline float FromBfloat16(short bits) {
  return Flushed(std::bit_cast<float>(uint32_t(bits) << 16));
}

constexpr uint64_t kAll = ~uint64_t{0};

}  // namespace emulator

#define INSTRUCTION [[gnu::noinline]] inline

constexpr int _MM_FROUND_TO_NEAREST_INT = 0;

inline void _mm_pause() {}
inline __m128i _mm_loadu_epi8(const void* p) { return emulator::Load<__m128i>(p); }
inline __m256i _mm256_loadu_epi8(const void* p) { return emulator::Load<__m256i>(p); }
inline __m256i _mm256_loadu_epi16(const void* p) { return emulator::Load<__m256i>(p); }
inline __m512i _mm512_loadu_si512(const void* p) { return emulator::Load<__m512i>(p); }
inline void _mm256_storeu_epi16(void* p, __m256i a) { std::memcpy(p, &a, sizeof a); }

// The upper half is undefined.
inline __m512i _mm512_castsi256_si512(__m256i a) {
  return __m512i{a[0], a[1], a[2], a[3], -1, -1, -1, -1};
}

INSTRUCTION __m512i _mm512_set1_epi32(int a) {
  return emulator::Make<__m512i, int32_t>(emulator::kAll, [&](int) { return a; });
}
INSTRUCTION __m512 _mm512_fmadd_ps(__m512 a, __m512 b, __m512 c) {
  return emulator::Make<__m512, float>(emulator::kAll,
                                       [&](int i) { return std::fma(a[i], b[i], c[i]); });
}
INSTRUCTION __m512 _mm512_maskz_max_ps(uint16_t mask, __m512 a, __m512 b) {
  return emulator::Make<__m512, float>(mask, [&](int i) { return a[i] > b[i] ? a[i] : b[i]; });
}
INSTRUCTION __m512 _mm512_maskz_min_ps(uint16_t mask, __m512 a, __m512 b) {
  return emulator::Make<__m512, float>(mask, [&](int i) { return a[i] < b[i] ? a[i] : b[i]; });
}

INSTRUCTION __m512i _mm512_shuffle_epi8(__m512i a, __m512i b) {
  const auto from = emulator::As<uint8_t>(a), places = emulator::As<uint8_t>(b);
  return emulator::Make<__m512i, uint8_t>(emulator::kAll, [&](int i) {
    return places[i] & 128 ? 0 : from[i / 16 * 16 + places[i] % 16];
  });
}
INSTRUCTION __m512i _mm512_maskz_permutexvar_epi16(uint32_t mask, __m512i index, __m512i a) {
  const auto from = emulator::As<uint16_t>(a), places = emulator::As<uint16_t>(index);
  return emulator::Make<__m512i, uint16_t>(mask, [&](int i) { return from[places[i] % 32]; });
}

INSTRUCTION __m512i _mm512_cvtepi8_epi16(__m256i a) {
  return emulator::Convert<__m512i, int16_t, int8_t>(emulator::kAll, a);
}
INSTRUCTION __m512i _mm512_maskz_cvtepi8_epi32(uint16_t mask, __m128i a) {
  return emulator::Convert<__m512i, int32_t, int8_t>(mask, a);
}
INSTRUCTION __m512i _mm512_maskz_cvtepu8_epi32(uint16_t mask, __m128i a) {
  return emulator::Convert<__m512i, int32_t, uint8_t>(mask, a);
}
INSTRUCTION __m512i _mm512_maskz_cvtepu16_epi32(uint16_t mask, __m256i a) {
  return emulator::Convert<__m512i, int32_t, uint16_t>(mask, a);
}
INSTRUCTION __m256i _mm512_maskz_cvtepi32_epi16(uint16_t mask, __m512i a) {
  return emulator::Convert<__m256i, uint16_t, uint32_t>(mask, a);
}
INSTRUCTION __m512 _mm512_maskz_cvtph_ps(uint16_t mask, __m256i a) {
  return emulator::Convert<__m512, float, _Float16>(mask, a);
}
INSTRUCTION __m256i _mm512_maskz_cvtps_ph(uint16_t mask, __m512 a, int) {
  return emulator::Convert<__m256i, _Float16, float>(mask, a);
}
INSTRUCTION __m256i _mm512_cvtneps_pbh(__m512 a) {
  return emulator::Make<__m256i, uint16_t>(emulator::kAll, [&](int i) {
    const auto bits = std::bit_cast<uint32_t>(emulator::Flushed(a[i]));
    return std::isnan(a[i]) ? bits >> 16 | 0x40 : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
  });
}

INSTRUCTION __m512 _mm512_dpbf16_ps(__m512 sum, __m512bh a, __m512bh b) {
  using emulator::Flushed, emulator::FromBfloat16;
  return emulator::Make<__m512, float>(emulator::kAll, [&](int i) {
    float total = Flushed(sum[i]);
    for (const int j : {2 * i + 1, 2 * i})
      total = Flushed(std::fma(FromBfloat16(a[j]), FromBfloat16(b[j]), total));
    return total;
  });
}
INSTRUCTION __m512i _mm512_dpbusd_epi32(__m512i sum, __m512i a, __m512i b) {
  const auto sums = emulator::As<int32_t>(sum);
  const auto left = emulator::As<uint8_t>(a);
  const auto right = emulator::As<int8_t>(b);
  return emulator::Make<__m512i, int32_t>(emulator::kAll, [&](int i) {
    int32_t total = sums[i];
    for (int j = 4 * i; j < 4 * i + 4; ++j) total += left[j] * right[j];
    return total;
  });
}
