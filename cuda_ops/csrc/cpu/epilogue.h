// The end of `linear`: out = activation(totals + bias) [* up] + residual_scale * residual.
#pragma once

#include "matrix.h"

namespace ftops {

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
    default:
      return x;
  }
}

// The outputs that one panel makes.
struct Outputs {
  // Fetches what Finish will touch, so that it arrives while the tokens are multiplied.
  void Expect(int64_t token, int rows) const {
    const int width = kTileColumns / parts();
    for (int c = 0; c < kTileColumns && quantised(); c += kLineFloats) Prefetch(scales() + c);
    for (int r = 0; r < rows; ++r) {
      const int64_t at = (token + r) * matrix.outputs + panel * width;
      for (int c = 0; c < width; c += kLineFloats) {
        __builtin_prefetch(out + at + c, 1);
        if (epilogue.residual) Prefetch(epilogue.residual + at + c);
      }
    }
  }

  // Turns the totals of `rows` tokens from `token` on into outputs. See Inputs for `shared`.
  [[gnu::noinline]] void Finish(float (*totals)[kTileColumns], int64_t token, int rows,
                                const float* shared) const {
    for (int r = 0; r < rows && quantised(); ++r) {
      for (int c = 0; c < kTileColumns; c += kLanes) {
        Store(&totals[r][c],
              Fma(Load(&totals[r][c]), Load(scales() + c), Splat(shared[token + r])));
      }
    }
    for (int c = 0; c < kTileColumns; c += parts() * kLanes) {
      const int64_t output = (panel * kTileColumns + c) / parts(), count = matrix.outputs - output;
      if (count <= 0) break;
      const auto bias = [&](int part) {
        return epilogue.bias ? Load(epilogue.bias + part * matrix.outputs + output, count) : Vec{};
      };
      const Vec first_bias = bias(0), up_bias = bias(parts() - 1);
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

  static constexpr int kLineFloats = 64 / sizeof(float);
  int parts() const { return matrix.gated ? 2 : 1; }
  bool quantised() const { return matrix.dtype == Dtype::kQuantised; }
  const float* scales() const { return Scales(matrix).column + panel * kTileColumns; }

  const Matrix& matrix;
  const Epilogue& epilogue;
  int64_t panel;
  float* out;
};

}  // namespace ftops
