// out = activation(x Wᵀ + bias) [* up] + residual_scale * residual, for the W of layout.h.
//
// A task walks down a panel span by span. For a few tokens, memory sets the pace, and the codes go
// from there through registers straight into the products. For more, a span is unpacked once into
// the core's first cache, for all the tiles to read. Both ways do the same arithmetic in the same
// order, so they give the same bits.

#include "epilogue.h"
#include "quantised/inputs.h"
#include "tasks.h"

namespace ftops::quantised {
namespace {

constexpr int kMostDirectRows = 2;

// A span's header, as vectors that are ready to multiply.
template <class Plain>
struct Header {
  static constexpr int kMost = kSpan / kUnit;

  template <Shape kShape>
  void Read(const Layout& layout, const char* span, int length) {
    const Scheme& scheme = layout.scheme;
    const int per_block = std::countr_zero(unsigned(scheme.block / scheme.group));
    const int per_group = std::countr_zero(unsigned(scheme.group / kShape.run));
    const auto each = [](int count, auto f) {
      for (int i = 0; i < count; ++i) Unroll<kTileVecs>([&](int v) { f(i, v); });
    };
    const auto at = [](int i, int v) { return i * kTileColumns + v * kLanes; };

    const int runs = length / kShape.run, groups = ((runs - 1) >> per_group) + 1;
    Vec block_minimums[kMost][kTileVecs];
    WithFloatType(scheme.scale_dtype, [&]<class Scale>(Scale) {
      each(((groups - 1) >> per_block) + 1, [&](int block, int v) {
        scales[block][v] = layout.Scales<Scale>(span, at(block, v));
        if (layout.subtracts())
          block_minimums[block][v] = layout.Minimums<Scale>(span, at(block, v));
      });
    });
    if constexpr (!kShape.is_block) {
      each(runs, [&](int run, int v) {
        factors[run][v] = Runs<Plain>::Factor(layout.Factors(span, at(run >> per_group, v)));
      });
    }
    subtracted = layout.subtracts() ? groups : 0;
    each(subtracted, [&](int group, int v) {
      const Vec offsets = ToFloats(layout.Offsets(span, at(group, v)));
      minimums[group][v] = block_minimums[group >> per_block][v] * offsets;
    });
    if (scheme.bits == 5 && scheme.zero == 0) {  // see Centre
      each(subtracted, [&](int group, int v) {
        const Vec middle = ToFloats(layout.Factors(span, at(group, v)) * Centre(scheme));
        minimums[group][v] -= scales[group >> per_block][v] * middle;
      });
    }
  }

  Vec scales[kMost][kTileVecs];                     // of each block
  Runs<Plain>::Weighted factors[kMost][kTileVecs];  // of each run
  Vec minimums[kMost][kTileVecs];                   // of each group, times its offset
  int subtracted;                                   // the groups that have one
};

// Both readers give f the plain values of one step of a tile: those of inputs k + i onwards, where
// k starts a unit.

template <class Codes>
struct PackedReader {
  using Plain = Codes::Plain;

  template <class F>
  void Step(int64_t k, int i, F f) const {
    constexpr int kInputBytes = kTileColumns * sizeof(Plain);
    constexpr int kVecs = Product<Plain>::kDepth * kInputBytes / sizeof(Vec);
    const char* unit = span + (uint64_t(k) / kUnit + i / kUnit) * kUnitBytes<Codes>;
    if (i % kUnit == 0) {
      Unroll<CeilDiv(kUnitBytes<Codes>, 64)>(
          [&](int line) { Hint<3>(unit + distance + 64 * line); });
    }
    BitVec values[kVecs];
    Unroll<kVecs>(
        [&](int v) { values[v] = codes.Unpack(unit, i % kUnit * kInputBytes / sizeof(Vec) + v); });
    f(reinterpret_cast<const Plain*>(values));
  }

  const Codes codes;
  const char* span;
  int64_t distance;
};

template <class PlainType>
struct UnpackedReader {
  using Plain = PlainType;

  template <class F>
  void Step(int64_t k, int i, F f) const {
    f(span + (k + i) * kTileColumns);
  }

  const Plain* span;
};

// Adds one span to a tile's totals.
template <Shape kShape, int kRows, class Reader, class Plain = Reader::Plain>
[[gnu::noinline, gnu::flatten]] void Multiply(const Reader weights, const Header<Plain>& header,
                                              const Token<Plain>* x, int length, int block_length,
                                              float (*totals)[kTileColumns]) {
  using R = Runs<Plain>;
  using Input = Product<Plain>::Input;
  constexpr int kDepth = Product<Plain>::kDepth;
  constexpr int kUnrolled = kDepth > 1 ? kShape.run : kUnit;
  // Or GCC tries to keep a tall tile's totals in the registers that its sums need.
  const auto forget_memory = [] {
    if constexpr (kRows > kMostDirectRows) asm volatile("" ::: "memory");
  };
  Tile<Plain, kRows> tile;
  const auto sum_run = [&](int64_t run) {
    tile.Each([&]<class Sum>(Sum& sum, int r, int) {
      sum = kShape.starts ? R::Begin(x[r].starts[run]) : Sum{};
    });
#pragma GCC unroll 1
    for (int64_t k = run * kShape.run; k < (run + 1) * kShape.run; k += kUnrolled) {
      Unroll<kUnrolled / kDepth>([&](int step) {
        weights.Step(k, step * kDepth, [&](const Plain* values) {
          tile.Step(x->values + k + step * kDepth, sizeof(*x) / sizeof(Input),
                    [&](int c) { return values + c * kDepth; });
        });
      });
    }
    forget_memory();
  };
  const auto add_block = [&](int64_t block, Vec sum, int r, int c) {
    const Vec scale = header.scales[block][c / kLanes] * x[r].scales[block];
    Store(&totals[r][c], Fma(sum, scale, Load(&totals[r][c])));
  };

  const int64_t runs = length / kShape.run, block_runs = block_length / kShape.run;
  for (int64_t run = 0, block = 0; run < runs; ++block) {
    if constexpr (kShape.is_block) {
      sum_run(run++);
      tile.Each([&](auto sum, int r, int c) { add_block(block, R::Value(sum), r, c); });
      forget_memory();
    } else {
      typename R::Weighted weighted[kRows][kTileVecs];
      tile.Each([&](auto, int r, int c) { weighted[r][c / kLanes] = typename R::Weighted{}; });
      if constexpr (kRows > kMostDirectRows) asm volatile("" : : "r"(weighted) : "memory");
      for (const int64_t end = std::min(run + block_runs, runs); run < end; ++run) {
        sum_run(run);
        tile.Each([&](auto sum, int r, int c) {
          auto& total = weighted[r][c / kLanes];
          total = R::Add(total, sum, header.factors[run][c / kLanes]);
        });
        forget_memory();
      }
      tile.Each(
          [&](auto, int r, int c) { add_block(block, ToFloats(weighted[r][c / kLanes]), r, c); });
    }
  }

  if (header.subtracted) {
    Tile<float, kRows> rest;
    rest.Each([&](Vec& sum, int r, int c) { sum = Load(&totals[r][c]); });
    for (int64_t group = 0; group < header.subtracted; ++group) {
      const auto* minimums = reinterpret_cast<const float*>(header.minimums[group]);
      rest.Step(x->sums + group, sizeof(*x) / sizeof(float), [&](int c) { return minimums + c; });
    }
    rest.Each([&](Vec sum, int r, int c) { Store(&totals[r][c], sum); });
  }
}

int Env(const char* n, int d) {
  const char* v = getenv(n);
  return v ? atoi(v) : d;
}
const int kDistance = Env("DIST", 2048), kAbreast = Env("ABREAST", 1), kDirect = Env("DIRECT", 2);

// A block of tokens times a run of panels.
template <Shape kShape, class Codes, class Plain = Codes::Plain>
void MultiplyTask(const Codes& codes, const Layout& layout, const Token<Plain>* inputs,
                  int64_t tokens, int64_t token, int rows, const Outputs& first, int panels) {
  alignas(64) float totals[kBlockRows][kTileColumns];
  std::fill_n(totals[0], rows * panels * kTileColumns, 0);
  alignas(64) Plain unpacked[kSpan * kTileColumns];
  Header<Plain> header;
  const int block = layout.scheme.block;
  const int tiles = CeilDiv(rows, kTileRows);

  for (int p0 = 0; p0 < panels; p0 += kAbreast) {
    for (int64_t k = 0; k < layout.depth; k += kSpan) {
      for (int p = p0; p < std::min(panels, p0 + kAbreast); ++p) {
        const char* span =
            layout.Panel(first.matrix, first.panel + p) + k / kSpan * layout.span_bytes;
        const Token<Plain>* x = inputs + k / kSpan * tokens + token;
        const int length = layout.Length(k);
        header.template Read<kShape>(layout, span, length);
        if (rows <= kDirect) {
          for (int at = 0; at < layout.codes; at += 64) Hint<3>(span + at + kDistance);
          const PackedReader<Codes> weights{codes, span + layout.codes, kDistance};
          WithConstant<kMostDirectRows>(rows, [&](auto height) {
            Multiply<kShape, height>(weights, header, x, length, block, totals + p * rows);
          });
          continue;
        }
        UnpackUnits(codes, span + layout.codes, length / kUnit, unpacked);
        const char* next = span + layout.span_bytes;
        const int share = CeilDiv(layout.span_bytes / 64 + 1, tiles);
        ForEachTile(rows, [&](auto height, int r) {
          for (int line = 0; line < share; ++line, next += 64) Prefetch(next);
          Multiply<kShape, height>(UnpackedReader<Plain>{unpacked}, header, x + r, length, block,
                                   totals + p * rows + r);
        });
      }
    }
  }
  for (int p = 0; p < panels; ++p) first.After(p).Finish(totals + p * rows, token, rows, nullptr);
}

}  // namespace

void Linear(Pool& pool, Rows x, const Matrix& matrix, const Epilogue& epilogue, float* out) {
  if (x.count == 0) return;
  const Layout layout(matrix.scheme());
  WithCodes(layout.scheme, [&]<class Codes>(const Codes& codes) {
    WithShape<Codes>(layout.scheme, [&]<Shape kShape>() {
      const auto* inputs = Prepare<typename Codes::Plain>(pool, x, layout, kShape.run);
      ForEachTask(
          pool, matrix, x.count, kAbreast, [&](int64_t token, int rows, int64_t panel, int panels) {
            const Outputs outputs{matrix, epilogue, panel, out};
            MultiplyTask<kShape>(codes, layout, inputs, x.count, token, rows, outputs, panels);
          });
    });
  });
}

}  // namespace ftops::quantised
