// The ops on scores [rows, vocabulary]. One thread takes a whole row. Nothing sorts a row: top-k
// and top-p both come down to finding the lowest score that is kept.

#include <array>
#include <cmath>
#include <numeric>

#include "kernels.h"
#include "vec.h"

namespace ftops {
namespace {

// Ignores NaN.
float Highest(const float* scores, int64_t count) {
  Vec top = Splat(-kInfinity);
  for (int64_t i = 0; i < count; i += kLanes)
    top = Max(Load(scores + i, count - i, -kInfinity), top);
  return ReduceMax(top);
}

// The lowest id with the highest score(first id of a vector). It is 0 if all are NaN or -inf.
template <class F>
int32_t Best(int64_t count, F score) {
  Vec top = Splat(-kInfinity);
  IntVec where = {};
  for (int32_t i = 0; i < count; i += kLanes) {
    const Vec x = score(i);
    where = x > top ? LaneIndices() + i : where;
    top = Max(x, top);
  }
  const float highest = ReduceMax(top);
  int32_t best = count - 1;
  for (int lane = 0; lane < kLanes; ++lane) {
    if (top[lane] == highest) best = std::min(best, where[lane]);
  }
  return best;
}

// An integer that is lower for a higher score.
uint32_t Rank(float score) {
  const auto bits = std::bit_cast<int32_t>(score);
  return bits ^ (~(bits >> 31) & 0x7fffffff);
}

// The highest score such that those at or above it weigh at least `target`, by radix selection:
// weigh the candidates by the leading bits of their rank, keep the bin in which the target falls,
// and go on with the next bits. No score may be NaN or -0.
template <class Weight>
float Cutoff(const float* scores, int64_t count, Weight weight, double target) {
  constexpr int kBits = 11, kBins = 1 << kBits;
  thread_local Scratch<int32_t> scratch;
  int32_t* ids = scratch.Get(count);
  std::iota(ids, ids + count, 0);
  for (const int shift : {32 - kBits, 32 - 2 * kBits, 0}) {
    const auto bin_of = [&](int32_t id) { return Rank(scores[id]) >> shift & (kBins - 1); };
    std::array<double, kBins> bins = {};
    for (int64_t i = 0; i < count; ++i) bins[bin_of(ids[i])] += weight(ids[i]);
    uint32_t last = kBins - 1, bin = 0;
    while (bins[last] == 0) --last;
    for (; bin < last && (bins[bin] == 0 || bins[bin] < target); ++bin) target -= bins[bin];
    count = std::remove_if(ids, ids + count, [&](int32_t id) { return bin_of(id) != bin; }) - ids;
  }
  return scores[ids[0]];
}

float KthHighest(const float* scores, int64_t count, int64_t k) {
  return Cutoff(scores, count, [](int32_t) { return 1; }, k);
}

// The lowest score of the fewest that hold `top_p` of the probability of those from `floor` up.
// The highest score is 0.
float NucleusFloor(const float* scores, int64_t count, float floor, float top_p) {
  thread_local Scratch<float> kept_scratch, mass_scratch;
  if (floor > -kInfinity) {
    float* kept = kept_scratch.Get(count);
    count = std::copy_if(scores, scores + count, kept, [&](float x) { return x >= floor; }) - kept;
    scores = kept;
  }
  float* masses = mass_scratch.Get(RoundUp(count, kLanes));
  double lanes[kLanes] = {};
  for (int64_t i = 0; i < count; i += kLanes) {
    Store(masses + i, Exp(Load(scores + i, count - i, -kInfinity)));
    for (int lane = 0; lane < kLanes; ++lane) lanes[lane] += masses[i + lane];
  }
  const double total = std::accumulate(lanes, lanes + kLanes, 0.0);
  return Cutoff(scores, count, [&](int32_t id) { return masses[id]; }, top_p * total);
}

// Makes scores fit for Cutoff.
Vec Ordered(Vec scores) { return Max(scores + 0.0f, Splat(-kInfinity)); }

// See gumbel_noise in ftops/reference.py.
Vec GumbelNoise(const int32_t* key, int32_t first_id) {
  const auto mix = [](BitVec h) {
    h = (h ^ h >> 16) * 0x85ebca6b;
    h = (h ^ h >> 13) * 0xc2b2ae35;
    return h ^ h >> 16;
  };
  const BitVec bits = mix(mix(BitVec((LaneIndices() + first_id) ^ key[0])) + uint32_t(key[1]));
  return -Log(-Log((ToFloats(IntVec(bits >> 9)) + 0.5f) * 0x1p-23f));
}

int32_t SampleRow(const float* scores, int64_t count, const Draws& draws, int64_t row) {
  const auto score = [&](int64_t i) { return Load(scores + i, count - i, -kInfinity); };
  const float temperature = draws.temperature[row];
  if (!(temperature > 0 && temperature < kInfinity)) return Best(count, score);
  const float highest = Highest(scores, count);
  if (std::isinf(highest)) return Best(count, score);

  thread_local Scratch<float> scratch;
  float* scaled = scratch.Get(RoundUp(count, kLanes));
  for (int64_t i = 0; i < count; i += kLanes) {
    Store(scaled + i, Ordered((score(i) - highest) / temperature));
  }
  float floor = -kInfinity;
  if (const int32_t k = draws.top_k[row]; 0 < k && k < count) floor = KthHighest(scaled, count, k);
  if (draws.top_p[row] < 1) floor = NucleusFloor(scaled, count, floor, draws.top_p[row]);
  floor = std::max(floor, std::log(draws.min_p[row]));
  return Best(count, [&](int32_t i) {
    const Vec x = Load(scaled + i);
    return x >= floor ? x + GumbelNoise(draws.keys + 2 * row, i) : -kInfinity;
  });
}

void TopKRow(const float* scores, int64_t count, int64_t k, int32_t* ids) {
  thread_local Scratch<float> scratch;
  float* ordered = scratch.Get(RoundUp(count, kLanes));
  for (int64_t i = 0; i < count; i += kLanes)
    Store(ordered + i, Ordered(Load(scores + i, count - i)));
  const float floor = KthHighest(ordered, count, k);
  int64_t found = 0;
  for (int32_t id = 0; id < count; ++id) {
    if (ordered[id] > floor) ids[found++] = id;
  }
  for (int32_t id = 0; found < k; ++id) {
    if (ordered[id] == floor) ids[found++] = id;
  }
  std::stable_sort(ids, ids + k, [&](int32_t a, int32_t b) { return ordered[a] > ordered[b]; });
}

float LogSumExpRow(const float* logits, int64_t count) {
  const float highest = Highest(logits, count);
  Vec sum = {};
  for (int64_t i = 0; i < count; i += kLanes) {
    sum += Exp(Load(logits + i, count - i, -kInfinity) - highest);
  }
  return std::isinf(highest) ? highest : highest + std::log(ReduceSum(sum));
}

}  // namespace

void LogSumExp(Pool& pool, Rows logits, float* out) {
  pool.RunRows(logits.count, logits.width,
               [&](int64_t row) { out[row] = LogSumExpRow(logits[row], logits.width); });
}

void LogProbs(Pool& pool, Rows logits, const int32_t* ids, int64_t count, float* out) {
  pool.RunRows(logits.count, logits.width, [&](int64_t row) {
    const float normaliser = LogSumExpRow(logits[row], logits.width);
    for (int64_t i = row * count; i < (row + 1) * count; ++i) {
      out[i] = logits[row][ids[i]] - normaliser;
    }
  });
}

void TopK(Pool& pool, Rows scores, int64_t k, int32_t* ids) {
  pool.RunRows(scores.count, scores.width,
               [&](int64_t row) { TopKRow(scores[row], scores.width, k, ids + row * k); });
}

void Sample(Pool& pool, Rows scores, const Draws& draws, int32_t* ids) {
  pool.RunRows(scores.count, scores.width,
               [&](int64_t row) { ids[row] = SampleRow(scores[row], scores.width, draws, row); });
}

}  // namespace ftops
