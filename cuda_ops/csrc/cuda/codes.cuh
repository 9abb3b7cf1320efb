// A quantised matrix on a GPU, which stands for the w of ftcluster.formats.Quantised.
//
// Its scales, minimums, factors and offsets are [blocks or groups, rows]. Its codes are [rows,
// slabs of kSlab inputs]. Four lanes share a slab, and lane t has inputs 4t to 4t + 3 of every 16,
// as 16 pairs. Their bits are cut into planes of 8, 4, 2 and 1, whichever add up to the width, and
// a plane of w bits is [lane][w words]. The two codes of a pair lie at the same place in the two
// halves of a word, so one shift and one mask make an operand for the tensor cores.

#pragma once

#include "common.cuh"

namespace ftops::cuda {

constexpr int kSlab = 128, kUnit = 16;

enum class Values { kIntegers, kTable, kFloat8 };

struct Quantised {
  const uint32_t* codes;
  const void *scales, *minimums;
  const int8_t *factors, *offsets, *table;
  Type scale_type;
  int rows, slabs, zero;
  int group_shift, block_shift;  // from an input to its group, and to its block
  bool nibbles;

  __device__ bool subtracts() const { return minimums || offsets; }

  // At input k of a row, w = step * T[code] - depth.
  struct alignas(8) Line {
    float step, depth;
  };
  __device__ Line LineAt(int row, int k) const {
    const int64_t block = int64_t{k >> block_shift} * rows + row;
    const int64_t group = int64_t{k >> group_shift} * rows + row;
    const float scale = Scale(scales, block);
    int factor = factors ? factors[group] : 1, offset = offsets ? uint8_t(offsets[group]) : 1;
    if (nibbles) {
      factor = offset & 15;
      offset >>= 4;
    }
    const float minimum = minimums ? Scale(minimums, block) : offsets ? scale : 0.0f;
    return {scale * factor, minimum * offset};
  }

 private:
  __device__ float Scale(const void* plane, int64_t at) const {
    if (scale_type == Type::kFloat32) return static_cast<const float*>(plane)[at];
    if (scale_type == Type::kFloat16) return float(static_cast<const Half*>(plane)[at]);
    if (scale_type == Type::kBFloat16) return float(static_cast<const BFloat16*>(plane)[at]);
    const uint32_t e = static_cast<const uint8_t*>(plane)[at];  // for 2^(e - 128)
    return __uint_as_float(e < 2 ? (e + 1) << 21 : (e - 1) << 23);
  }
};

// One lane's share of a slab.
template <int kBits>
struct Share {
  __device__ __forceinline__ void Read(const uint32_t* slab, int t) {
#pragma unroll
    for (int width = 8; width > 0; width /= 2) {
      if (!(kBits & width)) continue;
      const int first = kBits & -(2 * width);
      const uint32_t* own = slab + 4 * first + t * width;
#pragma unroll
      for (int i = 0; i < width; i += 4) {
        if (width >= 4) {
          const uint4 four = LoadOnce(own + i);
          words[first + i] = four.x, words[first + i + 1] = four.y;
          words[first + i + 2] = four.z, words[first + i + 3] = four.w;
        } else if (width == 2) {
          const auto two = Load<2>(own);
          words[first] = two.values[0], words[first + 1] = two.values[1];
        } else {
          words[first] = *own;
        }
      }
    }
  }

  // The codes of a pair, in the low bits of each half.
  __device__ __forceinline__ uint32_t Codes(int pair) const {
    uint32_t codes = 0;
#pragma unroll
    for (int width = 8; width > 0; width /= 2) {
      if (!(kBits & width)) continue;
      const int first = kBits & -(2 * width), shift = pair * width % 16 - first;
      const uint32_t word = words[first + pair * width / 16];
      codes |= (shift < 0 ? word << -shift : word >> shift) & 0x10001u * ((1 << width) - 1)
                                                                  << first;
    }
    return codes;
  }

  uint32_t words[kBits];
};

// Turns a pair of codes into T[code], as a pair of T's. Nothing is rounded.
template <class T, int kBits, Values kValues>
class Decoder {
 public:
  __device__ explicit Decoder(const Quantised& matrix)
      : one_(RoundPair<T>(1, 1)),
        bias_(Both(kTwoSteps ? 128 - matrix.zero : -kMagic - matrix.zero)) {
    if constexpr (kValues == Values::kTable) {
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const int8_t* four = matrix.table + 4 * i;
        const uint32_t first = RoundPair<T>(four[0], four[1]),
                       second = RoundPair<T>(four[2], four[3]);
        low_bytes_[i] = __byte_perm(first, second, 0x6420);
        high_bytes_[i] = __byte_perm(first, second, 0x7531);
      }
    }
  }

  __device__ __forceinline__ uint32_t operator()(const Share<kBits>& share, int pair) const {
    if constexpr (kValues == Values::kTable) {
      const uint32_t word = share.words[pair / 4], two = pair % 4 < 2 ? 0x5140 : 0x7362;
      const uint32_t firsts = __byte_perm(LookUp(low_bytes_, word), LookUp(high_bytes_, word), two);
      const uint32_t seconds =
          __byte_perm(LookUp(low_bytes_, word >> 16), LookUp(high_bytes_, word >> 16), two);
      return __byte_perm(firsts, seconds, pair % 2 ? 0x7632 : 0x5410);
    } else if constexpr (kValues == Values::kFloat8) {
      // E4M3's fields move into T's, whose exponent has a larger bias.
      const uint32_t codes = share.Codes(pair), magnitudes = (codes & 0x007f007f)
                                                             << (kIsHalf ? 7 : 4);
      return FmaPair<T>(magnitudes | (codes & 0x00800080) << 8, Both(kIsHalf ? 0x1p8f : 0x1p120f),
                        0);
    } else if constexpr (kTwoSteps) {
      // 128 plus the low seven bits, less 128 or 256 by the eighth, is the code less 128.
      const uint32_t codes = share.Codes(pair);
      const uint32_t centred =
          FmaPair<T>((codes & 0x007f007f) | 0x43004300, one_, (codes & 0x00800080) ^ 0xc380c380);
      return FmaPair<T>(centred, one_, bias_);
    } else {
      return FmaPair<T>(share.Codes(pair) | Both(kMagic), one_, bias_);
    }
  }

 private:
  static constexpr bool kIsHalf = std::is_same_v<T, Half>;
  // From here on T's values are 1 apart, so a code that is put in its low bits is added to it.
  static constexpr int kMagic = kIsHalf ? 1024 : 128;
  static constexpr bool kTwoSteps = (1 << kBits) > kMagic;

  __device__ static uint32_t Both(float value) { return RoundPair<T>(value, value); }

  // The bytes of a table of 16 that the four low nibbles of a word name.
  __device__ static uint32_t LookUp(const uint32_t (&table)[4], uint32_t nibbles) {
    const uint32_t low = __byte_perm(table[0], table[1], nibbles & 0x7777);
    const uint32_t high = __byte_perm(table[2], table[3], nibbles & 0x7777);
    return __byte_perm(low, high, 0x3210 | (nibbles & 0x8888) >> 1);
  }

  const uint32_t one_, bias_;
  uint32_t low_bytes_[4], high_bytes_[4];
};

}  // namespace ftops::cuda
