// How the threads share products: a task is a block of one's tokens and a run of its panels.
#pragma once

#include "matrix.h"

namespace ftops {

inline constexpr int kBlockTiles = 16, kBlockRows = kBlockTiles * kTileRows;

inline int64_t CountTokens(Gemms gemms) { return gemms.back().first + gemms.back().tokens; }

// Calls f(gemm, token) on every token of every product.
template <class F>
void ForEachToken(Pool& pool, Gemms gemms, F f) {
  pool.RunRows(CountTokens(gemms), gemms[0].matrix->inputs, [&](int64_t t) {
    const Gemm& gemm = std::ranges::upper_bound(gemms, t, {}, &Gemm::first)[-1];
    f(gemm, t - gemm.first);
  });
}

// Calls f(gemm, first token, tokens, first panel, panels). A thread's next task has the next
// panels, so its block of tokens stays in its cache. Only a lone tile of tokens gets more than one
// panel: a multiple of abreast(tokens), with at most kBlockRows totals in all.
template <class Abreast, class F>
void ForEachTask(Pool& pool, Gemms gemms, Abreast abreast, F f) {
  struct Cut {
    int64_t first_task, tiles, blocks, run, runs;
  };
  const int64_t panels = CountPanels(*gemms[0].matrix), all_panels = panels * gemms.size();
  const int64_t to_share = CeilDiv(4 * pool.threads(), all_panels);  // a few tasks for each thread
  // Runs are short enough for the threads to end together.
  const int64_t even = CeilDiv(all_panels, 1 + 32 * (pool.threads() - 1));

  thread_local Scratch<Cut> scratch;
  const std::span<Cut> cuts(scratch.Get(gemms.size()), gemms.size());
  int64_t tasks = 0;
  for (size_t i = 0; i < gemms.size(); ++i) {
    const int64_t tokens = gemms[i].tokens, tiles = CeilDiv(tokens, kTileRows);
    const int64_t blocks = std::clamp(to_share, CeilDiv(tiles, kBlockTiles), tiles);
    const int64_t run =
        tiles > 1 ? 1 : std::min(RoundUp(even, abreast(tokens)), kBlockRows / tokens);
    cuts[i] = {tasks, tiles, blocks, run, CeilDiv(panels, run)};
    tasks += blocks * cuts[i].runs;
  }

  pool.Run(tasks, [&](int64_t task) {
    const Cut& cut = std::ranges::upper_bound(cuts, task, {}, &Cut::first_task)[-1];
    const Gemm& gemm = gemms[&cut - cuts.data()];
    const auto start = [&](int64_t block) {
      return std::min(cut.tiles * block / cut.blocks * kTileRows, gemm.tokens);
    };
    const int64_t own = task - cut.first_task;
    const int64_t block = own / cut.runs, panel = own % cut.runs * cut.run;
    f(gemm, start(block), int(start(block + 1) - start(block)), panel,
      int(std::min(cut.run, panels - panel)));
  });
}

}  // namespace ftops
