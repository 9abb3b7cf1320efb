// tiled.cuh's product for linear.cu's weights.

#include "tiled.cuh"

namespace ftops::cuda {
namespace {

// One warp's way through a panel, as SlabReader's. Its slabs go straight to the registers, and as
// in linear.cu, a lane uses whichever inputs it loaded.
template <class T, class W>
class RowReader {
 public:
  struct Matrix {
    const W* weights;
    int inputs;
  };
  static constexpr int kInputs = 64, kLaneRun = 16 / sizeof(W);

  __host__ __device__ static int StagePieces(const Matrix&) { return 0; }

  __device__ __forceinline__ RowReader(const Matrix& matrix, const Work& work, int panel)
      : matrix_(matrix) {
#pragma unroll
    for (int i = 0; i < 4; ++i) rows_[i] = work.WeightRow(panel, 8 * i + threadIdx.x % kWarp / 4);
  }

  __device__ __forceinline__ void Start(uint4*, int slab) {
#pragma unroll
    for (int i = 0; i < 4 * kPieces; ++i) {
      const int row = i / kPieces,
                k = slab * kInputs + (i % kPieces * 4 + threadIdx.x % 4) * kLaneRun;
      const W* own = matrix_.weights + int64_t{rows_[row]} * matrix_.inputs + k;
      next_[i % kPieces][row] = k < matrix_.inputs ? LoadOnce(own) : uint4{};
    }
  }

  __device__ __forceinline__ void Take(const uint4*, int) {
#pragma unroll
    for (int i = 0; i < 4 * kPieces; ++i) taken_[i / 4][i % 4] = next_[i / 4][i % 4];
  }

  __device__ __forceinline__ void Operand(uint32_t (&a)[4], int half, int pair) const {
    const uint4* rows = taken_[2 * pair / kLaneRun] + 2 * half;
    cuda::Operand<T, W>(a, rows[0], rows[1], pair % (kLaneRun / 2));
  }

 private:
  static constexpr int kPieces = kInputs / 4 / kLaneRun;  // of a row, for one lane

  const Matrix& matrix_;
  int rows_[4];  // in half the registers of pointers
  uint4 next_[kPieces][4], taken_[kPieces][4];
};

template <class T, class W, int kTokens, int kPanels, int kParts>
void LaunchRows(const Results& results, Array x, Array weights, Array scales) {
  using S = Tiling<RowReader<T, W>, kTokens, kPanels, kParts>;
  LaunchTiled<T, S>(results, x, {Data<W>(weights, 16), x.shape[1]}, Data<float>(scales));
}

}  // namespace

void TiledLinear(Array out, Array x, Array weights, Array scales, Finish finish, Tiles tiles,
                 int block_tokens) {
  const bool int8 = weights.type == Type::kInt8;
  Require(x.shape[1] == weights.shape[1] && x.shape[1] % 16 == 0,
          "x must be padded as the weights are");
  Require(block_tokens == 64 || (block_tokens == 128 && int8),
          "no CUDA kernel has tiles of this size");
  Dispatch<Half, BFloat16>(x.type, [&](auto element) {
    using T = decltype(element);
    // One matrix has too few panels to fill a card, unless warps also divide its inputs.
    const auto launch = !int8                 ? LaunchRows<T, T, 64, 4, 1>
                        : block_tokens == 128 ? LaunchRows<T, int8_t, 128, 4, 2>
                        : tiles.tiles.data    ? LaunchRows<T, int8_t, 64, 4, 1>
                                              : LaunchRows<T, int8_t, 64, 2, 4>;
    launch(ResultsFor<T>(out, x, finish, tiles), x, weights, scales);
  });
}

}  // namespace ftops::cuda
