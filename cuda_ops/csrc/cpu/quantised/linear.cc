// out = activation(x Wᵀ + bias) [* up] + residual_scale * residual, for the W of layout.h.
//
// A task walks down a panel span by span. For a few tokens, memory sets the pace, and the
// codes go from there through registers straight into the products. For more, a span is unpacked
// once into the core's first cache, for all the tiles to read. Both ways do the same arithmetic in
// the same order, so they give the same bits.

#include "epilogue.h"
#include "quantised/header.h"
#include "quantised/inputs.h"
#include "tasks.h"

namespace ftops::quantised {
namespace {

constexpr int kShortTile = 2;      // rows whose sums and totals all fit in registers
constexpr int kAheadBytes = 4096;  // how far ahead of their use a few tokens fetch the weights
// A Xeon's first cache can await too few lines to fill its path to memory, so the second helps.
constexpr bool kFetchesAfar = kLanes == 16;

// Where a tile is in fetching for the second cache. Each of two tiles goes at half the pace.
struct Afar {
  void Advance(int64_t bytes) { at += bytes >> halvings; }

  const char* at;
  int halvings = 0;
};

// Both readers go down a span. Step gives f the plain values of inputs i onwards, for one step of a
// tile, and Advance moves on by whole units.

template <class Codes>
struct PackedReader {
  using Plain = Codes::Plain;

  template <class F>
  void Step(int i, F f) const {
    constexpr int kInputBytes = kTileColumns * sizeof(Plain);
    constexpr int kVecs = Product<Plain>::kDepth * kInputBytes / sizeof(Vec);
    const int unit = i / kUnit * kUnitBytes<Codes>;
    constexpr int kLines = CeilDiv(kUnitBytes<Codes>, 64);
    const auto line_at = [](int input) { return CeilDiv(input * kLines, kUnit) * 64; };
    const int from = line_at(i % kUnit);
    FetchAhead(unit + from, line_at(i % kUnit + Product<Plain>::kDepth) - from);
    const int first = i % kUnit * kInputBytes / sizeof(Vec);
    BitVec values[kVecs];
    Unroll<kVecs>([&](int v) { values[v] = codes.Unpack(at + unit, first + v); });
    f(reinterpret_cast<const Plain*>(values));
  }
  void Advance(int inputs) { Skip(inputs / kUnit * kUnitBytes<Codes>); }

  // Some lines of the header that follows the codes. Memory would rest through the minimums.
  void FetchHeader(int lines) {
    FetchAhead(0, 64 * lines);
    Skip(64 * lines);
  }

  void FetchAhead(int first, int bytes) const {
    for (int line = first; line < first + bytes; line += 64) {
      if (kFetchesAfar) Prefetch(afar.at + line);
      PrefetchNear(at + kAheadBytes + line);
    }
  }
  void Skip(int bytes) {
    at += bytes;
    afar.Advance(bytes);
  }

  const Codes codes;
  const char* at;
  Afar afar;
};

template <class PlainType>
struct UnpackedReader {
  using Plain = PlainType;

  template <class F>
  void Step(int i, F f) const {
    f(at + i * kTileColumns);
  }
  void Advance(int inputs) { at += inputs * kTileColumns; }

  // A run's share of the next span. In a burst, the hints would hold up the arithmetic.
  void FetchWithRun() {
    for (int line = 0; line < lines; ++line, next += 64) PrefetchNear(next);
  }

  void FetchHeader(int) {}

  const Plain* at;
  const char* next;
  int lines;
};

// How a span of any length is divided, in runs.
struct Division {
  Division(const Layout& layout, int runs, int block_runs, int groups)
      : runs(runs),
        block_runs(block_runs),
        subtracted(layout.subtracts() ? groups : 0),
        header_lines(CeilDiv(layout.codes / 64, std::max(subtracted, 1))) {}

  int runs, block_runs;
  int subtracted;    // the groups that have a minimum
  int header_lines;  // to fetch with each of those, or else at once
};

// Adds one span to a tile's totals.
template <Shape kShape, int kRows, class Reader, class Plain = Reader::Plain>
void Multiply(Reader weights, const auto& header, const Token<Plain>* x, const Division& division,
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
  for (int64_t run = 0, block = 0; run < runs; ++block) {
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

  if (!division.subtracted) return weights.FetchHeader(division.header_lines);
  Tile<float, kRows> rest;
  rest.Each([&](Vec& sum, int r, int c) { sum = Load(&totals[r][c]); });
  for (int64_t group = 0; group < division.subtracted; ++group) {
    weights.FetchHeader(division.header_lines);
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
                                                   const char* span, Afar afar,
                                                   const Token<Plain>* x, int64_t stride,
                                                   float (*totals)[kTileColumns]) {
  constexpr int kRuns = kSpan / kShape.run;
  for (int left = layout.depth / kShape.run; left > 0; left -= kRuns) {
    const int runs = std::min(left, kRuns);
    const Division division(layout, runs, kRuns, runs);
    const PackedReader<Codes> weights{codes, span + layout.codes, afar};
    Multiply<kShape, kRows>(weights, StoredHeader<Plain>(layout, span), x, division, totals);
    span += layout.span_bytes;
    afar.Advance(layout.span_bytes);
    x += stride;
  }
}

// The tokens from `first` on, times one panel.
template <Shape kShape, class Codes, class Plain = Codes::Plain>
void MultiplyPanel(const Codes& codes, const Layout& layout, const Inputs<Plain>& inputs,
                   const Gemm& gemm, int64_t first, int rows, const Outputs& outputs,
                   float (*totals)[kTileColumns]) {
  const auto divide = [&](int length) {
    const Scheme& scheme = layout.scheme;
    return Division(layout, length / kShape.run, scheme.block / kShape.run,
                    CeilDiv(length, scheme.group));
  };
  const Division whole = divide(kSpan);
  const int run_lines = CeilDiv(layout.span_bytes, 64 * whole.runs * CeilDiv(rows, kTileRows));
  Header<Plain> header;
  alignas(64) Plain unpacked[kSpan * kTileColumns];
  std::fill_n(totals[0], rows * kTileColumns, 0);

  const char* span = layout.Panel(outputs.matrix, outputs.panel);
  if constexpr (!kShape.is_block && Codes::kBits <= 6) {
    constexpr int kMostRows = (kFetchesAfar ? 2 : 1) * kTileRows;
    if (rows <= kMostRows && StoredHeader<Plain>::Suits(layout.scheme, kShape)) {
      // Two tiles go down the panel in turn, and each fetches half of the next one.
      Afar afar{span + layout.codes + 2 * kAheadBytes};
      if (rows > kTileRows) afar = {span + layout.panel_bytes, 1};
      return ForEachTile(rows, [&](auto height, int r) {
        const Token<Plain>* x = inputs.At(gemm, 0, first + r);
        MultiplySpans<kShape, height>(codes, layout, span, afar, x, gemm.tokens, totals + r);
        afar.Advance(layout.panel_bytes);
      });
    }
  }
  for (int64_t k = 0; k < layout.depth; k += kSpan, span += layout.span_bytes) {
    const int length = layout.Length(k);
    const Division division = length == kSpan ? whole : divide(length);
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
