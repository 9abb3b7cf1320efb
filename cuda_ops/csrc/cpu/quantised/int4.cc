// Rounds a matrix to four bits, with no calibration data:
//
//   W[n][k] ≈ scale[n][b] * factor[n][g] * code[n][k] - minimum[n][b] * offset[n][g]
//
// Each group's step and lowest value are fitted by least squares from several starts, with the
// large weights counting for more, since a model leans on those. They are then rounded to a byte
// each, and the codes chosen anew.

#include <cmath>

#include "kernels.h"
#include "vec.h"

namespace ftops::quantised {
namespace {

constexpr int kGroups = kInt4Block / kInt4Group, kVecs = kInt4Group / kLanes;
// Into how many a group's range is cut, for each start of the fit.
constexpr float kSteps[] = {13.8f, 14.2f, 14.6f, 15, 15.4f, 15.8f, 16.2f};

// The values that a group's codes stand for: step * code - depth.
struct Grid {
  Vec Codes(Vec w) const {
    const float inverse = step > 0 ? 1 / step : 0;
    return Round(Min(Max((w + depth) * inverse, Vec{}), Splat(15)));
  }

  float step, depth;
};

// One step of weighted least squares from a grid's codes, and the error that is left after it.
std::pair<Grid, float> Refit(const Grid& grid, const Vec* w, const Vec* weights, float total,
                             float mean) {
  Vec codes = {}, squares = {}, products = {};
  for (int v = 0; v < kVecs; ++v) {
    const Vec code = grid.Codes(w[v]), weighted = code * weights[v];
    codes += weighted;
    squares = Fma(weighted, code, squares);
    products = Fma(weighted, w[v] - mean, products);
  }
  const float mean_code = ReduceSum(codes) / total, product = ReduceSum(products);
  const float variation = ReduceSum(squares) - total * mean_code * mean_code;
  const float step = product / variation, depth = step * mean_code - mean;
  if (!(variation > 1e-3f * total && depth >= 0)) return {grid, kInfinity};  // as stored
  return {{step, depth}, -step * product};                                   // but for a constant
}

Grid Fit(const float* values) {
  Vec w[kVecs], weights[kVecs], highest = {}, deepest = {}, squares = {}, totals = {}, sums = {};
  for (int v = 0; v < kVecs; ++v) {
    w[v] = Load(values + v * kLanes);
    highest = Max(w[v], highest);
    deepest = Max(-w[v], deepest);
    squares = Fma(w[v], w[v], squares);
  }
  const float typical = std::sqrt(ReduceSum(squares) / kInt4Group);
  for (int v = 0; v < kVecs; ++v) {
    weights[v] = typical + Abs(w[v]);
    totals += weights[v];
    sums = Fma(weights[v], w[v], sums);
  }
  const float total = ReduceSum(totals), mean = ReduceSum(sums) / total;
  const float depth = ReduceMax(deepest), range = ReduceMax(highest) + depth;

  std::pair<Grid, float> best{{range / 15, depth}, kInfinity};
  for (const float steps : kSteps) {
    const float step = range / steps;
    const auto fitted = Refit({step, depth + (15 - steps) / 2 * step}, w, weights, total, mean);
    if (fitted.second < best.second) best = fitted;
  }
  return Refit(best.first, w, weights, total, mean).first;
}

// Stores, as a bfloat16, a unit of which `largest` is at most `count`, and returns it.
float StoreUnit(float largest, int count, void* plane, int64_t at) {
  const uint32_t bits = (std::bit_cast<uint32_t>(largest / count) + 0xffff) >> 16;
  static_cast<uint16_t*>(plane)[at] = bits;
  return std::bit_cast<float>(bits << 16);
}

template <class Source>
void RoundRow(const Source* weight, int64_t row, int64_t inputs, const Planes& planes) {
  const int64_t blocks = CeilDiv(inputs, kInt4Block), groups = CeilDiv(inputs, kInt4Group);
  for (int64_t block = 0; block < blocks; ++block) {
    const int64_t first = row * inputs + block * kInt4Block;
    const int count = std::min<int64_t>(kInt4Block, inputs - block * kInt4Block);
    alignas(64) float w[kInt4Block];
    Convert(weight + first, count, w, kInt4Block);

    Grid grids[kGroups], largest = {};
    for (int g = 0; g < kGroups; ++g) {
      grids[g] = Fit(w + g * kInt4Group);
      largest = {std::max(largest.step, grids[g].step), std::max(largest.depth, grids[g].depth)};
    }
    const float scale = StoreUnit(largest.step, 127, planes.scales, row * blocks + block);
    const float minimum = StoreUnit(largest.depth, 255, planes.minimums, row * blocks + block);

    for (int g = 0; g * kInt4Group < count; ++g) {
      const auto multiple = [](float x, float unit) { return x > 0 ? std::lround(x / unit) : 0; };
      const int64_t at = row * groups + block * kGroups + g;
      planes.factors[at] = multiple(grids[g].step, scale);
      planes.offsets[at] = multiple(grids[g].depth, minimum);
      const Grid grid{scale * planes.factors[at], minimum * planes.offsets[at]};
      for (int k = g * kInt4Group; k < std::min(count, (g + 1) * kInt4Group); k += kLanes) {
        Store(planes.codes + first + k, grid.Codes(Load(w + k)), count - k);
      }
    }
  }
}

}  // namespace

void RoundToInt4(Pool& pool, const void* weight, Dtype weight_dtype, int64_t rows, int64_t inputs,
                 const Planes& planes) {
  WithFloatType(weight_dtype, [&]<class Source>(Source) {
    const auto* source = static_cast<const Source*>(weight);
    pool.RunRows(rows, inputs, [&](int64_t row) { RoundRow(source, row, inputs, planes); });
  });
}

}  // namespace ftops::quantised
