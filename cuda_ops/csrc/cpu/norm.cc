// out = (x - mean) / sqrt(variance + eps) * weight + bias + residual, along each row of x.
// RMSNorm takes the mean to be 0.

#include <cmath>

#include "kernels.h"
#include "vec.h"

namespace ftops {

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

}  // namespace ftops
