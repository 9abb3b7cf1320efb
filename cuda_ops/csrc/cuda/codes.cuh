// A quantised matrix on a GPU, which stands for the w of ftcluster.formats.Quantised.
//
// It is cut into panels of the kRows rows that one block multiplies, and those into slabs of kSlab
// inputs. Lane 4g + t has rows g, g + 8, g + 16 and g + 24 of a slab, and inputs 32t to 32t + 31 as
// 16 pairs. So a lane's codes share a scale, and it needs nothing from other lanes.
//
// A slab's codes are [bits words][lane][its 4 rows]. The words are planes of 8, 4, 2 and 1 bits,
// whichever add up to the width. The two codes of a pair lie at the same place in the two halves of
// a word, so one shift and one mask make an operand for the tensor cores.
//
// Two slabs share a header, which has their scales, minimums, factors and offsets in turn, each as
// [blocks or groups][g][its 4 rows].

#pragma once

#include "few_rows.cuh"

namespace ftops::cuda {

constexpr int kSlab = 128, kRun = kSlab / 4;  // inputs: of a slab, and of one lane in it
constexpr int kShortestGroup = kRun / 2;

enum class Values { kIntegers, kTable, kFloat8 };

// In the order of ftops.cuda_quantised._SCALE_TYPES.
enum class ScaleType { kFloat32, kFloat16, kBFloat16, kExponent };

// Within a group, w = step * T[code] - depth.
struct Line {
  float step, depth;
};

struct Quantised {
  const uint4 *codes, *headers;
  const int8_t* table;
  int slabs, header_pieces;
  int minimums, factors, offsets;  // the byte of a header at which each starts, or 0 for none
  ScaleType scale_type;
  int zero;
  int group_shift, block_shift;  // from an input to its group, and to its block
  bool nibbles;

  template <int kBits>
  __device__ const uint4* CodesOf(int panel, int slab) const {
    return codes + (int64_t{panel} * slabs + slab) * (kBits * kWarp);
  }

  __device__ const uint4* HeaderOf(int panel, int slab) const {
    return headers + (int64_t{panel} * CeilDiv(slabs, 2) + slab / 2) * header_pieces;
  }

  // At input k, of the rows that are stored from `place` on. The header may be a copy.
  template <int kCount>
  __device__ __forceinline__ void ReadLines(Line (&lines)[kCount], const uint4* header, int place,
                                            unsigned k) const {
    const uint8_t* bytes = reinterpret_cast<const uint8_t*>(header);
    const int block = (k % (2 * kSlab) >> block_shift) * kRows + place;
    const int group = (k % (2 * kSlab) >> group_shift) * kRows + place;
    const auto each = [&](auto change) {
#pragma unroll
      for (int i = 0; i < kCount; ++i) change(lines[i], i);
    };

    const auto scale = ReadScales<kCount>(bytes, block);
    const auto minimum = minimums ? ReadScales<kCount>(bytes + minimums, block) : scale;
    each([&](Line& line, int i) { line = {scale.values[i], minimums ? minimum.values[i] : 0.0f}; });
    if (factors) {
      const auto factor = Load<kCount>(reinterpret_cast<const int8_t*>(bytes + factors) + group);
      each([&](Line& line, int i) { line.step *= factor.values[i]; });
    }
    if (offsets) {
      auto offset = Load<kCount>(bytes + offsets + group);
      if (nibbles) {
        each([&](Line& line, int i) {
          line.step *= offset.values[i] & 15;
          offset.values[i] >>= 4;
        });
      }
      each([&](Line& line, int i) { line.depth = minimum.values[i] * offset.values[i]; });
    }
  }

 private:
  struct Exponent {  // a byte e, for 2^(e - 128)
    uint8_t e;
    __device__ explicit operator float() const {
      return __uint_as_float(e < 2 ? (e + 1) << 21 : (e - 1) << 23);
    }
  };

  template <int kCount>
  __device__ __forceinline__ Pack<float, kCount> ReadScales(const uint8_t* plane, int at) const {
    const auto read = [&](auto stored) {
      const auto pack = Load<kCount>(reinterpret_cast<const decltype(stored)*>(plane) + at);
      Pack<float, kCount> floats;
#pragma unroll
      for (int i = 0; i < kCount; ++i) floats.values[i] = float(pack.values[i]);
      return floats;
    };
    if (scale_type == ScaleType::kFloat16) return read(Half());
    if (scale_type == ScaleType::kBFloat16) return read(BFloat16());
    return scale_type == ScaleType::kFloat32 ? read(float()) : read(Exponent());
  }
};

// The codes of one row that a lane has in a slab.
template <int kBits>
struct Share {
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

// Turns a pair of codes into T[code], as a pair of T's, counting integers from `zero`. Nothing is
// rounded.
template <class T, int kBits, Values kValues>
class Decoder {
 public:
  // What its results must be multiplied by. It keeps the steps of FP8 clear of float16's
  // subnormals.
  static constexpr float kUnit = kValues == Values::kFloat8 && std::is_same_v<T, Half> ? 0x1p8f : 1;

  __device__ Decoder(const Quantised& matrix, int zero)
      : one_(RoundPair<T>(1, 1)), bias_(Both(kTwoSteps ? 128 - zero : -kMagic - zero)) {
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
      const uint32_t codes = share.Codes(pair), signs = (codes & 0x00800080) << 8;
      const uint32_t moved = signs | (codes & 0x007f007f) << (kIsHalf ? 7 : 4);
      return kIsHalf ? moved : FmaPair<T>(moved, Both(0x1p120f), 0);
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

template <int kWidth, Values kKind = Values::kIntegers>
struct Codes {
  static constexpr int kBits = kWidth;
  static constexpr Values kValues = kKind;
};

// Calls function(the matrix, its Codes).
template <class Function>
void WithMatrix(const Panels& panels, Function function) {
  const Array& codes = panels.codes;
  const Quantised matrix{reinterpret_cast<const uint4*>(Data<uint32_t>(codes, 16)),
                         reinterpret_cast<const uint4*>(Data<int8_t>(panels.headers, 16)),
                         Data<int8_t>(panels.table),
                         codes.shape[1],
                         panels.headers.shape[2] / 16,
                         panels.minimums,
                         panels.factors,
                         panels.offsets,
                         ScaleType(panels.scale_type),
                         panels.zero,
                         __builtin_ctz(panels.group),
                         __builtin_ctz(panels.block),
                         panels.nibbles};
  if (panels.is_float) return function(matrix, Codes<8, Values::kFloat8>());
  if (matrix.table) return function(matrix, Codes<4, Values::kTable>());
  switch (codes.shape[2]) {
    case 2:
      return function(matrix, Codes<2>());
    case 3:
      return function(matrix, Codes<3>());
    case 4:
      return function(matrix, Codes<4>());
    case 5:
      return function(matrix, Codes<5>());
    case 6:
      return function(matrix, Codes<6>());
    case 8:
      return function(matrix, Codes<8>());
  }
  Require(false, "no CUDA kernel takes codes of this width");
}

}  // namespace ftops::cuda
