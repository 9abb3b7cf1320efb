// out = activation(x Wᵀ + bias) [* up] + residual_scale * residual
//
// x is [tokens, inputs], out is [tokens, outputs], and matrix.h has the layout of W. First x is
// converted to what the instruction set multiplies. Then a task takes a block of tokens and one
// panel, and walks down the panel in chunks: all the block's tiles use a chunk while it is in the
// core's own cache, and between them they fetch the next one from memory. A thread's next task is
// the next panel, so its block of x stays in that cache too. A block of one tile has nothing to
// share, and reads straight through a run of panels.

#include "epilogue.h"
#include "fetch.h"
#include "inputs.h"

namespace ftops {
namespace {

constexpr int kBlockTiles = 16, kBlockRows = kBlockTiles * kTileRows;
constexpr int kChunkValues = 65536;

// Inputs `first` to `end` - 1.
struct Chunk {
  int64_t first, end;
};

// With more tiles than this, the first one decodes a chunk and leaves a copy for the others.
constexpr int kDecodingTiles = 2;

struct CopyingReader {
  template <class F>
  void Next(F f) {
    source.Next([&](const Bfloat16* unit) {
      Unroll<kUnitVecs>([&](int v) { *copy++ = reinterpret_cast<const Words*>(unit)[v]; });
      f(unit);
    });
  }

  CodedReader source;
  Words* copy;
};

// Adds a chunk to a tile's totals, which the first chunk starts. The arguments are references,
// because a copy would wait for every store before it, and those of the last tile's outputs are
// slow.
template <class Stored, int kRows, class Input, class Reader, class Ahead>
void Multiply(const Inputs<Input>& all_inputs, int64_t token, const Reader& start, Reader& end,
              Chunk chunk, float (*totals)[kTileColumns], Ahead& fetched) {
  constexpr int kDepth = Product<Stored>::kDepth;
  Tile<Stored, kRows> tile;
  const Inputs<Input> inputs = all_inputs.From(token);
  Reader weights = start;
  Ahead ahead = fetched;
  const auto accumulate = [&](int64_t from, int64_t to) {
    for (int64_t k = from; k < to; k += kUnitDepth<Stored>) {
      ahead.FetchWithUnit();
      weights.Next([&](const Stored* unit) {
        Unroll<kUnitDepth<Stored> / kDepth>([&](int step) {
          tile.Step(inputs.values + k + step * kDepth, inputs.stride,
                    [&](int c) { return unit + (step * kTileColumns + c) * kDepth; });
        });
      });
    }
  };

  if constexpr (kIsQuantised<Stored>) {
    if (chunk.first == 0) tile.Each([&](auto, int r, int c) { Store(&totals[r][c], Vec{}); });
    for (int64_t k = chunk.first; k < chunk.end; k += kGroup) {
      const auto group = [&](int r) { return inputs.From(r).groups[k / kGroup]; };
      tile.Each([&]<class Sum>(Sum& sum, int r, int) { sum = group(r).start - Sum{}; });
      accumulate(k, std::min(k + kGroup, chunk.end));
      asm volatile("" ::: "memory");  // or GCC keeps a second copy of the totals on the stack
      tile.Each([&](auto sum, int r, int c) {
        Store(&totals[r][c], Fma(ToFloats(sum), Splat(group(r).scale), Load(&totals[r][c])));
      });
    }
  } else {
    tile.Each([&](Vec& sum, int r, int c) { sum = chunk.first ? Load(&totals[r][c]) : Vec{}; });
    accumulate(chunk.first, chunk.end);
    tile.Each([&](Vec sum, int r, int c) { Store(&totals[r][c], sum); });
  }
  fetched = ahead;
  end = weights;
}

// Inlined among the code for the other tiles, the loop would lose its registers.
template <class Stored, int kRows, class... Arguments>
[[gnu::noinline, gnu::flatten]] void MultiplyApart(Arguments&&... arguments) {
  Multiply<Stored, kRows>(arguments...);
}

// Several tiles of tokens, from `token` on, times one panel.
template <class Stored, class Input>
void MultiplyBlock(const Inputs<Input>& inputs, int64_t token, int rows, const Outputs& outputs) {
  const int64_t depth = Depth(outputs.matrix), tiles = CeilDiv(rows, kTileRows);
  const int64_t chunks = CeilDiv(depth * kTileColumns, kChunkValues);
  const int64_t longest = RoundUp(CeilDiv(depth, chunks), kGroup);
  thread_local Scratch<Stored> scratch;
  const bool copies = kIsCoded<Stored> && tiles > kDecodingTiles;
  Words* copy = copies ? reinterpret_cast<Words*>(scratch.Get(kChunkValues)) : nullptr;
  const PlainReader<Stored> copied{copy};
  alignas(64) float totals[kBlockRows][kTileColumns];

  auto weights = Read<Stored>(outputs.matrix, outputs.panel);
  for (int64_t k = 0; k < depth; k += longest) {
    const Chunk chunk{k, std::min(k + longest, depth)};
    const bool last = chunk.end == depth;
    const int64_t length = chunk.end - k, next = std::min(longest, depth - chunk.end % depth);
    const auto start = weights;
    InTurns ahead{start.at + length / kUnitDepth<Stored> * kStoredVecs<Stored>,
                  CeilDiv(kLineBytes<Stored> * next, tiles * length)};
    ForEachTile(rows, [&](auto height, int r) {
      const auto multiply = [&](const auto& from, auto& to) {
        MultiplyApart<Stored, height>(inputs, token + r, from, to, chunk, totals + r, ahead);
      };
      if (last) outputs.Expect(token + r, height);
      if (!copies) {
        multiply(start, weights);
      } else if constexpr (kIsCoded<Stored>) {
        if (r == 0) {
          CopyingReader copying{start, copy};
          multiply(copying, copying);
          weights = copying.source;
        } else {
          PlainReader<Stored> after;
          multiply(copied, after);
        }
      }
      if (last) outputs.Finish(totals + r, token + r, height, inputs.shared);
    });
  }
}

// One tile of tokens times a run of panels. Memory sets the pace, and it idles while the core does
// anything but read. So the outputs wait until the whole run is read, which saves a tenth.
template <class Stored, int kRows, class Ahead, class Input>
[[gnu::noinline, gnu::flatten]] void MultiplyRun(const Inputs<Input>& inputs, int64_t token,
                                                 const Outputs& first, int panels) {
  const Matrix& matrix = first.matrix;
  alignas(64) float totals[kBlockRows][kTileColumns];
  Ahead ahead{Panel<Stored>(matrix, first.panel)};
  for (int p = 0; p < panels; ++p) {
    auto weights = Read<Stored>(matrix, first.panel + p);
    Multiply<Stored, kRows>(inputs, token, weights, weights, {0, Depth(matrix)}, totals + p * kRows,
                            ahead);
  }
  for (int p = 0; p < panels; ++p) {
    first.After(p).Finish(totals + p * kRows, token, kRows, inputs.shared);
  }
}

}  // namespace

void Linear(Pool& pool, Rows x, const Matrix& matrix, const Epilogue& epilogue, float* out) {
  if (x.count == 0) return;
  const int64_t panels = CountPanels(matrix), tiles = CeilDiv(x.count, kTileRows);
  const int64_t to_share = CeilDiv(4 * pool.threads(), panels);  // a few tasks for each thread
  const int64_t blocks = std::clamp(to_share, CeilDiv(tiles, kBlockTiles), tiles);
  const auto start = [&](int64_t block) {
    return std::min(tiles * block / blocks * kTileRows, x.count);
  };
  // Runs are short enough for the threads to end together.
  const int64_t even = CeilDiv(panels, 1 + 32 * (pool.threads() - 1));
  const int64_t run = tiles > 1 ? 1 : std::min(even, kBlockRows / x.count);
  const int64_t runs = CeilDiv(panels, run);

  WithType(matrix.dtype, [&]<class Stored>(Stored) {
    const auto inputs = Prepare<Stored>(pool, x, matrix);
    pool.Run(blocks * runs, [&](int64_t task) {
      const int64_t block = task / runs, token = start(block);
      const int rows = start(block + 1) - token;
      const Outputs outputs{matrix, epilogue, task % runs * run, out};
      if (rows > kTileRows) return MultiplyBlock<Stored>(inputs, token, rows, outputs);
      WithConstant<kTileRows>(rows, [&](auto height) {
        WithLoneFetch<Stored, height>([&]<class Ahead>(std::type_identity<Ahead>) {
          MultiplyRun<Stored, height, Ahead>(inputs, token, outputs,
                                             std::min(run, panels - outputs.panel));
        });
      });
    });
  });
}

}  // namespace ftops
