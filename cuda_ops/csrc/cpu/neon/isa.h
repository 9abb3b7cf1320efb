// Arm's NEON with the dot-product instructions: Graviton from 2, Grace, Ampere Altra.
#pragma once

#include <arm_neon.h>

#include <cstring>

#include "types.h"

namespace ftops {

// There are 32 registers, as with AVX-512, so the tile has the same shape.
inline constexpr int kLanes = 4, kTileRows = 6, kTileVecs = 4;

using Vec = float __attribute__((vector_size(16)));
using IntVec = int32_t __attribute__((vector_size(16)));
using BitVec = uint32_t __attribute__((vector_size(16)));

// `yield` does nothing on a core that runs one thread.
inline void Pause() { asm volatile("isb"); }
inline Vec Fma(Vec a, Vec b, Vec c) { return vfmaq_f32(c, a, b); }
// These must give b where either is NaN, which neither fmax nor fmaxnm does.
inline Vec Max(Vec a, Vec b) { return a > b ? a : b; }
inline Vec Min(Vec a, Vec b) { return a < b ? a : b; }
inline BitVec LookUp(BitVec table, BitVec bytes) {
  return BitVec(vqtbl1q_u8(uint8x16_t(table), uint8x16_t(bytes)));
}

// Unlike vld1 and vst1, these may touch memory that has another type elsewhere.
template <class T>
T LoadAs(const void* p) {
  T value;
  std::memcpy(&value, p, sizeof value);
  return value;
}
inline void StoreWords(void* p, uint16x4_t words) { std::memcpy(p, &words, sizeof words); }

inline Vec Load(const Bfloat16* p) { return Vec(vshll_n_u16(LoadAs<uint16x4_t>(p), 16)); }
inline Vec Load(const Half* p) { return vcvt_f32_f16(LoadAs<float16x4_t>(p)); }
inline void Store(Bfloat16* p, Vec x) { StoreWords(p, vmovn_u32(RoundToBfloat16<BitVec>(x))); }
inline void Store(Half* p, Vec x) { StoreWords(p, uint16x4_t(vcvt_f16_f32(x))); }

inline IntVec Widen(const int8_t* p) {
  const auto bytes = int8x8_t(vdup_n_u32(LoadAs<uint32_t>(p)));
  return vmovl_s16(vget_low_s16(vmovl_s8(bytes)));
}
inline IntVec Widen(const uint8_t* p) {
  const auto bytes = uint8x8_t(vdup_n_u32(LoadAs<uint32_t>(p)));
  return IntVec(vmovl_u16(vget_low_u16(vmovl_u8(bytes))));
}
inline BitVec WidenToWords(const int8_t* p) { return BitVec(vmovl_s8(LoadAs<int8x8_t>(p))); }

// The operands of sdot, which are both signed: each lane holds four bytes of one column.
struct SignedBytes {
  using Input = int8_t;
  using Sum = IntVec;
  static constexpr int kDepth = 4;

  static int8x16_t Broadcast(const Input* p) { return int8x16_t(vdupq_n_s32(LoadAs<int32_t>(p))); }
  static Sum Add(Sum sum, int8x16_t columns, int8x16_t input) {
    return vdotq_s32(sum, columns, input);
  }
};

// Codes of up to six bits are the same with a sign as without.
enum class Narrow : uint8_t {};

template <>
struct Product<Narrow> : SignedBytes {
  static int8x16_t Columns(const Narrow* p) { return LoadAs<int8x16_t>(p); }
};

// A whole byte is not. Its top bit is flipped, which takes 128 from it.
template <>
inline constexpr int kSubtracted<Int8> = 128;

template <>
struct Product<Int8> : SignedBytes {
  static int8x16_t Columns(const Int8* p) { return int8x16_t(LoadAs<uint8x16_t>(p) ^ 0x80); }
};

}  // namespace ftops
