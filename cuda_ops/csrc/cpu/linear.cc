// out = activation(x Wᵀ + bias) [* up] + residual_scale * residual
//
// x is [tokens, inputs], out is [tokens, outputs], and matrix.h has the layout of W. First x is
// converted to what the instruction set multiplies. Then a task takes one panel and a block of
// tokens, and walks down the panel in chunks: all the block's tiles use a chunk while it is in
// the nearest cache, and between them they fetch the next one from memory.

#include "matrix.h"

namespace ftops {
namespace {

constexpr int kBlockRows = 8 * kTileRows;
constexpr int kChunkBytes = 32768;
constexpr int kOnceBytes = 8192;  // how far ahead to fetch weights that only one tile will read
constexpr int kGroup = 128;       // quantised inputs that share a scale

template <class Stored>
struct Inputs {
  using Input = Product<Stored>::Input;

  struct Group {
    float scale;
    // What cancels kQuantisedZero in the group's dot product with any column.
    std::remove_cvref_t<decltype(typename Product<Stored>::Sum{}[0])> start;
  };

  Inputs From(int64_t token) const {
    return {values + token * stride, stride, groups + token * group_stride, group_stride,
            shared + token};
  }

  Input* values;
  int64_t stride;
  // The rest is for quantised matrices.
  Group* groups;
  int64_t group_stride;
  float* shared;  // x · mean, which is part of every output
};

void QuantiseToken(const float* x, const Matrix& matrix, const Inputs<Quantised>& token) {
  const int64_t depth = matrix.depth();
  const Scales scales(matrix);
  Vec shared = {};
  for (int64_t first = 0; first < depth; first += kGroup) {
    const int64_t count = std::min<int64_t>(kGroup, depth - first);
    float values[kGroup];
    Convert(x + first, matrix.inputs - first, values, count);
    for (int64_t k = 0; k < count; k += kLanes) {
      shared = Fma(Load(values + k), Load(scales.mean + first + k), shared);
      Store(values + k, Load(values + k) * Load(scales.spread + first + k));
    }
    Mix(values, count);
    const Rounded rounded = Quantise(values, count, token.values + first, 0);
    token.groups[first / kGroup].scale = rounded.scale;
    token.groups[first / kGroup].start = -kQuantisedZero * rounded.sum;
  }
  *token.shared = ReduceSum(shared);
}

template <class Stored>
Inputs<Stored> Prepare(Pool& pool, Rows x, const Matrix& matrix) {
  using In = Inputs<Stored>;
  thread_local Scratch<typename In::Input> values;
  thread_local Scratch<typename In::Group> groups;
  thread_local Scratch<float> shared;
  const int64_t depth = matrix.depth(), group_stride = CeilDiv(depth, kGroup);
  const int64_t stride = depth + 64 / sizeof(typename In::Input);  // a cache set for each row
  const In inputs{values.Get(x.count * stride), stride, groups.Get(x.count * group_stride),
                  group_stride, shared.Get(x.count)};
  pool.RunRows(x.count, depth, [&](int64_t t) {
    if constexpr (kIsQuantised<Stored>) {
      QuantiseToken(x[t], matrix, inputs.From(t));
    } else {
      Convert(x[t], x.width, inputs.From(t).values, depth);
    }
  });
  return inputs;
}

enum class Fetch { kToShare, kOnce, kByHardware };

// How best to fetch weights that only one tile will read. On Zen 4 any hint costs 10%.
Fetch FetchForOneTile() {
#ifdef __x86_64__
  if (__builtin_cpu_is("amdfam19h")) return Fetch::kByHardware;
  if (__builtin_cpu_is("amd")) return Fetch::kOnce;
#endif
  return Fetch::kToShare;
}

// Memory to fetch while multiplying, and how far to move on with each cache line multiplied.
struct Ahead {
  const char* next;
  int64_t pace;
  Fetch fetch;
};

// Adds inputs `first` to `end` - 1 to a tile's totals, and returns how far it has fetched.
template <class Stored, int kRows>
[[gnu::noinline, gnu::flatten]] const char* Multiply(const Inputs<Stored> inputs,
                                                     const Stored* panel, int64_t first,
                                                     int64_t end, float (*totals)[kTileColumns],
                                                     Ahead ahead) {
  constexpr int kDepth = Product<Stored>::kDepth;
  constexpr int kStepBytes = kTileColumns * kDepth * sizeof(Stored);
  constexpr int kStepsPerLine = CeilDiv(64, kStepBytes);
  Tile<Stored, kRows> tile;
  const auto accumulate = [&](int64_t from, int64_t to) {
    for (int64_t k = from; k < to; k += kDepth * kStepsPerLine) {
      Unroll<CeilDiv(kStepBytes, 64)>([&](int) {
        if (ahead.fetch == Fetch::kToShare) Prefetch(ahead.next);
        if (ahead.fetch == Fetch::kOnce) PrefetchOnce(ahead.next);
        ahead.next += ahead.pace;
      });
      Unroll<kStepsPerLine>([&](int step) {
        const int64_t at = k + step * kDepth;
        tile.Step(inputs.values + at, inputs.stride,
                  [&](int c) { return panel + at * kTileColumns + c * kDepth; });
      });
    }
  };

  if constexpr (kIsQuantised<Stored>) {
    for (int64_t k = first; k < end; k += kGroup) {
      const auto group = [&](int r) { return inputs.From(r).groups[k / kGroup]; };
      tile.Each([&]<class Sum>(Sum& sum, int r, int) { sum = group(r).start - Sum{}; });
      accumulate(k, std::min(k + kGroup, end));
      asm volatile("" ::: "memory");  // or GCC keeps a second copy of the totals on the stack
      tile.Each([&](auto sum, int r, int c) {
        Store(&totals[r][c], Fma(ToFloats(sum), Splat(group(r).scale), Load(&totals[r][c])));
      });
    }
  } else {
    tile.Each([&](Vec& sum, int r, int c) { sum = Load(&totals[r][c]); });
    accumulate(first, end);
    tile.Each([&](Vec sum, int r, int c) { Store(&totals[r][c], sum); });
  }
  return ahead.next;
}

// The normal distribution function, from formula 7.1.26 of Abramowitz and Stegun.
Vec NormalCdf(Vec x) {
  const Vec t = 1 / Fma(Abs(x), Splat(0.3275911f / std::numbers::sqrt2_v<float>), Splat(1));
  const Vec series =
      Polynomial(t, 1.061405429f, -1.453152027f, 1.421413741f, -0.284496736f, 0.254829592f);
  const Vec tail = 0.5f * t * series * Exp(-0.5f * x * x);
  return x < 0 ? tail : 1 - tail;
}

inline Vec Activate(Activation activation, Vec x) {
  switch (activation) {
    case Activation::kGelu:
      return x * NormalCdf(x);
    case Activation::kGeluTanh:  // (1 + tanh(y)) / 2 = sigmoid(2y)
      return x / (1 + Exp(-1.5957691216f * x * Fma(x * x, Splat(0.044715f), Splat(1))));
    case Activation::kRelu:
      return Max(Vec{}, x);
    case Activation::kSilu:
      return x / (1 + Exp(-x));
    default:
      return x;
  }
}

// Turns the totals of one panel, for `rows` tokens from `token` on, into outputs.
void Finish(const float (*totals)[kTileColumns], int64_t panel, int64_t token, int rows,
            const Matrix& matrix, const Epilogue& epilogue, float* out) {
  const int parts = matrix.gated ? 2 : 1;
  for (int c = 0; c < kTileColumns; c += parts * kLanes) {
    const int64_t output = (panel * kTileColumns + c) / parts, count = matrix.outputs - output;
    if (count <= 0) break;
    const auto bias = [&](int part) {
      return epilogue.bias ? Load(epilogue.bias + part * matrix.outputs + output, count) : Vec{};
    };
    const Vec first_bias = bias(0), up_bias = bias(parts - 1);
    for (int r = 0; r < rows; ++r) {
      const int64_t at = (token + r) * matrix.outputs + output;
      Vec y = Activate(epilogue.activation, Load(&totals[r][c]) + first_bias);
      if (matrix.gated) y *= Load(&totals[r][c + kLanes]) + up_bias;
      if (epilogue.residual) {
        y = Fma(Load(epilogue.residual + at, count), Splat(epilogue.residual_scale), y);
      }
      Store(out + at, y, count);
    }
  }
}

template <class Stored>
void MultiplyPanel(const Inputs<Stored>& inputs, int rows, const Matrix& matrix, int64_t panel,
                   Fetch fetch, float (*totals)[kTileColumns]) {
  constexpr int64_t kChunk = kChunkBytes / (kTileColumns * sizeof(Stored));
  static_assert(kChunk % kGroup == 0);
  const Stored* weights = Panel<Stored>(matrix, panel);
  const int64_t depth = matrix.depth(), tiles = CeilDiv(rows, kTileRows);
  if constexpr (kIsQuantised<Stored>) {
    for (int c = 0; c < kTileColumns; c += kLanes)
      Prefetch(Scales(matrix).column + panel * kTileColumns + c);
  }
  std::fill_n(totals[0], rows * kTileColumns, 0);
  for (int64_t k = 0; k < depth; k += kChunk) {
    const char* chunk = reinterpret_cast<const char*>(weights + k * kTileColumns);
    Ahead ahead{chunk + (fetch == Fetch::kOnce ? kOnceBytes : kChunkBytes), CeilDiv(64, tiles),
                fetch};
    ForEachTile(rows, [&](auto height, int r) {
      ahead.next = Multiply<Stored, height>(inputs.From(r), weights, k, std::min(k + kChunk, depth),
                                            totals + r, ahead);
    });
  }
  if constexpr (kIsQuantised<Stored>) {
    const float* scales = Scales(matrix).column + panel * kTileColumns;
    for (int r = 0; r < rows; ++r) {
      for (int c = 0; c < kTileColumns; c += kLanes) {
        Store(&totals[r][c], Fma(Load(&totals[r][c]), Load(scales + c), Splat(inputs.shared[r])));
      }
    }
  }
}

}  // namespace

void Linear(Pool& pool, Rows x, const Matrix& matrix, const Epilogue& epilogue, float* out) {
  WithType(matrix.dtype, [&]<class Stored>(Stored) {
    const Inputs<Stored> inputs = Prepare<Stored>(pool, x, matrix);
    const Fetch fetch = x.count <= kTileRows ? FetchForOneTile() : Fetch::kToShare;
    const int64_t blocks = CeilDiv(x.count, kBlockRows);
    pool.Run(matrix.columns() / kTileColumns * blocks, [&](int64_t task) {
      const int64_t panel = task / blocks, block = task % blocks;
      const int64_t token = block * kBlockRows;
      const int rows = std::min<int64_t>(kBlockRows, x.count - token);
      alignas(64) float totals[kBlockRows][kTileColumns];
      MultiplyPanel(inputs.From(token), rows, matrix, panel, fetch, totals);
      Finish(totals, panel, token, rows, matrix, epilogue, out);
    });
  });
}

}  // namespace ftops
