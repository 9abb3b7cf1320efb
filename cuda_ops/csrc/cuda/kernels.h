// The host side of every kernel. ftops/cuda.py allocates the results and calls these by name.
// Each function only queues work on `current_stream`, so all of them can be captured in a graph.

#pragma once

#include <cuda_runtime.h>

#include <cstdint>
#include <stdexcept>
#include <string>

namespace ftops::cuda {

enum class Type { kFloat32, kFloat16, kBFloat16, kInt8, kInt32 };

// A contiguous tensor on the current device. An optional one that is absent has no data.
struct Array {
  void* data = nullptr;
  Type type = Type::kFloat32;
  int shape[4] = {};
};

// A quantised matrix, as codes.cuh lays it out. Python passes it as a tuple in this order.
struct Planes {
  Array codes;  // [rows, slabs, 4 * bits]
  Array scales, minimums, factors, offsets, table;
  int zero, group, block;
  bool is_float, nibbles;
};

inline thread_local cudaStream_t current_stream = nullptr;

inline void Check(cudaError_t status) {
  if (status != cudaSuccess) {
    throw std::runtime_error(std::string("CUDA: ") + cudaGetErrorString(status));
  }
}

inline void Require(bool condition, const char* otherwise) {
  if (!condition) throw std::invalid_argument(otherwise);
}

// rows.cu
void Embed(Array out, Array table, Array scales, Array ids);
void Norm(Array out, Array x, Array weight, Array bias, Array residual, float eps, bool rms);

// linear.cu
void Linear(Array out, Array x, Array weights, Array scales, Array offsets, Array bias,
            Array residual, float residual_scale, int activation, bool gated);
void FinishLinear(Array out, Array sums, Array offsets, Array bias, Array residual,
                  float residual_scale, int activation, bool gated);
void Dequantize(Array out, Array weights, Array scales);

// quantised.cu
void QuantisedLinear(Array out, Array x, Array bias, Array residual, float residual_scale,
                     int activation, bool gated, Planes planes);
void Expand(Array out, Array ids, Planes planes);

// rotary.cu
void Angles(Array out, Array positions, Array frequencies, float scale);
void RotateAndStore(Array query, Array qkv, Array cache, Array slots, Array angles, int stride,
                    Array query_norm, float query_eps, Array key_norm, float key_eps);

// attention.cu
void Attend(Array out, Array partials, Array log_sums, Array query, Array cache, Array row_starts,
            Array block_tables, Array positions, Array visible, Array slopes, float scale,
            int window);

// sampling.cu
void LogSumExp(Array out, Array logits);
void TopK(Array out, Array scores);
void Sample(Array out, Array scores, Array temperature, Array top_k, Array top_p, Array min_p,
            Array keys);

}  // namespace ftops::cuda
