// The ops that work on each row by itself.

#include <cmath>

#include "kernels.h"
#include "vec.h"

namespace ftops {

// out = (x - mean) / sqrt(variance + eps) * weight + bias + residual. RMSNorm's mean is 0.
void NormaliseRow(const float* x, int64_t width, const Norm& norm, const float* residual,
                  float* out) {
  float mean = 0;
  if (!norm.rms) {
    Vec sum = {};
    for (int64_t i = 0; i < width; i += kLanes) sum += Load(x + i, width - i);
    mean = ReduceSum(sum) / width;
  }
  Vec squares = {};
  for (int64_t i = 0; i < width; i += kLanes) {
    const Vec centred = Load(x + i, width - i, mean) - mean;
    squares = Fma(centred, centred, squares);
  }
  const float scale = 1 / std::sqrt(ReduceSum(squares) / width + norm.eps);
  for (int64_t i = 0; i < width; i += kLanes) {
    const int64_t count = width - i;
    Vec y = (Load(x + i, count) - mean) * scale * Load(norm.weight + i, count);
    if (norm.bias) y += Load(norm.bias + i, count);
    if (residual) y += Load(residual + i, count);
    Store(out + i, y, count);
  }
}

void Normalise(Pool& pool, Rows x, const Norm& norm, const float* residual, float* out) {
  pool.RunRows(x.count, x.width, [&](int64_t t) {
    NormaliseRow(x[t], x.width, norm, residual ? residual + t * x.width : nullptr,
                 out + t * x.width);
  });
}

void ScaleRows(Pool& pool, Rows x, const float* factors, int64_t step, float* out) {
  pool.RunRows(x.count, x.width, [&](int64_t t) {
    const float factor = factors[t * step];
    std::transform(x[t], x[t + 1], out + t * x.width, [factor](float y) { return y * factor; });
  });
}

void Concatenate(Pool& pool, Rows left, Rows right, float* out) {
  const int64_t width = left.width + right.width;
  pool.RunRows(left.count, width, [&](int64_t t) {
    std::copy(right[t], right[t + 1], std::copy(left[t], left[t + 1], out + t * width));
  });
}

}  // namespace ftops
