// tiled.cuh's product for the matrix of codes.cuh. x is [T, slabs * kSlab].

#include "slabs.cuh"
#include "tiled.cuh"

namespace ftops::cuda {

void QuantisedTiledLinear(Array out, Array x, Panels panels, Finish finish, Tiles tiles,
                          int block_tokens) {
  Require(block_tokens == 64, "no CUDA kernel has tiles of this size");
  Require(x.shape[1] == panels.codes.shape[1] * kSlab, "x must be padded as the weights are");
  Dispatch<Half, BFloat16>(x.type, [&](auto element) {
    using T = decltype(element);
    WithMatrix(panels, [&](const Quantised& matrix, auto codes) {
      using S = Tiling<SlabReader<T, decltype(codes)>, 64, 4, 1>;
      LaunchTiled<T, S>(ResultsFor<T>(out, x, finish, tiles), x, matrix, nullptr);
    });
  });
}

}  // namespace ftops::cuda
