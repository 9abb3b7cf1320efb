// The register tile, which does all the multiplying of `linear` and `attend`:
//
//   sums[row][column] += inputs[row][k] * stored[k][column], for k in ascending order
//
// A lane is a column, so nothing is ever summed across lanes, and a sum's rounding cannot depend
// on the tile's shape or on its other rows. That is what makes results independent of the batch.
#pragma once

#include "vec.h"

namespace ftops {

// Unless the instruction set has something better, stored values are widened to float32.
template <class Stored>
struct Product {
  using Input = float;
  using Sum = Vec;
  // One step takes this many consecutive k. They lie side by side: [k / kDepth][column][kDepth].
  static constexpr int kDepth = 1;

  static Vec Columns(const Stored* p) { return Load(p); }
  static Vec Broadcast(const Input* p) { return Splat(*p); }
  static Sum Add(Sum sum, Vec columns, Vec input) { return Fma(columns, input, sum); }
};

inline constexpr int kTileColumns = kTileVecs * kLanes;

template <int kLocality, bool kToWrite = false>
[[gnu::always_inline]] inline void Hint(const void* p) {
  __builtin_prefetch(p, kToWrite, kLocality);
  asm volatile("");  // or GCC drops the calls of any function that does nothing but prefetch
}

// Into the first-level cache.
inline void PrefetchNear(const void* p) { Hint<3>(p); }
// Into the second-level cache.
inline void Prefetch(const void* p) { Hint<2>(p); }
// Into the first-level cache alone, which leaves the others to the KV cache and the interpreter.
inline void PrefetchOnce(const void* p) { Hint<0>(p); }
// Away from any other core that has read it.
inline void PrefetchToWrite(const void* p) { Hint<3, true>(p); }

// Calls f(0) to f(kCount - 1) with no loop, so that arrays which they index stay in registers.
template <int kCount, class F>
[[gnu::always_inline]] inline void Unroll(F&& f) {
  [&]<int... I>(std::integer_sequence<int, I...>)
      __attribute__((always_inline)) { (f(I), ...); }(std::make_integer_sequence<int, kCount>());
}

template <class Stored, int kRows, int kVecs = kTileVecs>
struct Tile {
  using P = Product<Stored>;
  typename P::Sum sums[kRows][kVecs];

  // Calls f(sum, row, first column) on each vector of sums.
  template <class F>
  void Each(F f) {
    Unroll<kRows>([&](int r) { Unroll<kVecs>([&](int v) { f(sums[r][v], r, v * kLanes); }); });
  }

  // Adds kDepth products to each sum. columns(c) is the address of column c's values.
  template <class Columns>
  void Step(const typename P::Input* inputs, int64_t input_stride, Columns columns) {
    decltype(P::Columns(nullptr)) stored[kVecs];
    Unroll<kVecs>([&](int v) { stored[v] = P::Columns(columns(v * kLanes)); });
    Unroll<kRows>([&](int r) {
      const auto input = P::Broadcast(inputs + r * input_stride);
      Unroll<kVecs>([&](int v) { sums[r][v] = P::Add(sums[r][v], stored[v], input); });
    });
  }
};

// Calls f with `count`, from 1 to kMost, as a compile-time constant.
template <int kMost, class F>
void WithConstant(int count, F&& f) {
  if (count == kMost) return f(std::integral_constant<int, kMost>());
  if constexpr (kMost > 1) WithConstant<kMost - 1>(count, f);
}

// Cuts rows into tiles of nearly equal height, and calls f(height as a constant, first row).
template <class F>
void ForEachTile(int rows, F&& f) {
  for (int first = 0, tiles = CeilDiv(rows, kTileRows); tiles > 0; --tiles) {
    const int height = CeilDiv(rows - first, tiles);
    WithConstant<kTileRows>(height, [&](auto constant) { f(constant, first); });
    first += height;
  }
}

}  // namespace ftops
