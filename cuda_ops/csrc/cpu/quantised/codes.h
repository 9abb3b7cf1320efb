// How the codes of a unit are packed, and how they are unpacked in registers.
//
// Unpacked, a unit is what a tile reads: [kUnit / kDepth][kTileColumns][kDepth] of `Plain`, which
// for integers is T[code] + scheme.zero, an unsigned byte. Packed, its bytes are cut into planes
// of 8, 4, 2 and 1 bits, whichever add up to the width. One vector of a plane of w bits holds those
// bits of 8 / w consecutive plain vectors, so unpacking needs only shifts and masks.
//
// Five and six bits would take twice the instructions that way. So each packed vector has a whole
// plain one in its low bits, and the remaining plain vectors are scattered over the bits above.
#pragma once

#include "quantised/layout.h"

namespace ftops::quantised {

// Vector i of some bytes, which have another type elsewhere.
inline BitVec LoadBits(const void* bytes, int i) {
  BitVec bits;
  std::memcpy(&bits, static_cast<const char*>(bytes) + i * sizeof bits, sizeof bits);
  return bits;
}
inline void StoreBits(void* bytes, int i, BitVec bits) {
  std::memcpy(static_cast<char*>(bytes) + i * sizeof bits, &bits, sizeof bits);
}

inline constexpr int kByteVecs = kUnit * kTileColumns / sizeof(Vec);  // of a unit, at a byte a code

// Calls f(bits, first vector, lowest bit) on each plane of a code, with constants.
template <int kBits, class F>
[[gnu::always_inline]] inline void ForEachPlane(F f) {
  Unroll<4>([&](int i) {
    const int width = 8 >> i, lower = kBits & -(2 * width);
    if (kBits & width) f(width, lower * kByteVecs / 8, lower);
  });
}

inline constexpr uint32_t kEachByte = 0x01010101;

// Some bits of a code, which lie `shift` places higher in a packed vector.
struct Piece {
  int vector, shift;
  uint32_t bits;
};

// Of every eight plain vectors, these are the pieces of those from kBits on. A piece is not masked
// before it is combined with the others: it is packed so as to cancel what comes along with them.
template <int kBits>
inline constexpr Piece kScattered[3][3] = {};
template <>
inline constexpr Piece kScattered<5>[3][3] = {{{0, 3, 0b11100}, {1, 6, 0b00011}},
                                              {{2, 3, 0b11100}, {3, 6, 0b00011}},
                                              {{4, 3, 0b11100}, {3, 4, 0b00010}, {1, 5, 0b00001}}};
template <>
inline constexpr Piece kScattered<6>[3][3] = {{{0, 2, 0b110000}, {1, 4, 0b1100}, {2, 6, 0b11}},
                                              {{3, 2, 0b110000}, {4, 4, 0b1100}, {5, 6, 0b11}}};
template <int kBits>
inline constexpr bool kScatters = kScattered<kBits>[0][0].bits != 0;

// Plain vector i of a unit whose codes are scattered.
template <int kBits>
[[gnu::always_inline]] inline BitVec Gather(const void* unit, int i) {
  constexpr uint32_t kMask = kEachByte * ((1 << kBits) - 1);
  const int first = i / 8 * kBits;
  if (i % 8 < kBits) return LoadBits(unit, first + i % 8) & kMask;
  BitVec codes = {};
  Unroll<3>([&](int p) {
    const Piece piece = kScattered<kBits>[i % 8 - kBits][p];
    if (piece.bits) codes ^= LoadBits(unit, first + piece.vector) >> piece.shift;
  });
  return codes & kMask;
}

template <int kCodeBits, class PlainType, bool kHasTable = false>
struct Integers {
  using Plain = PlainType;
  static constexpr int kBits = kCodeBits;

  explicit Integers(const Scheme& scheme) {
    uint8_t bytes[sizeof table];
    for (size_t i = 0; kHasTable && i < sizeof table; ++i)
      bytes[i] = scheme.table[i % 16] + scheme.zero;
    if (kHasTable) std::memcpy(&table, bytes, sizeof table);
  }

  // Plain vector i of a unit.
  BitVec Unpack(const char* unit, int i) const {
    if constexpr (kScatters<kBits>) return Gather<kBits>(unit, i);
    BitVec codes = {};
    ForEachPlane<kBits>([&](int width, int first, int lowest) {
      const BitVec packed = LoadBits(unit, first + i * width / 8);
      const int shift = i * width % 8 - lowest;
      const uint32_t mask = kEachByte * (((1 << width) - 1) << lowest);
      codes |= (shift < 0 ? packed << -shift : packed >> shift) & mask;
    });
    return kHasTable ? LookUp(table, codes) : codes;
  }

  BitVec table = {};
};

// E4M3, moved into the bits of a float16. That divides it by kFloat8Scale, subnormals included.
inline constexpr float kFloat8Scale = 256;

struct Float8 {
  using Plain = Half;
  static constexpr int kBits = 8;

  explicit Float8(const Scheme&) {}

  BitVec Unpack(const char* unit, int i) const {
    const auto* bytes = reinterpret_cast<const int8_t*>(unit) + i * sizeof(Vec) / 2;
    return BitVec(Words(WidenToWords(bytes)) << 7) & 0xbf80bf80;
  }
};

// Packs a unit whose codes are in a tile's order, a byte each.
template <int kBits>
void PackUnit(const uint8_t* codes, char* unit) {
  BitVec packed[kByteVecs * kBits / 8] = {};
  ForEachPlane<kBits>([&](int width, int first, int lowest) {
    for (int i = 0; i < kByteVecs; ++i) {
      const uint32_t mask = kEachByte * ((1 << width) - 1);
      packed[first + i * width / 8] |= (LoadBits(codes, i) >> lowest & mask) << i * width % 8;
    }
  });
  std::memcpy(unit, packed, sizeof packed);
}

template <int kBits>
  requires kScatters<kBits>
void PackUnit(const uint8_t* codes, char* unit) {
  BitVec packed[kByteVecs * kBits / 8];
  Unroll<kByteVecs>([&](int i) {
    BitVec* const own = packed + i / 8 * kBits;
    if (i % 8 < kBits) {
      own[i % 8] = LoadBits(codes, i);
      return;
    }
    const BitVec wrong = LoadBits(codes, i) ^ Gather<kBits>(packed, i);
    for (const Piece piece : kScattered<kBits>[i % 8 - kBits]) {
      own[piece.vector] |= (wrong & kEachByte * piece.bits) << piece.shift;
    }
  });
  std::memcpy(unit, packed, sizeof packed);
}

template <class Codes>
inline constexpr int kUnitBytes = kUnit * kTileColumns * Codes::kBits / 8;

template <class Codes>
void UnpackUnits(const Codes codes, const char* from, int units, typename Codes::Plain* to) {
  constexpr int kPlainVecs = kByteVecs * sizeof(*to);
  for (int i = 0; i < units; ++i, from += kUnitBytes<Codes>, to += kUnit * kTileColumns) {
    BitVec values[kPlainVecs];
    Unroll<kPlainVecs>([&](int v) { values[v] = codes.Unpack(from, v); });
    Unroll<kPlainVecs>([&](int v) { StoreBits(to, v, values[v]); });
  }
}

// Calls f with the Integers or the Float8 of a scheme.
template <class F>
void WithCodes(const Scheme& scheme, F f) {
  if (scheme.is_float) return f(Float8(scheme));
  if (scheme.has_table) {
    const auto [least, most] = std::ranges::minmax(scheme.table);
    const bool narrow = least >= -16 && most <= 16;
    return narrow ? f(Integers<4, Narrow, true>(scheme)) : f(Integers<4, Int8, true>(scheme));
  }
  switch (scheme.bits) {
    case 2:
      return f(Integers<2, Narrow>(scheme));
    case 3:
      return f(Integers<3, Narrow>(scheme));
    case 4:
      return f(Integers<4, Narrow>(scheme));
    case 5:
      return f(Integers<5, Narrow>(scheme));
    case 6:
      return f(Integers<6, Narrow>(scheme));
    default:
      return f(Integers<8, Int8>(scheme));
  }
}

}  // namespace ftops::quantised
