// How a tile gets a span's codes, and fetches those that it will want next.
#pragma once

#include "fetch.h"
#include "quantised/codes.h"

namespace ftops::quantised {

inline constexpr bool kFetchesInPairs = kLanes == 8;
inline constexpr int kFetchBytes = kFetchesInPairs ? kPairBytes : 64;
inline constexpr int kAheadBytes = 4096;  // of a line that is fetched singly, before its use
// A Xeon's first cache can await too few lines to fill its path to memory, so the second helps.
inline constexpr bool kFetchesAfar = kLanes == 16;

// Where a tile is in fetching for the second cache. Each of two tiles goes at half the pace.
struct Afar {
  void Advance(int64_t bytes) { at += bytes >> halvings; }

  const char* at;
  int halvings = 0;
};

// Both readers go down a span. Step gives f the plain values of inputs i onwards, for one step of a
// tile, and Advance moves on by whole units.

template <class Codes>
struct PackedReader {
  using Plain = Codes::Plain;

  template <class F>
  void Step(int i, F f) const {
    constexpr int kInputBytes = kTileColumns * sizeof(Plain);
    constexpr int kVecs = Product<Plain>::kDepth * kInputBytes / sizeof(Vec);
    const int unit = i / kUnit * kUnitBytes<Codes>;
    constexpr int kFetches = CeilDiv(kUnitBytes<Codes>, kFetchBytes);
    const auto due_by = [](int input) { return CeilDiv(input * kFetches, kUnit) * kFetchBytes; };
    const int from = due_by(i % kUnit);
    FetchAhead(unit + from, due_by(i % kUnit + Product<Plain>::kDepth) - from);
    const int first = i % kUnit * kInputBytes / sizeof(Vec);
    BitVec values[kVecs];
    Unroll<kVecs>([&](int v) { values[v] = codes.Unpack(at + unit, first + v); });
    f(reinterpret_cast<const Plain*>(values));
  }
  void Advance(int inputs) { Skip(inputs / kUnit * kUnitBytes<Codes>); }

  // Some lines of the header that follows the codes. Memory would rest through the minimums.
  void FetchHeader(int lines) {
    FetchAhead(0, 64 * lines);
    Skip(64 * lines);
  }

  void FetchAhead(int first, int bytes) const {
    for (int i = first; i < first + bytes; i += kFetchBytes) {
      if (kFetchesAfar) Prefetch(afar.at + i);
      kFetchesInPairs ? FetchPair(at + i) : PrefetchNear(at + kAheadBytes + i);
    }
  }
  void Skip(int bytes) {
    at += bytes;
    afar.Advance(bytes);
  }

  const Codes codes;
  const char* at;
  Afar afar;
};

template <class PlainType>
struct UnpackedReader {
  using Plain = PlainType;

  template <class F>
  void Step(int i, F f) const {
    f(at + i * kTileColumns);
  }
  void Advance(int inputs) { at += inputs * kTileColumns; }

  // A run's share of the next span. In a burst, the hints would hold up the arithmetic.
  void FetchWithRun() {
    for (int line = 0; line < lines; ++line, next += 64) PrefetchNear(next);
  }

  void FetchHeader(int) {}

  const Plain* at;
  const char* next;
  int lines;
};

}  // namespace ftops::quantised
