// out = activation(x Wᵀ + bias) [* up] + residual_scale * residual
//
// x is [tokens, inputs], out is [tokens, outputs], and matrix.h has the layout of W. First x is
// converted to what the instruction set multiplies. Then a task takes a block of tokens and one
// panel, and walks down the panel in chunks: all the block's tiles use a chunk while it is in the
// core's own cache, and between them they fetch the next one from memory. A block of one tile has
// nothing to share, and reads straight through a run of panels.

#include "epilogue.h"
#include "fetch.h"
#include "inputs.h"
#include "tasks.h"

namespace ftops {
namespace {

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
// slow. Several whole panels can go abreast, each with a tile and kRows totals of its own.
template <class Stored, int kRows, int kPanels = 1, class Input, class Reader, class Ahead>
void Multiply(const Inputs<Input>& all_inputs, int64_t token, const Reader& start, Reader& end,
              Chunk chunk, float (*totals)[kTileColumns], Ahead& fetched) {
  constexpr int kDepth = Product<Stored>::kDepth;
  static_assert(kPanels == 1 || !kIsCoded<Stored>);
  Tile<Stored, kRows> tiles[kPanels];
  const Inputs<Input> inputs = all_inputs.From(token);
  Reader weights = start;
  Ahead ahead = fetched;
  const auto accumulate = [&](int64_t from, int64_t to) {
    for (int64_t k = from; k < to; k += kUnitDepth<Stored>) {
      ahead.FetchWithUnit();
      weights.Next([&](const Stored* unit) {
        Unroll<kPanels>([&](int p) {
          const Stored* own = unit + p * chunk.end * kTileColumns;
          Unroll<kUnitDepth<Stored> / kDepth>([&](int step) {
            tiles[p].Step(inputs.values + k + step * kDepth, inputs.stride,
                          [&](int c) { return own + (step * kTileColumns + c) * kDepth; });
          });
        });
      });
    }
  };
  const auto each = [&](auto f) {
    Unroll<kPanels>([&](int p) {
      tiles[p].Each([&](auto& sum, int r, int c) { f(sum, r, &totals[p * kRows + r][c]); });
    });
  };

  if constexpr (kIsInt8<Stored>) {
    if (chunk.first == 0) each([](auto, int, float* total) { Store(total, Vec{}); });
    for (int64_t k = chunk.first; k < chunk.end; k += kGroup) {
      const auto group = [&](int r) { return inputs.From(r).groups[k / kGroup]; };
      each([&]<class Sum>(Sum& sum, int r, float*) { sum = group(r).start - Sum{}; });
      accumulate(k, std::min(k + kGroup, chunk.end));
      asm volatile("" ::: "memory");  // or GCC keeps a second copy of the totals on the stack
      each([&](auto sum, int r, float* total) {
        Store(total, Fma(ToFloats(sum), Splat(group(r).scale), Load(total)));
      });
    }
  } else {
    each([&](Vec& sum, int, float* total) { sum = chunk.first ? Load(total) : Vec{}; });
    accumulate(chunk.first, chunk.end);
    each([](Vec sum, int, float* total) { Store(total, sum); });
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
  int done = 0;
  const auto multiply = [&]<int kPanels>() {
    for (; done + kPanels <= panels; done += kPanels) {
      auto weights = Read<Stored>(matrix, first.panel + done);
      Multiply<Stored, kRows, kPanels>(inputs, token, weights, weights, {0, Depth(matrix)},
                                       totals + done * kRows, ahead);
    }
  };
  if constexpr (std::same_as<Ahead, ByHardware> && PanelsAbreast(kRows) > 1) {
    multiply.template operator()<PanelsAbreast(kRows)>();
  }
  multiply.template operator()<1>();
  for (int p = 0; p < panels; ++p) {
    first.After(p).Finish(totals + p * kRows, token, kRows, inputs.shared);
  }
}

}  // namespace

void Linear(Pool& pool, Gemms gemms) {
  const Dtype dtype = gemms[0].matrix->dtype;
  if (dtype == Dtype::kQuantised) return quantised::Linear(pool, gemms);
  WithType(dtype, [&]<class Stored>(Stored) {
    const auto all_inputs = Prepare<Stored>(pool, gemms);
    const auto task = [&](const Gemm& gemm, int64_t token, int rows, int64_t panel, int panels) {
      const auto inputs = all_inputs.From(gemm.first);
      const Outputs outputs{*gemm.matrix, gemm.epilogue, panel, gemm.out};
      if (rows > kTileRows) return MultiplyBlock<Stored>(inputs, token, rows, outputs);
      WithConstant<kTileRows>(rows, [&](auto height) {
        WithLoneFetch<Stored, height>([&]<class Ahead>(std::type_identity<Ahead>) {
          MultiplyRun<Stored, height, Ahead>(inputs, token, outputs, panels);
        });
      });
    };
    ForEachTask(pool, gemms, PanelsAbreast, task);
  });
}

}  // namespace ftops
