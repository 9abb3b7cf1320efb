// How the threads share a product: a task is a block of tokens and a run of panels.
#pragma once

#include "matrix.h"

namespace ftops {

inline constexpr int kBlockTiles = 16, kBlockRows = kBlockTiles * kTileRows;

// Calls f(first token, tokens, first panel, panels). A thread's next task has the next panels, so
// its block of tokens stays in its cache. Only a lone tile of tokens gets more than one panel: a
// multiple of `abreast`, with at most kBlockRows totals in all.
template <class F>
void ForEachTask(Pool& pool, const Matrix& matrix, int64_t tokens, int abreast, F f) {
  const int64_t panels = CountPanels(matrix), tiles = CeilDiv(tokens, kTileRows);
  const int64_t to_share = CeilDiv(4 * pool.threads(), panels);  // a few tasks for each thread
  const int64_t blocks = std::clamp(to_share, CeilDiv(tiles, kBlockTiles), tiles);
  const auto start = [&](int64_t block) {
    return std::min(tiles * block / blocks * kTileRows, tokens);
  };
  // Runs are short enough for the threads to end together.
  const int64_t even = CeilDiv(panels, 1 + 32 * (pool.threads() - 1));
  const int64_t run = tiles > 1 ? 1 : std::min(RoundUp(even, abreast), kBlockRows / tokens);
  const int64_t runs = CeilDiv(panels, run);
  pool.Run(blocks * runs, [&](int64_t task) {
    const int64_t block = task / runs, panel = task % runs * run;
    f(start(block), int(start(block + 1) - start(block)), panel,
      int(std::min(run, panels - panel)));
  });
}

}  // namespace ftops
