// out = activation(x Wᵀ + bias) [* up] + residual_scale * residual
//
// x is [tokens, inputs], out is [tokens, outputs], and matrix.h has the layout of W. First x is
// converted to what the instruction set multiplies. Then a task takes a block of tokens and one
// panel, and walks down the panel in chunks: all the block's tiles use a chunk while it is in the
// core's own cache, and between them they fetch the next one from memory. A thread's next task is
// the next panel, so its block of x stays in that cache too.

#include "epilogue.h"
#include "fetch.h"
#include "inputs.h"

namespace ftops {
namespace {

constexpr int kBlockTiles = 16;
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
[[gnu::noinline, gnu::flatten]] void Multiply(const Inputs<Input>& all_inputs, int64_t token,
                                              const Reader& start, Reader& end, Chunk chunk,
                                              float (*totals)[kTileColumns], Ahead& fetched) {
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
  fetched.next = ahead.next;
  end = weights;
}

// One task: `rows` tokens from `token` on, times one panel.
template <class Stored, Fetch kFetch, class Input>
void MultiplyPanel(const Inputs<Input>& inputs, int64_t token, int rows, const Matrix& matrix,
                   const Outputs& outputs) {
  constexpr int kLineBytes = kIsCoded<Stored> ? 64 * kCodedVecs / kUnitVecs : 64;
  const int64_t depth = Depth(matrix), tiles = CeilDiv(rows, kTileRows);
  const int64_t chunks = CeilDiv(depth * kTileColumns, kChunkValues);
  const int64_t longest = RoundUp(CeilDiv(depth, chunks), kGroup);
  thread_local Scratch<Stored> scratch;
  constexpr bool kMayCopy = kIsCoded<Stored> && kFetch == Fetch::kInTurns;
  const bool copies = kMayCopy && tiles > kDecodingTiles;
  Words* copy = copies ? reinterpret_cast<Words*>(scratch.Get(kChunkValues)) : nullptr;
  const PlainReader<Stored> copied{copy};
  alignas(64) float totals[kBlockTiles * kTileRows][kTileColumns];

  auto weights = Read<Stored>(matrix, outputs.panel);
  for (int64_t k = 0; k < depth; k += longest) {
    const Chunk chunk{k, std::min(k + longest, depth)};
    const bool last = chunk.end == depth;
    const int64_t length = chunk.end - k, next = std::min(longest, depth - chunk.end % depth);
    const int64_t bytes = length / kUnitDepth<Stored> * kUnitLines * kLineBytes;
    const auto start = weights;
    Ahead<kFetch> ahead(start.at, bytes, CeilDiv(kLineBytes * next, tiles * length), kLineBytes);
    ForEachTile<kFetch == Fetch::kByHardware ? kHardwareRows : kTileRows>(
        rows, [&](auto height, int r) {
          const auto multiply = [&](const auto& from, auto& to) {
            Multiply<Stored, height>(inputs, token + r, from, to, chunk, totals + r, ahead);
          };
          if (last) outputs.Expect(token + r, height);
          if (!copies) {
            multiply(start, weights);
          } else if constexpr (kMayCopy) {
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

}  // namespace

void Linear(Pool& pool, Rows x, const Matrix& matrix, const Epilogue& epilogue, float* out) {
  const int64_t panels = CountPanels(matrix), tiles = CeilDiv(x.count, kTileRows);
  const int64_t to_share = CeilDiv(4 * pool.threads(), panels);  // a few tasks for each thread
  const int64_t blocks = std::clamp(to_share, CeilDiv(tiles, kBlockTiles), tiles);
  const auto start = [&](int64_t block) {
    return std::min(tiles * block / blocks * kTileRows, x.count);
  };
  WithType(matrix.dtype, [&]<class Stored>(Stored) {
    const auto inputs = Prepare<Stored>(pool, x, matrix);
    pool.Run(blocks * panels, [&](int64_t task) {
      const int64_t block = task / panels, token = start(block);
      const int rows = start(block + 1) - token;
      WithFetch(rows, [&](auto fetch) {
        MultiplyPanel<Stored, fetch>(inputs, token, rows, matrix,
                                     {matrix, epilogue, task % panels, out});
      });
    });
  });
}

}  // namespace ftops
