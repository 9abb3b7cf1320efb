// From a 16-byte piece of a row of weights to the tensor cores' operands.

#pragma once

#include "common.cuh"

namespace ftops::cuda {

// Signed byte i of a word. Placed in the low bits of 2²³'s mantissa, a byte needs no conversion
// instruction, of which a GPU can issue few.
__device__ __forceinline__ float ByteToFloat(uint32_t word, int i) {
  return __uint_as_float(__byte_perm(word ^ 0x80808080u, 0x4b000000u, 0x7650 + i)) - 8388736.0f;
}

__device__ __forceinline__ uint32_t Word(const uint4& v, int i) {
  return i == 0 ? v.x : i == 1 ? v.y : i == 2 ? v.z : v.w;
}

// Values 2i and 2i + 1 of a 16-byte piece of W's, as a pair of T's.
template <class T, class W>
__device__ __forceinline__ uint32_t Pair(const uint4& piece, int i) {
  if constexpr (std::is_same_v<T, W>) {
    return Word(piece, i);
  } else {
    const uint32_t word = Word(piece, i / 2);
    return RoundPair<T>(ByteToFloat(word, i % 2 * 2), ByteToFloat(word, i % 2 * 2 + 1));
  }
}

// Multiply's A, from pairs i and i + 1 of a lane's pieces of rows g and g + 8.
template <class T, class W>
__device__ __forceinline__ void Operand(uint32_t (&a)[4], const uint4& upper, const uint4& lower,
                                        int i) {
  a[0] = Pair<T, W>(upper, i);
  a[1] = Pair<T, W>(lower, i);
  a[2] = Pair<T, W>(upper, i + 1);
  a[3] = Pair<T, W>(lower, i + 1);
}

}  // namespace ftops::cuda
