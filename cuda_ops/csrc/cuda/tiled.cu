// linear.cu's product for int8 weights and many tokens, with no wider copy of the weights in
// memory.
//
// A block makes a square of kSide weight rows by kSide tokens. x passes through shared memory, a
// step of inputs at a time, and the next step loads while this one is multiplied. A warp takes 32
// of the rows and 64 of a step's inputs. It widens those weights in its registers, once for all the
// tokens. As in linear.cu, a lane uses whichever inputs it loaded, and reads the same ones of x.

#include "few_rows.cuh"
#include "pieces.cuh"

namespace ftops::cuda {
namespace {

constexpr int kThreads = kWarps * kWarp;

template <int kSide>
struct Square {
  static constexpr int kRowWarps = kSide / 32;
  static constexpr int kParts = kWarps / kRowWarps;  // of a step's inputs
  static constexpr int kStep = 64 * kParts;
  // Of a token's inputs, and later of its sums. The 16 bytes more spread tokens over the banks.
  static constexpr int kInputPitch = kStep + 8, kTotalPitch = kSide + 4;
  static constexpr size_t kBytes = 2 * kSide * kInputPitch * sizeof(Half);
  static_assert(kSide * kTotalPitch * sizeof(float) <= kBytes);
};

// Adds up the parts' sums in shared memory, as [kSide tokens, kTotalPitch].
template <int kSide>
__device__ __forceinline__ const float* AddParts(const float (&sums)[2][kSide / 8][4]) {
  using S = Square<kSide>;
  const int warp = threadIdx.x / kWarp, g = threadIdx.x % kWarp / 4, t = threadIdx.x % 4;
  float* const own = Shared<float>() + 2 * t * S::kTotalPitch + warp % S::kRowWarps * 32 + g;
#pragma unroll 1
  for (int part = 0; part < S::kParts; ++part) {
    __syncthreads();  // x is used up, or the part before this one is in
    if (part != warp / S::kRowWarps) continue;
#pragma unroll
    for (int i = 0; i < kSide; ++i) {
      const int half = i / 4 % 2, tile = i / 8, j = i % 4;
      float& total = own[(8 * tile + j % 2) * S::kTotalPitch + 16 * half + j / 2 * 8];
      total = part ? total + sums[half][tile][j] : sums[half][tile][j];
    }
  }
  __syncthreads();
  return Shared<float>();
}

// Blocks that share weights are neighbours in the grid, so all but one find them in L2.
template <class T, int kSide>
__global__ void __launch_bounds__(kThreads, 1)
    TiledKernel(Results results, const T* x, const int8_t* weights, const float* scales,
                int inputs) {
  using S = Square<kSide>;
  const int warp = threadIdx.x / kWarp, g = threadIdx.x % kWarp / 4, t = threadIdx.x % 4;
  const Epilogue& epilogue = results.epilogue;
  const int outputs = epilogue.outputs, width = epilogue.gated ? kSide / 2 : kSide;
  const int first_output = blockIdx.y * width, first_token = blockIdx.x * kSide;
  const int tokens = min(kSide, results.tokens - first_token);
  const int own_inputs = warp / S::kRowWarps * 64 + 16 * t;  // the first of 16, within a step
  // Rows past the end repeat the last one, and are never stored.
  const auto weight_row = [&](int i) {
    return i / width * outputs + min(first_output + i % width, outputs - 1);
  };

  int rows[4];  // in half the registers of pointers
#pragma unroll
  for (int i = 0; i < 4; ++i) rows[i] = weight_row(warp % S::kRowWarps * 32 + 8 * i + g);
  x += int64_t{first_token} * inputs;

  const auto x_tile = [&](int first) {
    return Shared<T>() + first / S::kStep % 2 * (kSide * S::kInputPitch);
  };
  uint4 next[4];
  const auto load = [&](int first) {
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const int8_t* own = weights + int64_t{rows[i]} * inputs + first + own_inputs;
      next[i] = first + own_inputs < inputs ? LoadOnce(own) : uint4{};
    }
    constexpr int kPieces = S::kStep / 8;
    const int k = threadIdx.x % kPieces * 8;
#pragma unroll 1  // or each token's address takes registers for the whole product
    for (int i = 0; i < kSide; i += kThreads / kPieces) {
      const int token = i + threadIdx.x / kPieces;
      const bool present = token < tokens && first + k < inputs;
      StartCopy(x_tile(first) + token * S::kInputPitch + k,
                present ? x + (token * inputs + first + k) : x, present);
    }
    CommitCopies();
  };

  float sums[2][kSide / 8][4] = {};
  load(0);
#pragma unroll 1
  for (int first = 0; first < inputs; first += S::kStep) {
    const uint4 pieces[4] = {next[0], next[1], next[2], next[3]};
    AwaitCopies<0>();
    __syncthreads();  // this step's x is in, and the last one's is used up
    if (first + S::kStep < inputs) load(first + S::kStep);

    const T* own = x_tile(first) + g * S::kInputPitch + own_inputs;
#pragma unroll
    for (int eight = 0; eight < 2; ++eight) {
      uint32_t a[2][2][4];  // by half of the rows, and by four inputs
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        Operand<T, int8_t>(a[i / 2][i % 2], pieces[i / 2 * 2], pieces[i / 2 * 2 + 1],
                           4 * eight + i % 2 * 2);
      }
#pragma unroll
      for (int tile = 0; tile < kSide / 8; ++tile) {
        const uint4 b = reinterpret_cast<const uint4*>(own + 8 * tile * S::kInputPitch)[eight];
        Multiply<T>(sums[0][tile], a[0][0], b.x, b.y);
        Multiply<T>(sums[1][tile], a[1][0], b.x, b.y);
        Multiply<T>(sums[0][tile], a[0][1], b.z, b.w);
        Multiply<T>(sums[1][tile], a[1][1], b.z, b.w);
      }
    }
  }

  const float* totals = AddParts<kSide>(sums);
  const int row = threadIdx.x % width, output = first_output + row;
  if (output >= outputs) return;
  const int up_row = epilogue.gated ? width + row : row;
  const float scale = scales[weight_row(row)], up_scale = scales[weight_row(up_row)];
#pragma unroll 1
  for (int token = threadIdx.x / width; token < tokens; token += kThreads / width) {
    const float* total = totals + token * S::kTotalPitch;
    results.Put<T>(scale * total[row], up_scale * total[up_row], first_token + token, output);
  }
}

template <class T, int kSide>
void LaunchTiled(const Results& results, Array x, Array weights, Array scales) {
  const int width = results.epilogue.gated ? kSide / 2 : kSide;
  const dim3 grid(CeilDiv(results.tokens, kSide), CeilDiv(results.epilogue.outputs, width));
  Launch(TiledKernel<T, kSide>, grid, kThreads, Square<kSide>::kBytes, results, Data<T>(x, 16),
         Data<int8_t>(weights, 16), Data<float>(scales), x.shape[1]);
}

}  // namespace

void TiledLinear(Array out, Array x, Array weights, Array scales, Finish finish, int side) {
  Require(x.shape[1] == weights.shape[1] && x.shape[1] % 16 == 0,
          "x must be padded as the weights are");
  Require(side == 64 || side == 128, "no CUDA kernel has tiles of this size");
  Dispatch<Half, BFloat16>(x.type, [&](auto element) {
    using T = decltype(element);
    const auto launch = side == 64 ? LaunchTiled<T, 64> : LaunchTiled<T, 128>;
    launch(ResultsFor<T>(out, x, finish, Tiles()), x, weights, scales);
  });
}

}  // namespace ftops::cuda
