// How `linear` gets weights from memory ahead of their use. The way is a compile-time constant,
// because a branch on it in the tile's loop costs 4%.
#pragma once

#include "matrix.h"

namespace ftops {

inline constexpr int kUnitLines = kUnitVecs * sizeof(Vec) / 64;
inline constexpr int kHardwareRows = 2;

enum class Fetch {
  kInTurns,     // each of several tiles fetches its share of the next chunk
  kAlone,       // the only tile fetches the next chunk
  kOnce,        // the only tile fetches a little ahead, past the caches that others need
  kByHardware,  // on Zen 4, a hint costs 10% with up to kHardwareRows
};

template <Fetch kFetch>
using Way = std::integral_constant<Fetch, kFetch>;

// Calls f with the best way for so many rows on this CPU, as a constant.
template <class F>
void WithFetch(int rows, F f) {
  if (rows > kTileRows) return f(Way<Fetch::kInTurns>());
#ifdef __x86_64__
  const bool zen4 = __builtin_cpu_is("amdfam19h");  // or Zen 3
  if (zen4 && rows <= kHardwareRows) return f(Way<Fetch::kByHardware>());
  if (!zen4 && __builtin_cpu_is("amd")) return f(Way<Fetch::kOnce>());
#endif
  f(Way<Fetch::kAlone>());
}

template <Fetch kFetch>
struct Ahead {
  // For each 64 bytes of weights that a tile multiplies, it reads `own_pace` bytes of this chunk,
  // and is due to fetch `shared_pace` of the next.
  Ahead(const void* chunk, int64_t chunk_bytes, int64_t shared_pace, int64_t own_pace)
      : next(static_cast<const char*>(chunk) + (kFetch == Fetch::kOnce ? 8192 : chunk_bytes)),
        pace(kFetch == Fetch::kOnce ? own_pace : shared_pace) {}

  void FetchWithUnit() {
    constexpr int kEvery = kFetch == Fetch::kInTurns ? 2 : 1;  // a turn is half the chunk at most
    Unroll<CeilDiv(kUnitLines, kEvery)>([&](int hint) {
      if (kFetch == Fetch::kOnce) PrefetchOnce(next + hint * pace);
      if (kFetch == Fetch::kInTurns || kFetch == Fetch::kAlone)
        Prefetch(next + hint * kEvery * pace);
    });
    next += kUnitLines * pace;
  }

  const char* next;
  int64_t pace;
};

}  // namespace ftops
