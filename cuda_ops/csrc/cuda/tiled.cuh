// linear.cu's product for many tokens, where cuBLAS cannot help: for a stack of experts, and for
// narrow weights with no wider copy of them in memory.
//
// A block takes several panels, and a tile of tokens. x passes through shared memory, a step of
// inputs at a time, and the next step loads while this one is multiplied. A warp has one panel, and
// one part of each step. Its Reader makes operands of those weights once, for all the tokens.

#pragma once

#include "few_rows.cuh"
#include "pieces.cuh"

namespace ftops::cuda {

template <class WeightReader, int kTokenCount, int kPanelCount, int kPartCount>
struct Tiling {
  using Reader = WeightReader;
  static constexpr int kTokens = kTokenCount, kPanels = kPanelCount, kParts = kPartCount;
  static constexpr int kThreads = kPanels * kParts * kWarp;
  static constexpr int kStep = Reader::kInputs * kParts, kStepPieces = kStep / 8;
  // Of a token's inputs in pieces, and later of its sums. Both spread tokens over the banks.
  static constexpr int kInputPitch = kStepPieces + 4, kTotalPitch = kPanels * kRows + 4;

  // Shared memory has two steps of x, or the sums. Then come each token's row of x, and the stages.
  static constexpr int kRowsAt = std::max(2 * kTokens * kInputPitch, kTokens* kTotalPitch / 4);
  static constexpr int kStagesAt = kRowsAt + kTokens / 4;

  // A lane's weights meet a run of neighbouring pieces of x. The runs of four lanes are interleaved
  // in shared memory, so that those lanes read neighbours.
  __device__ static int Place(int piece) {
    constexpr int kRunPieces = Reader::kLaneRun / 8;
    const int own = piece % (4 * kRunPieces);
    return piece - own + own % kRunPieces * 4 + own / kRunPieces;
  }
};

// Adds up the parts' sums in shared memory, as [tokens, kTotalPitch].
template <class S>
__device__ __forceinline__ const float* AddParts(const float (&sums)[2][S::kTokens / 8][4]) {
  const int warp = threadIdx.x / kWarp, g = threadIdx.x % kWarp / 4, t = threadIdx.x % 4;
  float* const own = Shared<float>() + 2 * t * S::kTotalPitch + warp % S::kPanels * kRows + g;
#pragma unroll 1
  for (int part = 0; part < S::kParts; ++part) {
    __syncthreads();  // x is used up, or the part before this one is in
    if (part != warp / S::kPanels) continue;
#pragma unroll
    for (int i = 0; i < S::kTokens; ++i) {
      const int half = i / 4 % 2, tile = i / 8, j = i % 4;
      float& total = own[(8 * tile + j % 2) * S::kTotalPitch + 16 * half + j / 2 * 8];
      total = part ? total + sums[half][tile][j] : sums[half][tile][j];
    }
  }
  __syncthreads();
  return Shared<float>();
}

// `scales` has one for each weight row, or is null.
template <class T, class S>
__device__ __forceinline__ void StoreTotals(const float* totals, const float* scales,
                                            const Work& work) {
  const Results& results = work.results;
  const int width = results.panel_outputs(), outputs = S::kPanels * width;
  const int own = threadIdx.x % outputs, output = work.band * outputs + own;
  if (output >= results.epilogue.outputs) return;
  const int row = own % width, up_row = results.epilogue.gated ? width + row : row;
  const auto scale_of = [&](int i) {
    return scales ? scales[work.WeightRow(output / width, i)] : 1;
  };
  const float scale = scale_of(row), up_scale = scale_of(up_row);
  totals += own / width * kRows;
#pragma unroll 1
  for (int token = threadIdx.x / outputs; token < work.tokens; token += S::kThreads / outputs) {
    const float* total = totals + token * S::kTotalPitch;
    results.Put<T>(scale * total[row], up_scale * total[up_row], work.ResultRow(token), output,
                   work.matrix);
  }
}

template <class T, class S>
__global__ void __launch_bounds__(S::kThreads, 1)
    TiledKernel(Results results, const T* x, int inputs, typename S::Reader::Matrix matrix,
                const float* scales) {
  using Reader = typename S::Reader;
  const int warp = threadIdx.x / kWarp, g = threadIdx.x % kWarp / 4, t = threadIdx.x % 4;
  const int part = warp / S::kPanels;
  const Work work(results, S::kTokens);
  if (work.tokens == 0) return;

  Reader reader(matrix, work, work.band * S::kPanels + warp % S::kPanels);
  uint4* const stage = Shared<uint4>() + S::kStagesAt + warp * Reader::StagePieces(matrix);
  int* const x_rows = reinterpret_cast<int*>(Shared<uint4>() + S::kRowsAt);
  if (threadIdx.x < S::kTokens) x_rows[threadIdx.x] = work.InputRow(threadIdx.x);
  __syncthreads();

  const auto x_tile = [&](int step) {
    return Shared<uint4>() + step % 2 * (S::kTokens * S::kInputPitch);
  };
  const auto start = [&](int step) {
    reader.Start(stage, step * S::kParts + part);
    const int piece = threadIdx.x % S::kStepPieces, k = step * S::kStep + 8 * piece;
    uint4* const into = x_tile(step) + S::Place(piece);
#pragma unroll 4
    for (int i = 0; i < S::kTokens; i += S::kThreads / S::kStepPieces) {
      const int token = i + threadIdx.x / S::kStepPieces;
      const bool present = token < work.tokens && k < inputs;
      StartCopy(into + token * S::kInputPitch,
                x + int64_t{x_rows[token]} * inputs + min(k, inputs - 8), present);
    }
    CommitCopies();
  };

  float sums[2][S::kTokens / 8][4] = {};
  const int steps = CeilDiv(inputs, S::kStep);
  start(0);
#pragma unroll 1
  for (int step = 0; step < steps; ++step) {
    AwaitCopies<0>();
    __syncthreads();  // this step's copies are in, and the last one's x is used up
    reader.Take(stage, step * S::kParts + part);
    if (step + 1 < steps) start(step + 1);

    const uint4* own = x_tile(step) + g * S::kInputPitch + part * (Reader::kInputs / 8) + t;
#pragma unroll
    for (int piece = 0; piece < Reader::kInputs / 32; ++piece) {
      uint32_t a[2][2][4];  // by half of the panel, and by four inputs
#pragma unroll
      for (int i = 0; i < 4; ++i) reader.Operand(a[i / 2][i % 2], i / 2, 4 * piece + i % 2 * 2);
#pragma unroll
      for (int tile = 0; tile < S::kTokens / 8; ++tile) {
        const uint4 b = own[8 * tile * S::kInputPitch + 4 * piece];
        Multiply<T>(sums[0][tile], a[0][0], b.x, b.y);
        Multiply<T>(sums[1][tile], a[1][0], b.x, b.y);
        Multiply<T>(sums[0][tile], a[0][1], b.z, b.w);
        Multiply<T>(sums[1][tile], a[1][1], b.z, b.w);
      }
    }
  }
  StoreTotals<T, S>(AddParts<S>(sums), scales, work);
}

template <class T, class S>
void LaunchTiled(const Results& results, Array x, const typename S::Reader::Matrix& matrix,
                 const float* scales) {
  const int pieces = S::kStagesAt + S::kThreads / kWarp * S::Reader::StagePieces(matrix);
  Launch(TiledKernel<T, S>, GridFor(results, S::kTokens, S::kPanels), S::kThreads,
         pieces * sizeof(uint4), results, Data<T>(x, 16), x.shape[1], matrix, scales);
}

}  // namespace ftops::cuda
