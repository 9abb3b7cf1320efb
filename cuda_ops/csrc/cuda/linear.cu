// y = activation(x Wᵀ + b) * (x Uᵀ + c) + residual_scale * residual, where only a gated matrix has
// the U and c.
//
// x is [T, inputs], and y and the residual are [T, outputs]. The weights are row-major, the layout
// that cuBLAS also takes: W's rows, then U's, each padded to whole 16-byte pieces. int8 weights
// have one scale per row.

#include "few_rows.cuh"
#include "pieces.cuh"

namespace ftops::cuda {
namespace {

// The weights go from 16-byte loads straight to the tensor cores: a dot product does not care in
// which order its terms come, so a lane uses whichever inputs it loaded, and loads the same ones of
// x. A lane issues kDepth rounds of loads at once, to cover the memory's latency.
template <class T, class W, int kTiles, int kDepth>
__global__ void __launch_bounds__(kWarps* kWarp, kTiles > 2 ? 1 : 2)
    FewRowsKernel(Results results, const T* x, const W* weights, const float* scales, int inputs) {
  constexpr int kPiece = 16 / sizeof(W), kXPieces = sizeof(T) / sizeof(W);
  constexpr int kRound = kWarps * 4 * kPiece;
  const int warp = threadIdx.x / kWarp, g = threadIdx.x % kWarp / 4, t = threadIdx.x % 4;

  const Work work(results, 8 * kTiles);
  if (work.tokens == 0) return;

  const W* weight_rows[4];
  const T* x_rows[kTiles];
#pragma unroll
  for (int i = 0; i < 4; ++i)
    weight_rows[i] = weights + int64_t{work.WeightRow(work.band, 8 * i + g)} * inputs;
#pragma unroll
  for (int i = 0; i < kTiles; ++i) x_rows[i] = x + work.InputRow(8 * i + g) * inputs;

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
        uint32_t a[4];
        Operand<T, W>(a, ws[slot][2 * half], ws[slot][2 * half + 1], pair);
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
  FinishBlock<T>(sums, scales, work);
}

template <class T, class W, int kTiles, int kDepth>
void LaunchFewRows(const Results& results, Array x, Array weights, Array scales) {
  Launch(FewRowsKernel<T, W, kTiles, kDepth>, GridFor(results, 8 * kTiles), kWarps * kWarp,
         kWarps * kSumBytes<kTiles>, results, Data<T>(x, 16), Data<W>(weights, 16),
         Data<float>(scales), x.shape[1]);
}

// For a stack, with no tensor cores: in float32, or where the kernels that use them are wrong.
// A warp makes one result at a time.
template <class T, class W>
__global__ void __launch_bounds__(kWarps* kWarp)
    PlainStackKernel(Results results, const T* x, const W* weights, const float* scales,
                     int inputs) {
  const Work work(results, 0);
  const Epilogue& epilogue = results.epilogue;
  const int lane = threadIdx.x % kWarp, width = results.panel_outputs();
  for (int i = threadIdx.x / kWarp; i < width * work.tokens; i += kWarps) {
    const int token = i / width, output = work.band * width + i % width;
    if (output >= epilogue.outputs) continue;
    const auto dot = [&](int row) {
      const T* a = x + work.InputRow(token) * inputs;
      const W* b = weights + int64_t{work.WeightRow(work.band, row)} * inputs;
      float sum = 0;
#pragma unroll 4
      for (int k = lane; k < inputs; k += kWarp) sum += float(a[k]) * float(b[k]);
      return WarpReduce(sum, Sum()) * (scales ? scales[work.WeightRow(work.band, row)] : 1.0f);
    };
    const float sum = dot(i % width), up = epilogue.gated ? dot(width + i % width) : 0.0f;
    if (lane == 0) results.Put<T>(sum, up, work.ResultRow(token), output, work.matrix);
  }
}

template <class T, class W>
void LaunchPlainStack(const Results& results, Array x, Array weights, Array scales) {
  Launch(PlainStackKernel<T, W>, GridFor(results, 0), kWarps * kWarp, 0, results, Data<T>(x),
         Data<W>(weights), Data<float>(scales), x.shape[1]);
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

void Linear(Array out, Array x, Array weights, Array scales, Finish finish, Tiles tiles,
            int block_tokens) {
  const bool int8 = weights.type == Type::kInt8;
  Require(x.shape[1] == weights.shape[1] && x.shape[1] % 16 == 0,
          "x must be padded as the weights are");
  Require(block_tokens == 8 || block_tokens == 32 || (block_tokens == 16 && !int8),
          "no CUDA kernel has tiles of this size");
  Dispatch<Half, BFloat16>(x.type, [&](auto element) {
    using T = decltype(element);
    auto launch = block_tokens == 8    ? LaunchFewRows<T, T, 1, 4>
                  : block_tokens == 16 ? LaunchFewRows<T, T, 2, 3>
                                       : LaunchFewRows<T, T, 4, 3>;
    if (int8) {
      launch = block_tokens == 8 ? LaunchFewRows<T, int8_t, 1, 3> : LaunchFewRows<T, int8_t, 4, 3>;
    }
    launch(ResultsFor<T>(out, x, finish, tiles), x, weights, scales);
  });
}

void PlainStack(Array out, Array x, Array weights, Array scales, Finish finish, Tiles tiles) {
  Require(x.shape[1] == weights.shape[1], "x must be padded as the weights are");
  DispatchFloat(x.type, [&](auto element) {
    using T = decltype(element);
    const auto launch =
        weights.type == Type::kInt8 ? LaunchPlainStack<T, int8_t> : LaunchPlainStack<T, T>;
    launch(ResultsFor<T>(out, x, finish, tiles), x, weights, scales);
  });
}

void FinishLinear(Array out, Array sums, Finish finish) {
  const Epilogue epilogue(finish, out.shape[1]);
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
