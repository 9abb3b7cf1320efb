// The end of a product: activation(sum + bias) [* up] + residual_scale * residual.

#pragma once

#include "common.cuh"

namespace ftops::cuda {

// None, and then those of ftcluster.spec.Activation in its order.
enum Activation { kNone, kGelu, kGeluTanh, kRelu, kSilu, kClampedSilu, kSigmoid, kTanh };

struct Epilogue {
  Epilogue(const Finish& finish, int outputs)
      : offsets(Data<float>(finish.offsets)),
        bias(Data<float>(finish.bias)),
        times(Data<float>(finish.times)),
        residual(Data<float>(finish.residual)),
        residual_scale(finish.residual_scale),
        activation(finish.activation),
        gated(finish.gated),
        outputs(outputs) {}

  __device__ float Activate(float v) const {
    switch (activation) {
      case kGelu:
        return 0.5f * v * (1 + erff(0.70710678f * v));
      case kGeluTanh:
        return 0.5f * v * (1 + tanhf(0.79788456f * (v + 0.044715f * v * v * v)));
      case kRelu:
        return fmaxf(v, 0.0f);
      case kSilu:
        return v / (1 + expf(-v));
      case kClampedSilu:
        return fminf(v, 7.0f) / (1 + expf(-1.702f * fminf(v, 7.0f)));
      case kSigmoid:
        return 1 / (1 + expf(-v));
      case kTanh:
        return tanhf(v);
      default:
        return v;
    }
  }

  // What an activated gate multiplies.
  __device__ float Gated(float up) const {
    return activation == kClampedSilu ? fminf(fmaxf(up, -7.0f), 7.0f) + 1 : up;
  }

  // `matrix` is the number of the weights in their stack.
  __device__ float operator()(float sum, float up, int64_t token, int output,
                              int matrix = 0) const {
    if (offsets) {
      sum += offsets[token];
      up += offsets[token];
    }
    const int64_t row = int64_t{matrix} * (gated ? 2 : 1) * outputs + output;
    float y = Activate(bias ? sum + bias[row] : sum);
    if (gated) y *= Gated(bias ? up + bias[row + outputs] : up);
    if (times) y *= Gated(times[token * outputs + output]);
    return residual ? y + residual_scale * residual[token * outputs + output] : y;
  }

  const float* offsets;  // [T]: x times the means that were taken out of int8 weights
  const float *bias, *times, *residual;
  float residual_scale;
  int activation;
  bool gated;
  int outputs;
};

}  // namespace ftops::cuda
