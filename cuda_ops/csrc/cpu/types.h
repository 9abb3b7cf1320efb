// The scalar types that weights and the KV cache are stored in.
#pragma once

#include <bit>
#include <cstdint>

namespace ftops {

enum class Bfloat16 : uint16_t {};
enum class Half : uint16_t {};
enum class Exponent : uint8_t {};  // a byte e that stands for 2^(e - 128)

// An int8 weight is an integer from -127 to 127, stored with this added.
using Int8 = uint8_t;
inline constexpr int kInt8Zero = 128;

enum class Dtype { kFloat32, kBfloat16, kFloat16, kInt8, kExponent, kQuantised };

// Calls f with a value of the type that `dtype` names.
template <class F>
void WithFloatType(Dtype dtype, F&& f) {
  if (dtype == Dtype::kFloat32) f(float{});
  if (dtype == Dtype::kBfloat16) f(Bfloat16{});
  if (dtype == Dtype::kFloat16) f(Half{});
}

template <class F>
void WithType(Dtype dtype, F&& f) {
  dtype == Dtype::kInt8 ? f(Int8{}) : WithFloatType(dtype, f);
}

template <class F>
void WithScaleType(Dtype dtype, F&& f) {
  dtype == Dtype::kExponent ? f(Exponent{}) : WithFloatType(dtype, f);
}

constexpr int64_t CeilDiv(int64_t a, int64_t b) { return (a + b - 1) / b; }
constexpr int64_t RoundUp(int64_t a, int64_t b) { return CeilDiv(a, b) * b; }

// Rounds a vector of floats to the nearest bfloat16, which it leaves in each lane's low half.
template <class Unsigned, class Floats>
Unsigned RoundToBfloat16(Floats x) {
  const auto bits = std::bit_cast<Unsigned>(x);
  return x == x ? (bits + 0x7fff + (bits >> 16 & 1)) >> 16 : 0x7fc0;
}

// How a stored type is multiplied: see tile.h. An instruction set may specialise it.
template <class Stored>
struct Product;

// What the product takes from each stored value before it multiplies. A sum's start makes up for
// it.
template <class Stored>
inline constexpr int kSubtracted = 0;

}  // namespace ftops
