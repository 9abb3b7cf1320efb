// How `linear` gets weights from memory ahead of their use. Each way is a type, because a branch on
// it in the tile's loop costs 4%. A tile calls FetchWithUnit before each unit that it multiplies.
#pragma once

#include "matrix.h"

namespace ftops {

inline constexpr int kUnitLines = kUnitVecs * sizeof(Vec) / 64;

// The bytes that are stored for each 64 that a tile multiplies.
template <class Stored>
inline constexpr int kLineBytes = 64 * kStoredVecs<Stored> / kUnitVecs;

// Each of several tiles fetches its share of the next chunk, which is half of it at most.
struct InTurns {
  void FetchWithUnit() {
    const auto* from = static_cast<const char*>(next);
    Unroll<CeilDiv(kUnitLines, 2)>([&](int hint) { Prefetch(from + 2 * hint * pace); });
    next = from + kUnitLines * pace;
  }

  const void* next;
  int64_t pace;  // the bytes to fetch for each 64 that the tile multiplies
};

// These two fetch ahead for one who reads in order, and calls them for each line or pair of lines.

template <int kDistance, void (*kHint)(const void*)>
[[gnu::always_inline]] inline void FetchLine(const char* reading) {
  kHint(reading + kDistance);
}

inline constexpr int kPairBytes = 2 * 64;

// A Zen 3 core gets a sixth more from two streams of hints than from one, if each covers whole
// pages. So the lines come from both halves of the next window of addresses at once.
[[gnu::always_inline]] inline void FetchPair(const char* reading) {
  constexpr uintptr_t kWindow = 16 << 10;
  const auto at = reinterpret_cast<uintptr_t>(reading);
  const uintptr_t window = at & -kWindow;
  const uintptr_t ahead = (window + at) / 2 + kWindow;  // which moves at half the reader's pace
  PrefetchNear(reinterpret_cast<const void*>(ahead));
  PrefetchNear(reinterpret_cast<const void*>(ahead + kWindow / 2));
}

// A lone tile fetches all that it reads, kStride bytes at a time.
template <class Stored, void (*kFetch)(const char*), int kStride = 64>
struct Alone {
  void FetchWithUnit() {
    constexpr int kBytes = kUnitLines * kLineBytes<Stored>;
    const auto* from = static_cast<const char*>(reading);
    Unroll<CeilDiv(kBytes, kStride)>([&](int i) { kFetch(from + kStride * i); });
    reading = from + kBytes;
  }

  const void* reading;
};

// Left to the hardware, a Zen 3 core reads six places at once half as fast again as one. So with
// AVX2, the registers that a short tile leaves free go to further panels. Zen 4 gains nothing.
constexpr int PanelsAbreast(int rows) { return kLanes == 8 && rows <= 2 ? kTileRows / rows : 1; }

struct ByHardware {
  explicit ByHardware(const void*) {}
  void FetchWithUnit() {}
};

// Calls f with the best way for a lone tile on this CPU, as a std::type_identity.
template <class Stored, int kRows, class F>
void WithLoneFetch(F f) {
#ifdef __x86_64__
  const bool zen3_or_4 = __builtin_cpu_is("amdfam19h");
  // There, hints cost up to a quarter for as long as the arithmetic keeps up with memory.
  if constexpr (kRows <= (kLanes == 16 ? 4 : 2)) {
    if (zen3_or_4) return f(std::type_identity<ByHardware>());
  }
  if (kLanes == 8 && zen3_or_4)
    return f(std::type_identity<Alone<Stored, FetchPair, kPairBytes>>());
  if (!zen3_or_4 && __builtin_cpu_is("amd"))
    return f(std::type_identity<Alone<Stored, FetchLine<8 << 10, PrefetchOnce>>>());
#endif
  f(std::type_identity<Alone<Stored, FetchLine<96 << 10, Prefetch>>>());
}

}  // namespace ftops
