// linear.cu's product for the matrix of codes.cuh. x is [T, slabs * kSlab].

#include "slabs.cuh"

namespace ftops::cuda {
namespace {

template <int kTiles>
constexpr int kMostWarps = kTiles == 1 ? 2 * kWarps : kWarps;

// A block takes a panel, and its warps take slabs in turn. Each warp has two slabs on their way to
// shared memory while it multiplies a third from its registers.
template <class T, class Codes, int kTiles>
__global__ void __launch_bounds__(kMostWarps<kTiles>* kWarp, 1)
    QuantisedFewRowsKernel(Results results, const T* x, Quantised matrix) {
  const int warp = threadIdx.x / kWarp, g = threadIdx.x % kWarp / 4, t = threadIdx.x % 4;
  const int warps = blockDim.x / kWarp;
  const Work work(results, 8 * kTiles);
  if (work.tokens == 0) return;

  SlabReader<T, Codes> reader(matrix, work, work.band);
  const int pieces = reader.StagePieces(matrix);
  uint4* const stages = Shared<uint4>() + 2 * warp * pieces;
#pragma unroll
  for (int turn = 0; turn < 2; ++turn) {
    reader.Start(stages + turn * pieces, warp + turn * warps);
    CommitCopies();
  }

  const uint4* x_rows[kTiles];
#pragma unroll
  for (int i = 0; i < kTiles; ++i) {
    const T* row = x + work.InputRow(8 * i + g) * matrix.slabs * kSlab;
    x_rows[i] = reinterpret_cast<const uint4*>(row + t * kRun);
  }

  float sums[2][kTiles][4] = {};
#pragma unroll 1
  for (int slab = warp, turn = 0; slab < matrix.slabs; slab += warps, turn ^= 1) {
    uint4 xs[kTiles][4];
#pragma unroll
    for (int i = 0; i < 4 * kTiles; ++i)
      xs[i / 4][i % 4] = x_rows[i / 4][slab * (kSlab / 8) + i % 4];

    AwaitCopies<1>();
    __syncwarp();  // the other lanes' copies are in
    reader.Take(stages + turn * pieces, slab);
    reader.Start(stages + turn * pieces, slab + 2 * warps);
    CommitCopies();

#pragma unroll
    for (int pair = 0; pair < kRun / 2; pair += 2) {
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        uint32_t a[4];
        reader.Operand(a, half, pair);
#pragma unroll
        for (int i = 0; i < kTiles; ++i) {
          const uint4& b = xs[i][pair / 4];
          Multiply<T>(sums[half][i], a, Word(b, pair % 4), Word(b, pair % 4 + 1));
        }
      }
    }
  }
  __syncthreads();  // the stages are used up
  FinishBlock<T>(sums, nullptr, work);
}

template <class T, class C, int kTiles>
void LaunchFewRows(const Results& results, const T* x, const Quantised& matrix) {
  const dim3 grid = GridFor(results, 8 * kTiles);
  const size_t warp_bytes =
      std::max(2 * SlabReader<T, C>::StagePieces(matrix) * sizeof(uint4), kSumBytes<kTiles>);
  // A block that has a multiprocessor to itself needs more warps to keep it busy.
  const int wanted = int(grid.x * grid.y) <= Multiprocessors() ? kMostWarps<kTiles> : kWarps;
  const int warps = std::min({wanted, matrix.slabs, int(kMostSharedBytes / warp_bytes)});
  Launch(QuantisedFewRowsKernel<T, C, kTiles>, grid, warps * kWarp, warps * warp_bytes, results, x,
         matrix);
}

}  // namespace

void QuantisedLinear(Array out, Array x, Panels panels, Finish finish, Tiles tiles,
                     int block_tokens) {
  Require(block_tokens == 8 || block_tokens == 32, "no CUDA kernel has tiles of this size");
  Require(x.shape[1] == panels.codes.shape[1] * kSlab, "x must be padded as the weights are");
  Dispatch<Half, BFloat16>(x.type, [&](auto element) {
    using T = decltype(element);
    WithMatrix(panels, [&](const Quantised& matrix, auto codes) {
      using C = decltype(codes);
      const auto launch = block_tokens == 8 ? LaunchFewRows<T, C, 1> : LaunchFewRows<T, C, 4>;
      launch(ResultsFor<T>(out, x, finish, tiles), Data<T>(x, 16), matrix);
    });
  });
}

}  // namespace ftops::cuda
