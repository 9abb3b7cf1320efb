// y = activation(x Wᵀ + b) * (x Uᵀ + c) + residual_scale * residual, where only a gated matrix has
// the U and c.
//
// x is [T, inputs], and y and the residual are [T, outputs]. The weights are row-major, the layout
// that cuBLAS also takes: W's rows, then U's, each padded to whole 16-byte pieces. int8 weights
// have one scale per row.

#include "common.cuh"

namespace ftops::cuda {
namespace {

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

// Signed byte i of a word. Placed in the low bits of 2²³'s mantissa, a byte needs no conversion
// instruction, of which a GPU can issue few.
__device__ __forceinline__ float ByteToFloat(uint32_t word, int i) {
  return __uint_as_float(__byte_perm(word ^ 0x80808080u, 0x4b000000u, 0x7650 + i)) - 8388736.0f;
}

__device__ __forceinline__ uint32_t Word(const uint4& v, int i) {
  return i == 0 ? v.x : i == 1 ? v.y : i == 2 ? v.z : v.w;
}

// Values 2i and 2i + 1 of a 16-byte piece of W's, as a pair of T's.
template <class T, class W>
__device__ __forceinline__ uint32_t Pair(const uint4& piece, int i) {
  if constexpr (std::is_same_v<T, W>) {
    return Word(piece, i);
  } else {
    const uint32_t word = Word(piece, i / 2);
    return RoundPair<T>(ByteToFloat(word, i % 2 * 2), ByteToFloat(word, i % 2 * 2 + 1));
  }
}

constexpr int kWarps = 8;
constexpr int kRows = 32;             // of weights, for each block
constexpr int kSumPitch = kRows + 4;  // so that a warp's stores fall in different banks

// The linear of a decode step, whose cost is the reading of the weights.
//
// A block takes 32 weight rows and kTiles tiles of 8 tokens, and its warps divide the inputs. The
// weights go from 16-byte loads straight to the tensor cores: a dot product does not care in which
// order its terms come, so a lane uses whichever inputs it loaded, and loads the same ones of x.
// A lane issues kDepth rounds of loads at once, to cover the memory's latency.
template <class T, class W, int kTiles, int kDepth>
__global__ void __launch_bounds__(kWarps* kWarp, kTiles > 2 ? 1 : 2)
    FewRowsKernel(void* out, bool out_is_float, const T* x, const W* weights, const float* scales,
                  int tokens, int inputs, Epilogue epilogue) {
  constexpr int kPiece = 16 / sizeof(W), kXPieces = sizeof(T) / sizeof(W);
  constexpr int kRound = kWarps * 4 * kPiece, kTokens = 8 * kTiles;
  const int warp = threadIdx.x / kWarp, g = threadIdx.x % kWarp / 4, t = threadIdx.x % 4;
  const int outputs = epilogue.outputs, width = epilogue.gated ? kRows / 2 : kRows;
  const int first_token = blockIdx.x * kTokens, first_output = blockIdx.y * width;

  // Rows and tokens past the end repeat the last one, and their sums are never stored.
  const auto row_of = [&](int i) {
    return min(first_output + i % width, outputs - 1) + i / width * outputs;
  };
  const W* weight_rows[4];
  const T* x_rows[kTiles];
#pragma unroll
  for (int i = 0; i < 4; ++i) weight_rows[i] = weights + int64_t{row_of(8 * i + g)} * inputs;
#pragma unroll
  for (int i = 0; i < kTiles; ++i) {
    x_rows[i] = x + int64_t{min(first_token + 8 * i + g, tokens - 1)} * inputs;
  }

  uint4 ws[kDepth][4], xs[kDepth][kTiles][kXPieces];
  const auto load = [&](int slot, int round) {
    const int k = round * kRound + (4 * warp + t) * kPiece;
#pragma unroll
    for (int i = 0; i < 4; ++i) ws[slot][i] = k < inputs ? LoadOnce(weight_rows[i] + k) : uint4{};
#pragma unroll
    for (int i = 0; i < kTiles; ++i) {
#pragma unroll
      for (int j = 0; j < kXPieces; ++j) {
        xs[slot][i][j] = k < inputs ? reinterpret_cast<const uint4*>(x_rows[i] + k)[j] : uint4{};
      }
    }
  };

  float sums[2][kTiles][4] = {};
  const auto multiply = [&](int slot) {
#pragma unroll
    for (int pair = 0; pair < kPiece / 2; pair += 2) {
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        const uint4 &upper = ws[slot][2 * half], &lower = ws[slot][2 * half + 1];
        const uint32_t a[4] = {Pair<T, W>(upper, pair), Pair<T, W>(lower, pair),
                               Pair<T, W>(upper, pair + 1), Pair<T, W>(lower, pair + 1)};
#pragma unroll
        for (int i = 0; i < kTiles; ++i) {
          const uint4& b = xs[slot][i][pair / 4];
          Multiply<T>(sums[half][i], a, Word(b, pair % 4), Word(b, pair % 4 + 1));
        }
      }
    }
  };

#pragma unroll
  for (int slot = 0; slot < kDepth; ++slot) load(slot, slot);
#pragma unroll 1
  for (int round = 0; round * kRound + 4 * warp * kPiece < inputs; round += kDepth) {
#pragma unroll
    for (int slot = 0; slot < kDepth; ++slot) multiply(slot);
#pragma unroll
    for (int slot = 0; slot < kDepth; ++slot) load(slot, round + kDepth + slot);
  }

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
  for (int token = warp; token < min(kTokens, tokens - first_token); token += kWarps) {
    const auto total = [&](int i) {
      float sum = 0;
#pragma unroll
      for (int w = 0; w < kWarps; ++w) sum += shares[(w * kTokens + token) * kSumPitch + i];
      return scales ? sum * scales[row_of(i)] : sum;
    };
    const int64_t at = first_token + token;
    const float y = epilogue(total(row), epilogue.gated ? total(width + row) : 0.0f, at, output);
    if (out_is_float) {
      static_cast<float*>(out)[at * outputs + output] = y;
    } else {
      static_cast<T*>(out)[at * outputs + output] = T(y);
    }
  }
}

template <class T, class W, int kTiles, int kDepth>
void LaunchFewRows(Array out, Array x, Array weights, Array scales, Epilogue epilogue) {
  const int tokens = x.shape[0], inputs = x.shape[1];
  Require(inputs == weights.shape[1] && inputs % 16 == 0, "x must be padded as the weights are");
  const bool out_is_float = out.type == Type::kFloat32;
  // Blocks that share weights are neighbours in the grid, so all but one find them in L2.
  const dim3 grid(CeilDiv(tokens, 8 * kTiles),
                  CeilDiv(epilogue.outputs, epilogue.gated ? kRows / 2 : kRows));
  Launch(FewRowsKernel<T, W, kTiles, kDepth>, grid, kWarps * kWarp,
         kWarps * 8 * kTiles * kSumPitch * sizeof(float),
         out_is_float ? out.data : static_cast<void*>(Data<T>(out)), out_is_float, Data<T>(x, 16),
         Data<W>(weights, 16), Data<float>(scales), tokens, inputs, epilogue);
}

constexpr int kElementwiseThreads = 256;

// The epilogue of a product that cuBLAS made. `sums` is [T, pitch], and may be `out` itself.
template <class T, int kCount>
__global__ void FinishKernel(T* out, const T* sums, int pitch, Epilogue epilogue) {
  const int64_t token = blockIdx.x;
  const int outputs = epilogue.outputs, first = (blockIdx.y * blockDim.x + threadIdx.x) * kCount;
  if (first >= outputs) return;
  const T* at = sums + token * pitch + first;
  const auto own = Load<kCount>(at), up = Load<kCount>(epilogue.gated ? at + outputs : at);
  float y[kCount];
#pragma unroll
  for (int i = 0; i < kCount; ++i) {
    y[i] = epilogue(float(own.values[i]), float(up.values[i]), token, first + i);
  }
  Store(out + token * outputs + first, y);
}

// int8 weights as T, for cuBLAS.
template <class T>
__global__ void DequantizeKernel(T* out, const int8_t* weights, const float* scales, int inputs) {
  const int64_t row = int64_t{blockIdx.x} * inputs;
  const float scale = scales[blockIdx.x];
#pragma unroll 2
  for (int k = threadIdx.x * 8; k < inputs; k += blockDim.x * 8) {
    const auto words = Load<2>(reinterpret_cast<const uint32_t*>(weights + row + k));
    float values[8];
#pragma unroll
    for (int i = 0; i < 8; ++i) values[i] = scale * ByteToFloat(words.values[i / 4], i % 4);
    Store(out + row + k, values);
  }
}

}  // namespace

void Linear(Array out, Array x, Array weights, Array scales, Array offsets, Array bias,
            Array residual, float residual_scale, int activation, bool gated) {
  const Epilogue epilogue{Data<float>(offsets), Data<float>(bias), Data<float>(residual),
                          residual_scale,       activation,        gated,
                          out.shape[1]};
  const bool one_tile = x.shape[0] <= 8;
  Dispatch<Half, BFloat16>(x.type, [&](auto element) {
    using T = decltype(element);
    auto launch = one_tile ? LaunchFewRows<T, T, 1, 4> : LaunchFewRows<T, T, 2, 3>;
    if (weights.type == Type::kInt8) {
      launch = one_tile ? LaunchFewRows<T, int8_t, 1, 3> : LaunchFewRows<T, int8_t, 4, 3>;
    }
    launch(out, x, weights, scales, epilogue);
  });
}

void FinishLinear(Array out, Array sums, Array offsets, Array bias, Array residual,
                  float residual_scale, int activation, bool gated) {
  const Epilogue epilogue{Data<float>(offsets), Data<float>(bias), Data<float>(residual),
                          residual_scale,       activation,        gated,
                          out.shape[1]};
  DispatchFloat(out.type, [&](auto element) {
    using T = decltype(element);
    constexpr int kWide = 16 / sizeof(T);
    const bool wide = epilogue.outputs % kWide == 0 && sums.shape[1] % kWide == 0;
    const dim3 grid(out.shape[0],
                    CeilDiv(epilogue.outputs / (wide ? kWide : 1), kElementwiseThreads));
    Launch(wide ? FinishKernel<T, kWide> : FinishKernel<T, 1>, grid, kElementwiseThreads, 0,
           Data<T>(out, 16), Data<T>(sums, 16), sums.shape[1], epilogue);
  });
}

void Dequantize(Array out, Array weights, Array scales) {
  Dispatch<Half, BFloat16>(out.type, [&](auto element) {
    using T = decltype(element);
    Launch(DequantizeKernel<T>, out.shape[0], kElementwiseThreads, 0, Data<T>(out, 16),
           Data<int8_t>(weights, 16), Data<float>(scales), out.shape[1]);
  });
}

}  // namespace ftops::cuda
