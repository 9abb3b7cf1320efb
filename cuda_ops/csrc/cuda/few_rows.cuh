// What our linear kernels share. For a few tokens, their cost is the reading of the weights.
//
// A block then takes a panel of kRows weight rows and kTiles tiles of 8 tokens, and its warps
// divide the inputs. Lane 4g + t multiplies rows g, g + 8, g + 16 and g + 24 with token g of each
// tile.
//
// With a stack of experts, a block looks its tokens and its matrix up in a list that was made on
// the device. So one captured launch serves any routing.

#pragma once

#include "epilogue.cuh"

namespace ftops::cuda {

constexpr int kWarps = 8;
constexpr int kRows = 32;
constexpr int kSumPitch = kRows + 4;  // so that a warp's stores fall in different banks

// Where the results go: as T, or as float32.
struct Results {
  void* out;
  bool is_float;
  int tokens;
  Epilogue epilogue;
  // For a stack: see Tiles. Result r is made from row r / uses of x.
  const int *tiles, *pairs;
  int tile_count, matrix_rows, uses;

  // A panel of a gated matrix has W's rows, and then as many of U's.
  __host__ __device__ int panel_outputs() const { return epilogue.gated ? kRows / 2 : kRows; }
  __host__ __device__ int panels() const { return CeilDiv(epilogue.outputs, panel_outputs()); }

  template <class T>
  __device__ __forceinline__ void Put(float sum, float up, int64_t row, int output,
                                      int matrix = 0) const {
    const float y = epilogue(sum, up, row, output, matrix);
    if (is_float) {
      static_cast<float*>(out)[row * epilogue.outputs + output] = y;
    } else {
      static_cast<T*>(out)[row * epilogue.outputs + output] = T(y);
    }
  }
};

template <class T>
Results ResultsFor(Array out, Array x, const Finish& finish, const Tiles& tiles) {
  const bool is_float = out.type == Type::kFloat32;
  return {is_float ? out.data : static_cast<void*>(Data<T>(out)),
          is_float,
          out.shape[0],
          Epilogue(finish, out.shape[1]),
          Data<int>(tiles.tiles),
          Data<int>(tiles.pairs),
          tiles.tiles.shape[0],
          tiles.rows,
          out.shape[0] / x.shape[0]};
}

// Blocks that share weights are neighbours in the grid, so all but one find them in L2. In a stack,
// few do, and all of x may not fit there. So its neighbours are those that share tokens.
inline dim3 GridFor(const Results& results, int block_tokens, int block_panels = 1) {
  const int bands = CeilDiv(results.panels(), block_panels);
  return results.tiles ? dim3(bands, results.tile_count)
                       : dim3(CeilDiv(results.tokens, block_tokens), bands);
}

// Of shared memory, for each warp's sums.
template <int kTiles>
constexpr size_t kSumBytes = 8 * kTiles * kSumPitch * sizeof(float);

// A block's work. Rows and tokens past the end repeat the last one, and are never stored.
struct Work {
  __device__ __forceinline__ Work(const Results& all, int block_tokens) : results(all) {
    if (results.tiles) {
      const int* tile = results.tiles + 3 * blockIdx.y;
      band = blockIdx.x, matrix = tile[0], first = tile[1], tokens = tile[2];
    } else {
      band = blockIdx.y, matrix = 0, first = blockIdx.x * block_tokens;
      tokens = min(block_tokens, results.tokens - first);
    }
  }

  __device__ __forceinline__ int WeightRow(int panel, int i) const {
    const int outputs = results.epilogue.outputs, width = results.panel_outputs();
    const int output = min(panel * width + i % width, outputs - 1);
    return matrix * results.matrix_rows + i / width * outputs + output;
  }

  // Its number among the panels of all matrices.
  __device__ __forceinline__ int StackPanel(int panel) const {
    return matrix * results.panels() + min(panel, results.panels() - 1);
  }

  __device__ __forceinline__ int64_t ResultRow(int token) const {
    const int place = first + min(token, tokens - 1);
    return results.pairs ? results.pairs[place] : place;
  }

  __device__ __forceinline__ int64_t InputRow(int token) const {
    return int(ResultRow(token)) / results.uses;
  }

  const Results& results;
  int band;  // the number of its panel, or of its run of panels
  int matrix, first, tokens;
};

// Adds up the warps' sums at the start of shared memory, and stores the results.
// `scales` has one for each weight row, or is null.
template <class T, int kTiles>
__device__ __forceinline__ void FinishBlock(const float (&sums)[2][kTiles][4], const float* scales,
                                            const Work& work) {
  constexpr int kTokens = 8 * kTiles;
  const Results& results = work.results;
  const int warp = threadIdx.x / kWarp, g = threadIdx.x % kWarp / 4, t = threadIdx.x % 4;
  const Epilogue& epilogue = results.epilogue;
  const int outputs = epilogue.outputs, width = results.panel_outputs();
  const int first_output = work.band * width;

  const int warps = blockDim.x / kWarp;
  float* shares = Shared<float>();  // [warps, kTokens, kSumPitch]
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
  for (int token = warp; token < work.tokens; token += warps) {
    const auto total = [&](int i) {
      float sum = 0;
#pragma unroll 8
      for (int w = 0; w < warps; ++w) sum += shares[(w * kTokens + token) * kSumPitch + i];
      return scales ? sum * scales[work.WeightRow(work.band, i)] : sum;
    };
    const float up = epilogue.gated ? total(width + row) : 0.0f;
    results.Put<T>(total(row), up, work.ResultRow(token), output, work.matrix);
  }
}

}  // namespace ftops::cuda
