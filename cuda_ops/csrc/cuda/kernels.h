// The host side of every kernel. ftops/cuda*.py allocate the results and call these by name.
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
struct Panels {
  Array codes;    // [panels, slabs, bits, 128] words
  Array headers;  // [panels, pairs of slabs, bytes]
  Array table;
  int minimums, factors, offsets;  // where each starts in a header, or 0 if there are none
  int scale_type, zero, group, block;
  bool is_float, nibbles;
  int outputs;  // of one matrix of a stack
  bool gated;
};

// ftops.cuda_matrix.Epilogue: what turns a product's sums into results.
struct Finish {
  Array offsets, bias, times, residual;
  float residual_scale;
  int activation;
  bool gated;
};

// ftops.cuda_experts.Tiles: which rows meet which matrix of a stack. It has no data otherwise.
struct Tiles {
  Array tiles;   // [count, 3]: a matrix, its first place in `pairs`, and how many places
  Array pairs;   // rows of the result, sorted by matrix
  int rows = 0;  // of each matrix, with its padding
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

// linear.cu. A block takes `block_tokens` tokens, so no tile may have more places than that.
void Linear(Array out, Array x, Array weights, Array scales, Finish finish, Tiles tiles,
            int block_tokens);
void PlainStack(Array out, Array x, Array weights, Array scales, Finish finish, Tiles tiles);
void FinishLinear(Array out, Array sums, Finish finish);
void Dequantize(Array out, Array weights, Array scales);

// tiled.cu
void TiledLinear(Array out, Array x, Array weights, Array scales, Finish finish, Tiles tiles,
                 int block_tokens);

// quantised.cu
void QuantisedLinear(Array out, Array x, Panels panels, Finish finish, Tiles tiles,
                     int block_tokens);

// quantised_tiled.cu
void QuantisedTiledLinear(Array out, Array x, Panels panels, Finish finish, Tiles tiles,
                          int block_tokens);

// expand.cu
void Expand(Array out, Array ids, Panels panels);

// experts.cu
void Route(Array experts, Array weights, Array logits, int active, bool sigmoid, bool renormalise,
           int groups, int kept_groups, Array bias, Array scales);
void SortPairs(Array pairs, Array tiles, Array experts, int count, int tile_size);
void Combine(Array out, Array results, Array weights, Array residual, float residual_scale);

// rotary.cu
void Angles(Array out, Array positions, Array tables, Array frequencies, float scale);
void RotateAndStore(Array query, Array qkv, Array cache, Array slots, Array angles, int stride,
                    Array query_norm, float query_eps, Array key_norm, float key_eps,
                    Array value_norm, float value_eps);

// attention.cu
void Attend(Array out, Array partials, Array log_sums, Array query, Array cache, Array row_starts,
            Array block_tables, Array positions, Array visible, float scale, int window,
            Array slopes, Array sinks, float growth, int period, int split_keys, bool plain);

// delta_rule.cu
void Convolve(Array out, Array qkv, Array states, Array row_starts, Array positions, Array slots,
              Array taps);
void DeltaRule(Array out, Array mixed, Array gates, Array states, Array row_starts, Array positions,
               Array slots, Array rates, Array biases, int key_heads, int key_size, int group,
               int first);

// sampling.cu
void LogSumExp(Array out, Array logits);
void TopK(Array out, Array scores);
void Sample(Array out, Array scores, Array temperature, Array top_k, Array top_p, Array min_p,
            Array keys);

}  // namespace ftops::cuda
