// The ops that give each token's row of the residual stream to one block.

#include "common.cuh"

namespace ftops::cuda {
namespace {

// out[t] = scales[ids[t]] * table[ids[t]]. The table's rows may be padded beyond `width`.
template <class T>
__global__ void EmbedKernel(float* out, const T* table, const float* scales, const int* ids,
                            int width, int table_width) {
  const int64_t token = blockIdx.x, id = ids[token];
  const float scale = scales ? scales[id] : 1.0f;
  for (int i = threadIdx.x; i < width; i += blockDim.x) {
    out[token * width + i] = scale * float(table[id * table_width + i]);
  }
}

// out = (x - mean) / sqrt(variance + eps) * weight + bias + residual, where RMSNorm takes the mean
// to be 0. x is float32 [T, width]. Only the first pass over a row goes further than L1.
template <class T, int kCount>
__global__ void __launch_bounds__(1024)
    NormKernel(T* out, const float* x, const float* weight, const float* bias,
               const float* residual, int width, float eps, bool rms) {
  const int64_t row = int64_t{blockIdx.x} * width;
  const int first = threadIdx.x * kCount, step = blockDim.x * kCount;
  const auto average = [&](auto term) {
    float sum = 0;
    for (int i = first; i < width; i += step) {
      const auto pack = Load<kCount>(x + row + i);
#pragma unroll
      for (int j = 0; j < kCount; ++j) sum += term(pack.values[j]);
    }
    return BlockReduce(sum, Sum()) / width;
  };
  const float mean = rms ? 0.0f : average([](float v) { return v; });
  const float scale = rsqrtf(average([&](float v) { return (v - mean) * (v - mean); }) + eps);

  for (int i = first; i < width; i += step) {
    const auto xs = Load<kCount>(x + row + i), weights = Load<kCount>(weight + i);
    Pack<float, kCount> biases = {}, residuals = {};
    if (bias) biases = Load<kCount>(bias + i);
    if (residual) residuals = Load<kCount>(residual + row + i);
    float y[kCount];
#pragma unroll
    for (int j = 0; j < kCount; ++j) {
      y[j] = (xs.values[j] - mean) * scale * weights.values[j] + biases.values[j] +
             residuals.values[j];
    }
    Store(out + row + i, y);
  }
}

}  // namespace

void Embed(Array out, Array table, Array scales, Array ids) {
  const int width = out.shape[1];
  Dispatch<float, Half, BFloat16, int8_t>(table.type, [&](auto element) {
    using T = decltype(element);
    Launch(EmbedKernel<T>, out.shape[0], ThreadsFor(width), 0, Data<float>(out), Data<T>(table),
           Data<float>(scales), Data<int>(ids), width, table.shape[1]);
  });
}

void Norm(Array out, Array x, Array weight, Array bias, Array residual, float eps, bool rms) {
  const int width = x.shape[1], count = width % 4 == 0 ? 4 : 1;
  const auto floats = [&](const Array& array) { return Data<float>(array, count * sizeof(float)); };
  DispatchFloat(out.type, [&](auto element) {
    using T = decltype(element);
    Launch(count == 4 ? NormKernel<T, 4> : NormKernel<T, 1>, x.shape[0], ThreadsFor(width / count),
           kReduceBytes, Data<T>(out, count * sizeof(T)), floats(x), floats(weight), floats(bias),
           floats(residual), width, eps, rms);
  });
}

}  // namespace ftops::cuda
