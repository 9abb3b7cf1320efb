// Rounds a matrix to codes of a few bits, with no calibration data:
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

constexpr int kGroups = kRoundedBlock / kRoundedGroup;
// For each start of the fit, a group's range is cut into this many steps more than the codes have.
constexpr float kExtraSteps[] = {-1.2f, -0.8f, -0.4f, 0, 0.4f, 0.8f, 1.2f};

// The values that a group's codes stand for: step * code - depth.
struct Grid {
  Vec Codes(Vec w) const {
    const float inverse = step > 0 ? 1 / step : 0;
    return Round(Min(Max((w + depth) * inverse, Vec{}), Splat(top)));
  }

  float step, depth;
  float top;  // the highest code
};

Grid Fit(const float* w, float top) {
  Vec highest = {}, deepest = {};
  for (int k = 0; k < kRoundedGroup; k += kLanes) {
    highest = Max(Load(w + k), highest);
    deepest = Max(-Load(w + k), deepest);
  }
  const float depth = ReduceMax(deepest), range = ReduceMax(highest) + depth;
  Grid best{};
  float most_explained = 0;  // of the sum of the weights' squares
  for (const float extra : kExtraSteps) {
    const float steps = top + extra, start = range / steps;
    const float zero = std::clamp(std::nearbyint(depth / start + (top - steps) / 2), 0.0f, top);
    Vec products = {}, squares = {};
    for (int k = 0; k < kRoundedGroup; k += kLanes) {
      const Vec multiple = Grid{start, zero * start, top}.Codes(Load(w + k)) - zero;
      products = Fma(multiple, Load(w + k), products);
      squares = Fma(multiple, multiple, squares);
    }
    const float product = ReduceSum(products), step = product / ReduceSum(squares);
    if (step * product > most_explained) {
      most_explained = step * product;
      best = {step, zero * step, top};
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
void RoundRow(const Source* weight, int64_t row, int64_t inputs, float top, const Planes& planes) {
  const int64_t blocks = CeilDiv(inputs, kRoundedBlock), groups = CeilDiv(inputs, kRoundedGroup);
  for (int64_t block = 0; block < blocks; ++block) {
    const int64_t first = row * inputs + block * kRoundedBlock;
    const int count = std::min<int64_t>(kRoundedBlock, inputs - block * kRoundedBlock);
    alignas(64) float w[kRoundedBlock];
    Convert(weight + first, count, w, kRoundedBlock);

    Grid grids[kGroups], largest = {};
    for (int g = 0; g < kGroups; ++g) {
      grids[g] = Fit(w + g * kRoundedGroup, top);
      largest = {std::max(largest.step, grids[g].step), std::max(largest.depth, grids[g].depth)};
    }
    const float scale = StoreUnit(largest.step, 127, planes.scales, row * blocks + block);
    const float minimum = StoreUnit(largest.depth, 255, planes.minimums, row * blocks + block);

    for (int g = 0; g * kRoundedGroup < count; ++g) {
      const auto multiple = [](float x, float unit) { return x > 0 ? std::lround(x / unit) : 0; };
      const int64_t at = row * groups + block * kGroups + g;
      planes.factors[at] = multiple(grids[g].step, scale);
      planes.offsets[at] = multiple(grids[g].depth, minimum);
      const Grid grid{scale * planes.factors[at], minimum * planes.offsets[at], top};
      for (int k = g * kRoundedGroup; k < std::min(count, (g + 1) * kRoundedGroup); k += kLanes) {
        Store(planes.codes + first + k, grid.Codes(Load(w + k)), count - k);
      }
    }
  }
}

}  // namespace

void RoundToCodes(Pool& pool, const void* weight, Dtype weight_dtype, int64_t rows, int64_t inputs,
                  int bits, const Planes& planes) {
  WithFloatType(weight_dtype, [&]<class Source>(Source) {
    const auto* source = static_cast<const Source*>(weight);
    pool.RunRows(rows, inputs,
                 [&](int64_t row) { RoundRow(source, row, inputs, (1 << bits) - 1, planes); });
  });
}

}  // namespace ftops::quantised
