// The activations of `linear`, converted to what the instruction set multiplies.
#pragma once

#include "tasks.h"

namespace ftops {

inline constexpr int kGroup = 128;  // int8 inputs that share a scale

template <class Input>
struct Inputs {
  struct Group {
    float scale;
    // What cancels kInt8Zero in the group's dot product with any column.
    std::remove_cvref_t<decltype(Product<Int8>::Sum{}[0])> start;
  };

  Inputs From(int64_t token) const {
    return {values + token * stride, stride, groups + token * group_stride, group_stride,
            shared + token};
  }

  Input* values;
  int64_t stride;
  // The rest is for int8 matrices.
  Group* groups;
  int64_t group_stride;
  float* shared;  // x · mean, which is part of every output
};

template <class Input>
void RoundToken(const float* x, const Matrix& matrix, const Inputs<Input>& token) {
  const int64_t depth = Depth(matrix);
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
    token.groups[first / kGroup].start = (kSubtracted<Int8> - kInt8Zero) * rounded.sum;
  }
  *token.shared = ReduceSum(shared);
}

// The tokens of all the products, in their order.
template <class Stored>
auto Prepare(Pool& pool, Gemms gemms) {
  using Input = Product<Stored>::Input;
  using In = Inputs<Input>;
  thread_local Scratch<Input> values;
  thread_local Scratch<typename In::Group> groups;
  thread_local Scratch<float> shared;
  const int64_t tokens = CountTokens(gemms), depth = Depth(*gemms[0].matrix);
  const int64_t stride = depth + 64 / sizeof(Input);  // a cache set for each row
  const int64_t group_stride = CeilDiv(depth, kGroup);
  const In inputs{values.Get(tokens * stride), stride, groups.Get(tokens * group_stride),
                  group_stride, shared.Get(tokens)};
  ForEachToken(pool, gemms, [&](const Gemm& gemm, int64_t t) {
    const In token = inputs.From(gemm.first + t);
    if constexpr (kIsInt8<Stored>) {
      RoundToken(gemm.Input(t), *gemm.matrix, token);
    } else {
      Convert(gemm.Input(t), gemm.matrix->inputs, token.values, depth);
    }
  });
  return inputs;
}

}  // namespace ftops
