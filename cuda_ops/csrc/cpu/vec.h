// The vector type that the kernels are written over. Arithmetic, comparisons and ?: work on it
// lane by lane. The isa.h on the include path gives its width, and what the language cannot say.
#pragma once

#include <algorithm>
#include <concepts>
#include <cstring>
#include <limits>
#include <numbers>
#include <utility>

#include "isa.h"

namespace ftops {

inline constexpr float kInfinity = std::numeric_limits<float>::infinity();
inline constexpr float kLog2E = std::numbers::log2e_v<float>;

// The vector whose lane i is f(i).
template <class F>
auto FromLanes(F f) {
  using Result = std::conditional_t<std::integral<decltype(f(0))>, IntVec, Vec>;
  return [&]<int... I>(std::integer_sequence<int, I...>) {
    return Result{f(I)...};
  }(std::make_integer_sequence<int, kLanes>());
}

inline Vec Splat(float x) {
  return FromLanes([x](int) { return x; });
}

inline IntVec LaneIndices() {
  return FromLanes([](int i) { return i; });
}

// Exchanges each lane with the one whose index differs from its own in the given bit.
template <int kBit>
Vec Exchange(Vec x) {
  return FromLanes([x](int i) { return x[i ^ kBit]; });
}

inline Vec ToFloats(IntVec x) { return __builtin_convertvector(x, Vec); }
inline Vec ToFloats(Vec x) { return x; }
inline Vec Abs(Vec x) { return Vec(BitVec(x) & 0x7fffffff); }

// Adding this leaves a small float's nearest integer in the low bits of the sum.
inline constexpr float kRounder = 0x1.8p23f;
inline Vec Round(Vec x) { return x + kRounder - kRounder; }

template <int kBit = kLanes / 2, class F>
float Reduce(Vec x, F combine) {
  x = combine(x, Exchange<kBit>(x));
  if constexpr (kBit > 1) return Reduce<kBit / 2>(x, combine);
  return x[0];
}

inline float ReduceSum(Vec x) {
  return Reduce(x, [](Vec a, Vec b) { return a + b; });
}

inline float ReduceMax(Vec x) {
  return Reduce(x, [](Vec a, Vec b) { return Max(a, b); });
}

// Load and Store convert between a Vec and kLanes values in memory, aligned or not.

using UnalignedVec __attribute__((aligned(1))) = Vec;
inline Vec Load(const float* p) { return *reinterpret_cast<const UnalignedVec*>(p); }
inline void Store(float* p, Vec x) { *reinterpret_cast<UnalignedVec*>(p) = x; }

template <std::integral T>
Vec Load(const T* p) {
  return ToFloats(FromLanes([p](int i) { return int32_t{p[i]}; }));
}

template <std::integral T>
void Store(T* p, Vec x) {
  using Integers __attribute__((vector_size(kLanes * sizeof(T)))) = T;
  const auto narrow = __builtin_convertvector(__builtin_convertvector(x, IntVec), Integers);
  std::memcpy(p, &narrow, sizeof narrow);
}

// These two touch only the `count` values that remain of a row. Further lanes read as `rest`.

template <class T>
Vec Load(const T* p, int64_t count, float rest = 0) {
  if (count >= kLanes) [[likely]] {
    return Load(p);
  }
  T values[kLanes] = {};
  std::copy_n(p, count, values);
  return LaneIndices() < int32_t(count) ? Load(values) : rest;
}

template <class T>
void Store(T* p, Vec x, int64_t count) {
  if (count >= kLanes) [[likely]] {
    return Store(p, x);
  }
  T values[kLanes];
  Store(values, x);
  std::copy_n(values, count, p);
}

// Converts `count` values, and appends zeros up to `padded`, a multiple of kLanes.
template <class From, class To>
void Convert(const From* from, int64_t count, To* to, int64_t padded) {
  for (int64_t i = 0; i < padded; i += kLanes) {
    Store(to + i, i < count ? Load(from + i, count - i) : Vec{});
  }
}

// The highest power's coefficient comes first.
template <class... Rest>
Vec Polynomial(Vec x, float first, Rest... rest) {
  Vec sum = Splat(first);
  ((sum = Fma(sum, x, Splat(rest))), ...);
  return sum;
}

// 2^x, exactly 1 at 0 and exactly 0 from -127 down. The polynomial is a minimax fit, good to 1e-7.
inline Vec Exp2(Vec x) {
  x = Min(Splat(127), Max(Splat(-127), x));
  const Vec shifted = x + (kRounder + 127);
  const Vec fraction = x - (shifted - (kRounder + 127));
  return Vec(BitVec(shifted) << 23) * Polynomial(fraction, 0.00132647273f, 0.00967151305f,
                                                 0.0555073375f, 0.240222421f, 0.693146978f, 1.0f);
}

inline Vec Exp(Vec x) { return Exp2(x * kLog2E); }

// For positive, normal x = 2^e m: e ln 2 + 2 artanh((m - 1) / (m + 1)), with m near 1.
inline Vec Log(Vec x) {
  const IntVec exponent = (IntVec(x) - std::bit_cast<int32_t>(0.70710678f)) >> 23;
  const Vec m = Vec(IntVec(x) - (exponent << 23));
  const Vec z = (m - 1) / (m + 1);
  const Vec series = z * Polynomial(z * z, 2.0f / 9, 2.0f / 7, 2.0f / 5, 2.0f / 3, 2.0f);
  return Fma(ToFloats(exponent), Splat(std::numbers::ln2_v<float>), series);
}

}  // namespace ftops
