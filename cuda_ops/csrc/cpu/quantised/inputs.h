// The activations of a quantised `linear`. Each block of a token is rounded to integers from -127
// to 127 with a scale of its own, unless the weights are floats. No scale spans two tokens.
#pragma once

#include "quantised/runs.h"
#include "tasks.h"

namespace ftops::quantised {

// One token's part of a span. They lie as [product][span][token], so a tile's rows are a constant
// apart.
template <class Plain>
struct alignas(64) Token {
  static constexpr int kMost = kSpan / kUnit;

  Product<Plain>::Input values[kSpan];
  Runs<Plain>::Start starts[kMost];  // of each run: what cancels the centre of its codes
  float scales[kMost];               // of each block
  float sums[kMost];                 // of each group, negated, for the minimums to multiply
};

template <class Plain>
struct Inputs {
  // Of the span that starts at input k.
  Token<Plain>* At(const Gemm& gemm, int64_t k, int64_t token) const {
    return tokens + gemm.first * spans + k / kSpan * gemm.tokens + token;
  }

  Token<Plain>* tokens;
  int64_t spans;  // for which each token has room
};

template <class Plain>
void RoundSpan(const float* x, int length, const Scheme& scheme, int run, Token<Plain>& token) {
  const int centre = Centre(scheme) - kSubtracted<Plain>;
  const auto is_low = (LaneIndices() & 2) == 0;
  const int run_shift = std::countr_zero(unsigned(run));
  const int group_shift = std::countr_zero(unsigned(scheme.group));
  std::ranges::fill(token.sums, 0);
  for (int first = 0, block = 0; first < length; first += scheme.block, ++block) {
    const int end = std::min(first + scheme.block, length);
    Vec largest = Splat(1e-30f), poison = {};
    for (int k = first; k < end; k += kLanes) {
      largest = Max(Abs(Load(x + k)), largest);
      poison += Load(x + k) * 0;  // so that a NaN reaches the result, as it would with floats
    }
    const float scale = ReduceMax(largest) / 127, inverse = 1 / scale;
    token.scales[block] = scale + ReduceSum(poison);
    for (int at = first; at < end; at += run) {
      Vec sum = {};
      for (int k = at; k < at + run; k += kLanes) {
        const Vec integers = Round(Load(x + k) * inverse);
        Store(token.values + k, integers);
        sum += integers;
      }
      const int32_t all = ReduceSum(sum), low = centre ? ReduceSum(is_low ? sum : 0) : 0;
      token.starts[at >> run_shift] = Runs<Plain>::StartOf(-centre * low, -centre * (all - low));
      token.sums[at >> group_shift] -= scale * all;
    }
  }
}

template <class Plain>
Inputs<Plain> Prepare(Pool& pool, Gemms gemms, int run) {
  int64_t spans = 0;
  for (const Gemm& gemm : gemms) {
    spans = std::max(spans, CeilDiv(gemm.matrix->scheme().columns, kSpan));
  }
  thread_local Scratch<Token<Plain>> scratch;
  const Inputs<Plain> inputs{scratch.Get(spans * CountTokens(gemms)), spans};
  ForEachToken(pool, gemms, [&](const Gemm& gemm, int64_t t) {
    const Layout layout(gemm.matrix->scheme());
    const Scheme& scheme = layout.scheme;
    const float* x = gemm.Input(t);
    for (int64_t first = 0; first < layout.depth; first += kSpan) {
      const int length = layout.Length(first);
      const float* values = x + first;
      alignas(64) float gathered[kSpan];
      if (scheme.order || first + length > gemm.matrix->inputs) {
        for (int64_t k = first; k < first + length; ++k) {
          const int64_t input = k >= scheme.columns ? -1 : scheme.order ? scheme.order[k] : k;
          gathered[k - first] = input < 0 ? 0 : x[input];
        }
        values = gathered;
      }
      Token<Plain>& token = *inputs.At(gemm, first, t);
      // Other cores wrote the next span's inputs, and have read what its place last held.
      const auto* next = reinterpret_cast<const char*>(&token + gemm.tokens);
      Unroll<sizeof token / 64>([&](int line) { PrefetchToWrite(next + 64 * line); });
      Unroll<kSpan / 16>([&](int line) { PrefetchNear(x + first + kSpan + 16 * line); });
      if constexpr (std::same_as<Plain, Half>) {
        std::copy_n(values, length, token.values);
        std::ranges::fill(token.starts, 0);
        std::ranges::fill(token.scales, kFloat8Scale);
      } else {
        RoundSpan(values, length, scheme, run, token);
      }
    }
  });
  return inputs;
}

}  // namespace ftops::quantised
