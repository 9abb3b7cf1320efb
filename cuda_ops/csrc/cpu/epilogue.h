// The end of `linear`: out = activation(totals + bias) [* up] + residual_scale * residual.
#pragma once

#include "activations.h"
#include "matrix.h"

namespace ftops {

// The outputs that one panel makes.
struct Outputs {
  // Fetches what Finish will touch, so that it arrives while the tokens are multiplied.
  void Expect(int64_t token, int rows) const {
    const int width = kTileColumns / parts();
    for (int c = 0; c < kTileColumns && int8(); c += kLineFloats) Prefetch(scales() + c);
    for (int r = 0; r < rows; ++r) {
      const int64_t at = (token + r) * epilogue.stride + panel * width;
      for (int c = 0; c < width; c += kLineFloats) {
        PrefetchToWrite(out + at + c);
        if (epilogue.residual) Prefetch(epilogue.residual + at + c);
      }
    }
  }

  // Turns the totals of `rows` tokens from `token` on into outputs. See Inputs for `shared`.
  // Each step is a pass over the tile, so that none waits for another and no store comes between
  // two loads.
  [[gnu::noinline]] void Finish(float (*totals)[kTileColumns], int64_t token, int rows,
                                const float* shared) const {
    const int64_t outputs = matrix.outputs, stride = epilogue.stride;
    const int parts = this->parts();
    const auto update = [&](int c, auto f) {
      for (int r = 0; r < rows; ++r) Store(&totals[r][c], f(Load(&totals[r][c]), r));
    };
    const auto each_output = [&](auto f) {
      for (int c = 0; c < kTileColumns; c += parts * kLanes) {
        const int64_t output = (panel * kTileColumns + c) >> (parts - 1);
        if (output < outputs) f(c, output, outputs - output);
      }
    };

    for (int c = 0; c < kTileColumns && int8(); c += kLanes) {
      const Vec scale = Load(scales() + c);
      update(c, [&](Vec y, int r) { return Fma(y, scale, Splat(shared[token + r])); });
    }
    for (int part = 0; part < parts && epilogue.bias; ++part) {
      each_output([&](int c, int64_t output, int64_t count) {
        const Vec bias = Load(epilogue.bias + part * outputs + output, count);
        update(c + part * kLanes, [&](Vec y, int) { return y + bias; });
      });
    }
    if (const Activation activation = epilogue.activation;
        activation != Activation::kNone || parts > 1) {
      each_output([&](int c, int64_t, int64_t) {
        update(c, [&](Vec y, int r) {
          y = Activate(activation, y);
          return parts > 1 ? y * Gated(activation, Load(&totals[r][c + kLanes])) : y;
        });
      });
    }
    if (const float* times = epilogue.times) {
      each_output([&](int c, int64_t output, int64_t count) {
        update(c, [&](Vec y, int r) {
          return y * Gated(epilogue.activation, Load(times + (token + r) * stride + output, count));
        });
      });
    }
    if (const float* residual = epilogue.residual) {
      const Vec scale = Splat(epilogue.residual_scale);
      each_output([&](int c, int64_t output, int64_t count) {
        update(c, [&](Vec y, int r) {
          return Fma(Load(residual + (token + r) * stride + output, count), scale, y);
        });
      });
    }
    float* const to = out + token * stride;
    each_output([&](int c, int64_t output, int64_t count) {
      for (int r = 0; r < rows; ++r) Store(to + r * stride + output, Load(&totals[r][c]), count);
    });
  }

  Outputs After(int panels) const { return {matrix, epilogue, panel + panels, out}; }

  static constexpr int kLineFloats = 64 / sizeof(float);
  int parts() const { return matrix.gated ? 2 : 1; }
  bool int8() const { return matrix.dtype == Dtype::kInt8; }
  const float* scales() const { return Scales(matrix).column + panel * kTileColumns; }

  const Matrix& matrix;
  const Epilogue& epilogue;
  int64_t panel;
  float* out;
};

}  // namespace ftops
