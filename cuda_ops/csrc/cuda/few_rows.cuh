// What the linear kernels of a decode step share. Their cost is the reading of the weights.
//
// A block takes kRows weight rows and kTiles tiles of 8 tokens, and its warps divide the inputs.
// Lane 4g + t multiplies rows g, g + 8, g + 16 and g + 24 with token g of each tile.

#pragma once

#include "common.cuh"

namespace ftops::cuda {

enum Activation { kNone, kGelu, kGeluTanh, kRelu, kSilu };  // in the order of ftops/cuda.py

// Turns sums into results.
struct Epilogue {
  const float* offsets;  // [T]: x times the means that were taken out of int8 weights
  const float* bias;
  const float* residual;
  float residual_scale;
  int activation;
  bool gated;
  int outputs;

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
      default:
        return v;
    }
  }

  __device__ float operator()(float sum, float up, int64_t token, int output) const {
    if (offsets) {
      sum += offsets[token];
      up += offsets[token];
    }
    float y = Activate(bias ? sum + bias[output] : sum);
    if (gated) y *= bias ? up + bias[outputs + output] : up;
    return residual ? y + residual_scale * residual[token * outputs + output] : y;
  }
};

constexpr int kWarps = 8;
constexpr int kRows = 32;
constexpr int kSumPitch = kRows + 4;  // so that a warp's stores fall in different banks

// Where the results go: as T, or as float32.
struct Results {
  void* out;
  bool is_float;
  int tokens;
  Epilogue epilogue;

  __host__ __device__ int block_outputs() const { return epilogue.gated ? kRows / 2 : kRows; }
};

template <class T>
Results ResultsFor(Array out, Epilogue epilogue) {
  const bool is_float = out.type == Type::kFloat32;
  return {is_float ? out.data : static_cast<void*>(Data<T>(out)), is_float, out.shape[0], epilogue};
}

// Blocks that share weights are neighbours in the grid, so all but one find them in L2.
template <int kTiles>
dim3 FewRowsGrid(const Results& results) {
  return dim3(CeilDiv(results.tokens, 8 * kTiles),
              CeilDiv(results.epilogue.outputs, results.block_outputs()));
}

template <int kTiles>
constexpr size_t kShareBytes = kWarps * 8 * kTiles * kSumPitch * sizeof(float);

// Rows and tokens past the end repeat the last one, and their sums are never stored.

__device__ __forceinline__ int WeightRow(const Results& results, int i) {
  const int outputs = results.epilogue.outputs, width = results.block_outputs();
  return min(int(blockIdx.y) * width + i % width, outputs - 1) + i / width * outputs;
}

template <int kTiles>
__device__ __forceinline__ int64_t TokenOf(const Results& results, int tile) {
  const int g = threadIdx.x % kWarp / 4;
  return min(int(blockIdx.x) * 8 * kTiles + 8 * tile + g, results.tokens - 1);
}

// Adds up the warps' sums in the first kShareBytes of shared memory, and stores the results.
// `scales` has one for each weight row, or is null.
template <class T, int kTiles>
__device__ __forceinline__ void FinishBlock(const float (&sums)[2][kTiles][4], const float* scales,
                                            const Results& results) {
  constexpr int kTokens = 8 * kTiles;
  const int warp = threadIdx.x / kWarp, g = threadIdx.x % kWarp / 4, t = threadIdx.x % 4;
  const Epilogue& epilogue = results.epilogue;
  const int outputs = epilogue.outputs, width = results.block_outputs();
  const int first_token = blockIdx.x * kTokens, first_output = blockIdx.y * width;

  float* shares = Shared<float>();  // [kWarps, kTokens, kSumPitch]
#pragma unroll
  for (int half = 0; half < 2; ++half) {
#pragma unroll
    for (int i = 0; i < kTiles; ++i) {
#pragma unroll
      for (int j = 0; j < 4; ++j) {
        const int token = 8 * i + 2 * t + j % 2, row = 16 * half + j / 2 * 8 + g;
        shares[(warp * kTokens + token) * kSumPitch + row] = sums[half][i][j];
      }
    }
  }
  __syncthreads();

  const int row = threadIdx.x % kWarp, output = first_output + row;
  if (row >= width || output >= outputs) return;
  for (int token = warp; token < min(kTokens, results.tokens - first_token); token += kWarps) {
    const auto total = [&](int i) {
      float sum = 0;
#pragma unroll
      for (int w = 0; w < kWarps; ++w) sum += shares[(w * kTokens + token) * kSumPitch + i];
      return scales ? sum * scales[WeightRow(results, i)] : sum;
    };
    const int64_t at = first_token + token;
    const float y = epilogue(total(row), epilogue.gated ? total(width + row) : 0.0f, at, output);
    if (results.is_float) {
      static_cast<float*>(results.out)[at * outputs + output] = y;
    } else {
      static_cast<T*>(results.out)[at * outputs + output] = T(y);
    }
  }
}

}  // namespace ftops::cuda
