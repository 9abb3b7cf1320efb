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

// A lone tile fetches all that it reads, kDistance bytes ahead.
template <class Stored, int kDistance, void (*kHint)(const void*)>
struct Alone {
  void FetchWithUnit() {
    constexpr int kBytes = kUnitLines * kLineBytes<Stored>;
    const auto* from = static_cast<const char*>(reading);
    Unroll<CeilDiv(kBytes, 64)>([&](int line) { kHint(from + kDistance + 64 * line); });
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
  if (!zen3_or_4 && __builtin_cpu_is("amd"))
    return f(std::type_identity<Alone<Stored, 8 << 10, PrefetchOnce>>());
#endif
  f(std::type_identity<Alone<Stored, 96 << 10, Prefetch>>());
}

}  // namespace ftops
