// Rounds a matrix to four bits, with no calibration data:
//
//   W[n][k] ≈ scale[n][b] * factor[n][g] * code[n][k] - minimum[n][b] * offset[n][g]
//
// Each group's grid has a point at zero. Models put their largest activations on weights that are
// next to nothing, and any other grid would give those an error of up to half a step. The step is
// fitted by least squares from several starts. It is then rounded to a byte, and the codes chosen
// anew.

#include <cmath>

#include "kernels.h"
#include "vec.h"

namespace ftops::quantised {
namespace {

constexpr int kGroups = kInt4Block / kInt4Group;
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

Grid Fit(const float* w) {
  Vec highest = {}, deepest = {};
  for (int k = 0; k < kInt4Group; k += kLanes) {
    highest = Max(Load(w + k), highest);
    deepest = Max(-Load(w + k), deepest);
  }
  const float depth = ReduceMax(deepest), range = ReduceMax(highest) + depth;
  Grid best{};
  float most_explained = 0;  // of the sum of the weights' squares
  for (const float steps : kSteps) {
    const float start = range / steps;
    const float zero = std::clamp(std::nearbyint(depth / start + (15 - steps) / 2), 0.0f, 15.0f);
    Vec products = {}, squares = {};
    for (int k = 0; k < kInt4Group; k += kLanes) {
      const Vec multiple = Grid{start, zero * start}.Codes(Load(w + k)) - zero;
      products = Fma(multiple, Load(w + k), products);
      squares = Fma(multiple, multiple, squares);
    }
    const float product = ReduceSum(products), step = product / ReduceSum(squares);
    if (step * product > most_explained) {
      most_explained = step * product;
      best = {step, zero * step};
    }
  }
  return best;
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
