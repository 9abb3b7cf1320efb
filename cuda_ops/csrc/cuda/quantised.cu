// linear.cu's product, and the rows themselves, for the matrix of codes.cuh.
//
// x is [T, slabs * kSlab]. The tensor cores multiply it by the bare T[code], which 16 bits hold
// exactly, and each group's sum is then scaled in float32:
//
//   y += step * Σ x T[code] - depth * Σ x

#include "codes.cuh"
#include "few_rows.cuh"

namespace ftops::cuda {
namespace {

constexpr int kUnits = kSlab / kUnit;

using Line = Quantised::Line;
constexpr size_t kLineBytes = kWarps * kUnits * kRows * sizeof(Line);

template <class T, int kBits, Values kValues, int kTiles>
__global__ void __launch_bounds__(kWarps* kWarp,
                                  kTiles == 1 && kBits <= 6 && kValues == Values::kIntegers ? 2 : 1)
    QuantisedFewRowsKernel(Results results, const T* x, Quantised matrix) {
  const int warp = threadIdx.x / kWarp, lane = threadIdx.x % kWarp, g = lane / 4, t = lane % 4;
  const Work work(results, 8 * kTiles);
  if (work.tokens == 0) return;
  uint32_t x_slabs[kTiles];  // where each row of x begins: half the registers of a pointer
#pragma unroll
  for (int i = 0; i < kTiles; ++i) x_slabs[i] = work.InputRow(8 * i + g) * matrix.slabs;

  const Decoder<T, kBits, kValues> decode(matrix);
  const bool short_groups = (1 << matrix.group_shift) == kUnit;
  const int units_apart = short_groups ? 1 : 2;  // between two lines
  const uint32_t one = RoundPair<T>(1, 1), ones[4] = {one, one, one, one};
  // [kUnits][kRows], for this warp's slab. Each lane works out one row's.
  Line* lines = Shared<Line>() + kShareBytes<kTiles> / sizeof(Line) + warp * kUnits * kRows;

  // A slab's loads are issued while the one before it is multiplied, where the registers hold both.
  // For one tile of 5 or 6 bits they would, but not for two blocks at once.
  constexpr bool kAhead = kTiles == 1 ? kBits <= 4 || kBits == 8 : kBits < 8;
  Share<kBits> next[4];
  const auto load = [&](int slab) {
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const int64_t at = int64_t{work.WeightRow(8 * i + g)} * matrix.slabs + slab;
      if (slab < matrix.slabs) next[i].Read(matrix.codes + at * 4 * kBits, t);
    }
  };

  float sums[2][kTiles][4] = {};
  load(warp);
#pragma unroll 1
  for (int slab = warp; slab < matrix.slabs; slab += kWarps) {
    const Share<kBits> shares[4] = {next[0], next[1], next[2], next[3]};
    if (kAhead) load(slab + kWarps);
    __syncwarp();  // the last slab's lines are used up
#pragma unroll 2
    for (int unit = units_apart - 1; unit < kUnits; unit += units_apart) {
      lines[unit * kRows + lane] = matrix.LineAt(work.WeightRow(lane), slab * kSlab + unit * kUnit);
    }
    __syncwarp();  // this slab's lines are there

    float products[2][kTiles][4] = {}, totals[kTiles][4] = {};
#pragma unroll
    for (int unit = 0; unit < kUnits; ++unit) {
      uint32_t a[2][4];
#pragma unroll
      for (int i = 0; i < 8; ++i)
        a[i / 4][i % 4] = decode(shares[i / 4 * 2 + i % 2], 2 * unit + i % 4 / 2);
#pragma unroll
      for (int i = 0; i < kTiles; ++i) {
        const T* own = x + int64_t{x_slabs[i] + slab} * kSlab + unit * kUnit + 4 * t;
        const auto b = Load<2>(reinterpret_cast<const uint32_t*>(own));
        Multiply<T>(products[0][i], a[0], b.values[0], b.values[1]);
        Multiply<T>(products[1][i], a[1], b.values[0], b.values[1]);
        if (matrix.subtracts()) Multiply<T>(totals[i], ones, b.values[0], b.values[1]);
      }
      if (!(unit % 2 || short_groups)) continue;
#pragma unroll
      for (int row = 0; row < 4; ++row) {
        const Line line = lines[unit * kRows + 8 * row + g];
#pragma unroll
        for (int i = 0; i < 2 * kTiles; ++i) {
          const int tile = i / 2, at = row % 2 * 2 + i % 2;
          float &sum = sums[row / 2][tile][at], &product = products[row / 2][tile][at];
          sum = fmaf(line.step, product, fmaf(-line.depth, totals[tile][i % 2], sum));
          product = 0;
        }
      }
#pragma unroll
      for (int i = 0; i < 4 * kTiles; ++i) totals[i / 4][i % 4] = 0;
    }
    if (!kAhead) load(slab + kWarps);
  }
  FinishBlock<T>(sums, nullptr, work);
}

constexpr int kExpandThreads = 128;

// out[i] = the row ids[i], or without ids the row i. A thread takes a lane's share of a slab.
template <int kBits, Values kValues>
__global__ void __launch_bounds__(kExpandThreads)
    ExpandKernel(void* out, Type type, const int* ids, Quantised matrix) {
  const int thread = blockIdx.y * kExpandThreads + threadIdx.x, slab = thread / 4, t = thread % 4;
  if (slab >= matrix.slabs) return;
  const int row = ids ? ids[blockIdx.x] : blockIdx.x;
  const Decoder<BFloat16, kBits, kValues> decode(matrix);
  Share<kBits> share;
  share.Read(matrix.codes + (int64_t{row} * matrix.slabs + slab) * 4 * kBits, t);
#pragma unroll
  for (int unit = 0; unit < kUnits; ++unit) {
    const Line line = matrix.LineAt(row, slab * kSlab + unit * kUnit);
    float values[4];
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const uint32_t pair = decode(share, 2 * unit + i / 2);
      values[i] = line.step * __uint_as_float(i % 2 ? pair & 0xffff0000 : pair << 16) - line.depth;
    }
    const int64_t at = (int64_t{blockIdx.x} * matrix.slabs + slab) * kSlab + unit * kUnit + 4 * t;
    if (type == Type::kFloat32) Store(static_cast<float*>(out) + at, values);
    if (type == Type::kFloat16) Store(static_cast<Half*>(out) + at, values);
    if (type == Type::kBFloat16) Store(static_cast<BFloat16*>(out) + at, values);
  }
}

template <int kWidth, Values kKind = Values::kIntegers>
struct Codes {
  static constexpr int kBits = kWidth;
  static constexpr Values kValues = kKind;
};

// Calls function(the matrix, its Codes).
template <class Function>
void WithMatrix(const Planes& planes, Function function) {
  const Array& codes = planes.codes;
  const Quantised matrix{Data<uint32_t>(codes, 16),
                         planes.scales.data,
                         planes.minimums.data,
                         Data<int8_t>(planes.factors),
                         Data<int8_t>(planes.offsets),
                         Data<int8_t>(planes.table),
                         planes.scales.type,
                         codes.shape[0],
                         codes.shape[1],
                         planes.zero,
                         __builtin_ctz(planes.group),
                         __builtin_ctz(planes.block),
                         planes.nibbles};
  if (planes.is_float) return function(matrix, Codes<8, Values::kFloat8>());
  if (matrix.table) return function(matrix, Codes<4, Values::kTable>());
  switch (codes.shape[2] / 4) {
    case 2:
      return function(matrix, Codes<2>());
    case 3:
      return function(matrix, Codes<3>());
    case 4:
      return function(matrix, Codes<4>());
    case 5:
      return function(matrix, Codes<5>());
    case 6:
      return function(matrix, Codes<6>());
    case 8:
      return function(matrix, Codes<8>());
  }
  Require(false, "no CUDA kernel takes codes of this width");
}

template <class T, class C, int kTiles>
void LaunchFewRows(const Results& results, const T* x, const Quantised& matrix) {
  Launch(QuantisedFewRowsKernel<T, C::kBits, C::kValues, kTiles>, FewRowsGrid(results, 8 * kTiles),
         kWarps * kWarp, kShareBytes<kTiles> + kLineBytes, results, x, matrix);
}

}  // namespace

void QuantisedLinear(Array out, Array x, Planes planes, Finish finish, Tiles tiles,
                     int block_tokens) {
  Require(block_tokens == 8 || block_tokens == 32, "no CUDA kernel has tiles of this size");
  Require(x.shape[1] == planes.codes.shape[1] * kSlab, "x must be padded as the weights are");
  Dispatch<Half, BFloat16>(x.type, [&](auto element) {
    using T = decltype(element);
    WithMatrix(planes, [&](const Quantised& matrix, auto codes) {
      using C = decltype(codes);
      const auto launch = block_tokens == 8 ? LaunchFewRows<T, C, 1> : LaunchFewRows<T, C, 4>;
      launch(ResultsFor<T>(out, x, finish, tiles), Data<T>(x, 8), matrix);
    });
  });
}

void Expand(Array out, Array ids, Planes planes) {
  Require(out.shape[1] == planes.codes.shape[1] * kSlab, "out must be padded as the weights are");
  WithMatrix(planes, [&](const Quantised& matrix, auto codes) {
    using C = decltype(codes);
    const dim3 grid(out.shape[0], CeilDiv(4 * matrix.slabs, kExpandThreads));
    Launch(ExpandKernel<C::kBits, C::kValues>, grid, kExpandThreads, 0, out.data, out.type,
           Data<int>(ids), matrix);
  });
}

}  // namespace ftops::cuda
