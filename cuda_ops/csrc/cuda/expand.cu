// The rows of codes.cuh's matrix as floats: for an embedding, and for cuBLAS.

#include "codes.cuh"

namespace ftops::cuda {
namespace {

// Where a matrix's rows are. A panel of a gated one has as many of W's as of U's.
struct Order {
  int outputs;
  bool gated;

  struct Place {
    int panel, row;
  };
  __device__ Place operator()(int row) const {
    const int parts = gated ? 2 : 1, width = kRows / parts;
    const int matrix = row / outputs / parts, part = row / outputs % parts, output = row % outputs;
    return {matrix * CeilDiv(outputs, width) + output / width, part * width + output % width};
  }
};

constexpr int kExpandSlabs = 2;

// out[i] = the row ids[i], or without ids the row i. A block takes kRows of them and two slabs, and
// a thread one lane's run of inputs.
template <int kBits, Values kValues>
__global__ void __launch_bounds__(kRows * 4 * kExpandSlabs)
    ExpandKernel(void* out, Type type, int count, const int* ids, Quantised matrix, Order order) {
  const int t = threadIdx.x % 4, slab = blockIdx.y * kExpandSlabs + threadIdx.x / 4 % kExpandSlabs;
  const int turn = threadIdx.x / (4 * kExpandSlabs);  // a warp's rows are stored side by side
  const int64_t i = int64_t{blockIdx.x} * kRows + turn % 4 * 8 + turn / 4;
  if (i >= count || slab >= matrix.slabs) return;
  const auto [panel, row] = order(ids ? ids[i] : i);

  const Decoder<BFloat16, kBits, kValues> decode(matrix, matrix.zero);
  const uint4* codes = matrix.CodesOf<kBits>(panel, slab) + row % 8 * 4 + t;
  Share<kBits> share;
#pragma unroll
  for (int j = 0; j < kBits; ++j) {
    share.words[j] = reinterpret_cast<const uint32_t*>(codes + j * kWarp)[row / 8];
  }
  Line line[1];
#pragma unroll
  for (int first = 0; first < kRun; first += 8) {
    const int k = slab * kSlab + t * kRun + first;
    if (first % kShortestGroup == 0) {
      matrix.ReadLines(line, matrix.HeaderOf(panel, slab), row % 8 * 4 + row / 8, k);
    }
    float values[8];
#pragma unroll
    for (int j = 0; j < 8; ++j) {
      const uint32_t pair = decode(share, (first + j) / 2);
      values[j] =
          line->step * __uint_as_float(j % 2 ? pair & 0xffff0000 : pair << 16) - line->depth;
    }
    const int64_t at = i * matrix.slabs * kSlab + k;
    if (type == Type::kFloat32) Store(static_cast<float*>(out) + at, values);
    if (type == Type::kFloat16) Store(static_cast<Half*>(out) + at, values);
    if (type == Type::kBFloat16) Store(static_cast<BFloat16*>(out) + at, values);
  }
}

}  // namespace

void Expand(Array out, Array ids, Panels panels) {
  Require(out.shape[1] == panels.codes.shape[1] * kSlab, "out must be padded as the weights are");
  WithMatrix(panels, [&](const Quantised& matrix, auto codes) {
    using C = decltype(codes);
    const dim3 grid(CeilDiv(out.shape[0], kRows), CeilDiv(matrix.slabs, kExpandSlabs));
    Launch(ExpandKernel<C::kBits, C::kValues>, grid, kRows * 4 * kExpandSlabs, 0, out.data,
           out.type, out.shape[0], Data<int>(ids), matrix, Order{panels.outputs, panels.gated});
  });
}

}  // namespace ftops::cuda
