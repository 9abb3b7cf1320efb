// out = activation(x Wᵀ + bias) [* up] + residual_scale * residual, for the W of layout.h.
//
// A task walks down a panel span by span. For a few tokens, memory sets the pace, and the
// codes go from there through registers straight into the products. For more, a span is unpacked
// once into the core's first cache, for all the tiles to read. Both ways do the same arithmetic in
// the same order, so they give the same bits.

#include "epilogue.h"
#include "quantised/header.h"
#include "quantised/inputs.h"
#include "quantised/readers.h"
#include "tasks.h"

namespace ftops::quantised {
namespace {

constexpr int kShortTile = 2;  // rows whose sums and totals all fit in registers

// How a span of any length is divided.
struct Division {
  Division(const Layout& layout, int run, int length)
      : runs(length / run),
        block_runs(layout.scheme.block / run),
        blocks(CeilDiv(runs, block_runs)),
        groups(CeilDiv(length, layout.scheme.group)),
        header_lines(layout.codes / 64),
        group_lines(CeilDiv(header_lines, groups)),
        subtracts(layout.subtracts()) {}

  int runs, block_runs, blocks, groups;
  int header_lines, group_lines;  // to fetch at once, or with each group's minimum
  bool subtracts;
};

// The same for a span that StoredHeader suits. Constants spare a few tokens the loops' upkeep. The
// groups that a short span lacks subtract zeros.
template <Shape kShape>
struct OneBlock {
  static constexpr int block_runs = kSpan / kShape.run, blocks = 1, groups = block_runs;
  static constexpr int group_lines = CeilDiv(kTileColumns, 16);

  int runs, header_lines;
  bool subtracts;
};

// Adds one span to a tile's totals.
template <Shape kShape, int kRows, class Reader, class Plain = Reader::Plain>
void Multiply(Reader weights, const auto& header, const Token<Plain>* x, const auto& division,
              float (*totals)[kTileColumns]) {
  using R = Runs<Plain>;
  using Input = Product<Plain>::Input;
  constexpr int kDepth = Product<Plain>::kDepth;
  constexpr int kUnrolled = kDepth > 1 ? kShape.run : kUnit;
  // Or GCC tries to keep a tall tile's totals in the registers that its sums need.
  const auto forget_memory = [] {
    if constexpr (kRows > kShortTile) asm volatile("" ::: "memory");
  };
  Tile<Plain, kRows> tile;
  const auto sum_run = [&](int64_t run) {
    if constexpr (std::same_as<Reader, UnpackedReader<Plain>>) {
      weights.FetchWithRun();
      // Each run also fetches a share of the next tile's inputs.
      constexpr int kLines = CeilDiv(kRows * sizeof(*x) * kShape.run, 64 * kSpan);
      const auto* next = reinterpret_cast<const char*>(x + kRows) + run * kLines * 64;
      Unroll<kLines>([&](int line) { PrefetchNear(next + 64 * line); });
    }
    tile.Each([&]<class Sum>(Sum& sum, int r, int) {
      sum = kShape.starts ? R::Begin(x[r].starts[run]) : Sum{};
    });
#pragma GCC unroll 1
    for (int i = 0; i < kShape.run; i += kUnrolled) {
      const int64_t k = run * kShape.run + i;
      Unroll<kUnrolled / kDepth>([&](int step) {
        weights.Step(step * kDepth, [&](const Plain* values) {
          tile.Step(x->values + k + step * kDepth, sizeof(*x) / sizeof(Input),
                    [&](int c) { return values + c * kDepth; });
        });
      });
      weights.Advance(kUnrolled);
    }
    forget_memory();
  };
  const auto add_block = [&](int64_t block, auto sum_at) {
    Unroll<kTileVecs>([&](int v) {
      const Vec scale = header.Scale(block, v);
      Unroll<kRows>([&](int r) {
        float* total = &totals[r][v * kLanes];
        Store(total, Fma(sum_at(r, v), scale * x[r].scales[block], Load(total)));
      });
    });
    forget_memory();
  };

  const int64_t runs = division.runs, block_runs = division.block_runs;
  for (int64_t run = 0, block = 0; block < division.blocks; ++block) {
    if constexpr (kShape.is_block) {
      sum_run(run++);
      add_block(block, [&](int r, int v) { return R::Value(tile.sums[r][v]); });
    } else {
      typename R::Weighted weighted[kRows][kTileVecs];
      tile.Each([&](auto, int r, int c) { weighted[r][c / kLanes] = typename R::Weighted{}; });
      if constexpr (kRows > kShortTile) asm volatile("" : : "r"(weighted) : "memory");
      const int64_t end = std::min(run + block_runs, runs);
      do {
        sum_run(run);
        Unroll<kTileVecs>([&](int v) {
          const auto factor = header.Factor(run, v);
          Unroll<kRows>(
              [&](int r) { weighted[r][v] = R::Add(weighted[r][v], tile.sums[r][v], factor); });
        });
        forget_memory();
      } while (++run < end);
      add_block(block, [&](int r, int v) { return ToFloats(weighted[r][v]); });
    }
  }

  if (!division.subtracts) return weights.FetchHeader(division.header_lines);
  Tile<float, kRows> rest;
  rest.Each([&](Vec& sum, int r, int c) { sum = Load(&totals[r][c]); });
  for (int64_t group = 0; group < division.groups; ++group) {
    weights.FetchHeader(division.group_lines);
    alignas(64) float minimums[kTileColumns];
    Unroll<kTileVecs>([&](int v) { Store(minimums + v * kLanes, header.Minimum(group, v)); });
    rest.Step(x->sums + group, sizeof(*x) / sizeof(float), [&](int c) { return minimums + c; });
  }
  rest.Each([&](Vec sum, int r, int c) { Store(&totals[r][c], sum); });
}

// Inlined among the code for the other tiles, the loop would lose its registers.
template <Shape kShape, int kRows, class Reader, class Plain = Reader::Plain>
[[gnu::noinline, gnu::flatten]] void MultiplyApart(Reader weights, const Header<Plain>& header,
                                                   const Token<Plain>* x, const Division& division,
                                                   float (*totals)[kTileColumns]) {
  Multiply<kShape, kRows>(weights, header, x, division, totals);
}

// One tile times a panel that StoredHeader suits.
template <Shape kShape, int kRows, class Codes, class Plain = Codes::Plain>
[[gnu::noinline, gnu::flatten]] void MultiplySpans(const Codes& codes, const Layout& layout,
                                                   const char* span, const char* far, int halvings,
                                                   const Token<Plain>* x, int64_t stride,
                                                   float (*totals)[kTileColumns]) {
  constexpr int kRuns = kSpan / kShape.run;
  Afar afar{far, halvings};
  Unroll<kRows>(
      [&](int r) { Unroll<kTileVecs>([&](int v) { Store(totals[r] + v * kLanes, Vec{}); }); });
  for (int left = layout.depth / kShape.run; left > 0; left -= kRuns) {
    const OneBlock<kShape> division{std::min(left, kRuns), layout.codes / 64, layout.subtracts()};
    const PackedReader<Codes> weights{codes, span + layout.codes, afar};
    Multiply<kShape, kRows>(weights, StoredHeader<Codes>(layout, span), x, division, totals);
    span += layout.span_bytes;
    afar.Advance(layout.span_bytes);
    x += stride;
  }
}

// The tokens from `first` on, times a panel of any scheme. Each span serves all tiles in turn.
template <Shape kShape, class Codes, class Plain = Codes::Plain>
void MultiplyBySpan(const Codes& codes, const Layout& layout, const Inputs<Plain>& inputs,
                    const Gemm& gemm, int64_t first, int rows, const Outputs& outputs,
                    float (*totals)[kTileColumns]) {
  const Division whole(layout, kShape.run, kSpan);
  const int run_lines = CeilDiv(layout.span_bytes, 64 * whole.runs * CeilDiv(rows, kTileRows));
  Header<Plain> header;
  alignas(64) Plain unpacked[kSpan * kTileColumns];
  std::fill_n(totals[0], rows * kTileColumns, 0);

  const char* span = layout.Panel(outputs.matrix, outputs.panel);
  for (int64_t k = 0; k < layout.depth; k += kSpan, span += layout.span_bytes) {
    const int length = layout.Length(k);
    const Division division = length == kSpan ? whole : Division(layout, kShape.run, length);
    const Token<Plain>* x = inputs.At(gemm, k, first);
    header.template Read<kShape>(layout, span);
    if (rows <= kTileRows) {
      const char* units = span + layout.codes;
      const PackedReader<Codes> weights{codes, units, {units + 2 * kAheadBytes}};
      WithConstant<kTileRows>(rows, [&](auto height) {
        MultiplyApart<kShape, height>(weights, header, x, division, totals);
      });
      continue;
    }
    UnpackUnits(codes, span + layout.codes, length / kUnit, unpacked);
    const char* next = span + layout.span_bytes;
    ForEachTile(rows, [&](auto height, int r) {
      const UnpackedReader<Plain> weights{unpacked, next, run_lines};
      next += 64 * run_lines * division.runs;
      if (k + length == layout.depth) outputs.Expect(first + r, height);
      if constexpr (2 * height >= kTileRows) {  // of two or more tiles, none is lower
        MultiplyApart<kShape, height>(weights, header, x + r, division, totals + r);
      }
    });
  }
}

// The tokens from `first` on, times one panel, in the faster way.
template <Shape kShape, class Codes, class Plain = Codes::Plain>
void MultiplyPanel(const Codes& codes, const Layout& layout, const Inputs<Plain>& inputs,
                   const Gemm& gemm, int64_t first, int rows, const Outputs& outputs,
                   float (*totals)[kTileColumns]) {
  if constexpr (!kShape.is_block && Codes::kBits <= 6) {
    // Each of two tiles unpacks for itself, which pays if that is cheap or hides their fetching.
    constexpr int kMostRows = (kFetchesAfar || Codes::kBits == 4 ? 2 : 1) * kTileRows;
    if (rows <= kMostRows && StoredHeader<Codes>::Suits(layout.scheme, kShape)) {
      outputs.Expect(first, rows);
      const char* panel = layout.Panel(outputs.matrix, outputs.panel);
      // Two tiles go down the panel in turn, and each fetches half of the next one.
      Afar afar{panel + layout.codes + 2 * kAheadBytes};
      if (rows > kTileRows) afar = {panel + layout.panel_bytes, 1};
      return ForEachTile(rows, [&](auto height, int r) {
        MultiplySpans<kShape, height>(codes, layout, panel, afar.at, afar.halvings,
                                      inputs.At(gemm, 0, first + r), gemm.tokens, totals + r);
        afar.Advance(layout.panel_bytes);
      });
    }
  }
  MultiplyBySpan<kShape>(codes, layout, inputs, gemm, first, rows, outputs, totals);
}

template <Shape kShape, class Codes>
void MultiplyAll(Pool& pool, Gemms gemms, const Codes& codes) {
  const auto inputs = Prepare<typename Codes::Plain>(pool, gemms, kShape.run);
  const auto task = [&](const Gemm& gemm, int64_t token, int rows, int64_t panel, int panels) {
    const Layout layout(gemm.matrix->scheme());
    const Outputs first{*gemm.matrix, gemm.epilogue, panel, gemm.out};
    alignas(64) float totals[kBlockRows][kTileColumns];
    for (int p = 0; p < panels; ++p) {
      MultiplyPanel<kShape>(codes, layout, inputs, gemm, token, rows, first.After(p),
                            totals + p * rows);
    }
    for (int p = 0; p < panels; ++p) first.After(p).Finish(totals + p * rows, token, rows, nullptr);
  };
  ForEachTask(pool, gemms, [](int) { return 1; }, task);
}

}  // namespace

void Linear(Pool& pool, Gemms gemms) {
  const Scheme& scheme = gemms[0].matrix->scheme();
  WithCodes(scheme, [&]<class Codes>(const Codes& codes) {
    WithShape<Codes>(scheme, [&]<Shape kShape>() { MultiplyAll<kShape>(pool, gemms, codes); });
  });
}

}  // namespace ftops::quantised
