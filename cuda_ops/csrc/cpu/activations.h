// The functions of ftcluster.spec.Activation.
#pragma once

#include "kernels.h"
#include "vec.h"

namespace ftops {

inline constexpr float kClampLimit = 7;

// The normal distribution function, from formula 7.1.26 of Abramowitz and Stegun.
inline Vec NormalCdf(Vec x) {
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
    case Activation::kClampedSilu:
      x = Min(Splat(kClampLimit), x);
      return x / (1 + Exp(-1.702f * x));
    case Activation::kSigmoid:
      return 1 / (1 + Exp(-x));
    case Activation::kTanh:
      return 2 / (1 + Exp(-2 * x)) - 1;
    default:
      return x;
  }
}

// What an activated gate multiplies.
inline Vec Gated(Activation activation, Vec up) {
  if (activation != Activation::kClampedSilu) return up;
  return Min(Splat(kClampLimit), Max(Splat(-kClampLimit), up)) + 1;
}

}  // namespace ftops
