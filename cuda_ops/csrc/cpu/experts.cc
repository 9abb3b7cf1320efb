// out[t] = Σ weight[t][j] * down_e(activation(gate_e(x[t])) * up_e(x[t])), with e = expert[t][j]
//
// A pair is a token with one of its experts. The pairs are sorted by expert, so each expert is one
// product, and all of those share the threads. A token's results are then added in the order in
// which it chose them, so nothing depends on the other tokens.

#include <cmath>
#include <numeric>

#include "activations.h"

namespace ftops {
namespace {

struct Pair {
  int32_t expert, place;  // its place among the sorted pairs
  float weight;
};

// The first of the highest among those that are not yet taken, which it then takes.
int64_t TakeBest(std::span<float> keys) {
  int64_t best = 0;
  for (size_t i = 1; i < keys.size(); ++i) best = keys[i] > keys[best] ? i : best;
  keys[best] = -kInfinity;
  return best;
}

// Even a NaN leaves something to take, so that no expert is chosen twice.
float Finite(float key) { return key > -1e30f ? key : -1e30f; }

void KeepBestGroups(std::span<float> keys, const Routing& routing) {
  const int64_t size = keys.size() / routing.groups;
  thread_local Scratch<float> scratch;
  const std::span<float> sums(scratch.Get(routing.groups), routing.groups);
  for (int64_t group = 0; group < routing.groups; ++group) {
    float best = -kInfinity, second = -kInfinity;
    for (const float key : keys.subspan(group * size, size)) {
      second = std::max(second, std::min(best, key));
      best = std::max(best, key);
    }
    sums[group] = Finite(size > 1 ? best + second : best);
  }
  for (int64_t i = 0; i < routing.kept_groups; ++i) TakeBest(sums);
  for (int64_t group = 0; group < routing.groups; ++group) {
    if (sums[group] > -kInfinity) std::ranges::fill(keys.subspan(group * size, size), -kInfinity);
  }
}

void Route(const float* logits, int64_t count, const Routing& routing, Pair* pairs) {
  thread_local Scratch<float> scratch;
  float* const scores = scratch.Get(2 * count);
  const std::span<float> keys(scores + count, count);
  const float highest = *std::max_element(logits, logits + count);
  Vec sum = {};
  for (int64_t i = 0; i < count; i += kLanes) {
    const Vec x = Load(logits + i, count - i, -kInfinity);
    const Vec score = routing.sigmoid ? Activate(Activation::kSigmoid, x) : Exp(x - highest);
    Store(scores + i, score, count - i);
    sum += score;
  }
  const float all = routing.sigmoid ? 1 : ReduceSum(sum);
  for (int64_t i = 0; i < count; ++i) {
    scores[i] /= all;
    keys[i] = Finite(routing.bias ? scores[i] + routing.bias[i] : scores[i]);
  }
  if (routing.kept_groups < routing.groups) KeepBestGroups(keys, routing);

  const std::span<Pair> chosen(pairs, routing.active);
  float total = 1e-20f;
  for (Pair& pair : chosen) {
    pair.expert = TakeBest(keys);
    total += scores[pair.expert];
  }
  for (Pair& pair : chosen) {
    const float score = scores[pair.expert];
    pair.weight = (routing.renormalise ? score / total : score) * routing.scales[pair.expert];
  }
}

// Gives each pair its place, and each place its token. Returns where each expert's places start.
std::vector<int32_t> Sort(std::span<Pair> pairs, int64_t experts, int64_t active, int32_t* tokens) {
  std::vector<int32_t> starts(experts + 1);
  for (Pair& pair : pairs) pair.place = starts[pair.expert]++;
  std::exclusive_scan(starts.begin(), starts.end(), starts.begin(), 0);
  for (size_t i = 0; i < pairs.size(); ++i) {
    pairs[i].place += starts[pairs[i].expert];
    tokens[pairs[i].place] = i / active;
  }
  return starts;
}

// out has a row for each place. So has x, unless `tokens` names its rows.
void MultiplyStack(Pool& pool, const float* x, const int32_t* tokens, const Stack& stack,
                   std::span<const int32_t> starts, Activation activation, const float* times,
                   float* out) {
  const int64_t inputs = stack[0].inputs, outputs = stack[0].outputs;
  std::vector<Gemm> gemms;
  gemms.reserve(std::min<int64_t>(stack.count, starts.back()));
  for (int64_t expert = 0; expert < stack.count; ++expert) {
    const int64_t first = starts[expert], count = starts[expert + 1] - first;
    if (count == 0) continue;
    gemms.push_back({.x = tokens ? x : x + first * inputs,
                     .rows = tokens ? tokens + first : nullptr,
                     .tokens = count,
                     .first = first,
                     .matrix = &stack[expert],
                     .epilogue = {.bias = stack.Bias(expert),
                                  .activation = activation,
                                  .times = times ? times + first * outputs : nullptr,
                                  .stride = outputs},
                     .out = out + first * outputs});
  }
  Linear(pool, gemms);
}

}  // namespace

void Experts(Pool& pool, Rows x, Rows logits, const Mixture& mixture, const float* residual,
             float residual_scale, float* out) {
  if (x.count == 0) return;
  const int64_t active = mixture.routing.active, places = x.count * active;
  const int64_t size = mixture.down[0].inputs, width = mixture.down[0].outputs;
  std::vector<Pair> pairs(places);
  pool.RunRows(x.count, logits.width * active, [&](int64_t t) {
    Route(logits[t], logits.width, mixture.routing, &pairs[t * active]);
  });
  std::vector<int32_t> tokens(places);
  const std::vector<int32_t> starts = Sort(pairs, logits.width, active, tokens.data());

  thread_local Scratch<float> hidden_scratch, up_scratch, result_scratch;
  float* const hidden = hidden_scratch.Get(places * size);
  float* const up = mixture.up.count ? up_scratch.Get(places * size) : nullptr;
  float* const results = result_scratch.Get(places * width);
  const Activation none = Activation::kNone;
  if (up) MultiplyStack(pool, x.data, tokens.data(), mixture.up, starts, none, nullptr, up);
  MultiplyStack(pool, x.data, tokens.data(), mixture.gate, starts, mixture.activation, up, hidden);
  MultiplyStack(pool, hidden, nullptr, mixture.down, starts, none, nullptr, results);

  pool.RunRows(x.count, width * active, [&](int64_t t) {
    for (int64_t c = 0; c < width; c += kLanes) {
      Vec sum = residual ? Load(residual + t * width + c, width - c) * residual_scale : Vec{};
      for (const Pair& pair : std::span(pairs).subspan(t * active, active)) {
        sum = Fma(Load(results + pair.place * width + c, width - c), Splat(pair.weight), sum);
      }
      Store(out + t * width + c, sum, width - c);
    }
  });
}

void LinearByHead(Pool& pool, Rows x, const Stack& stack, float* out) {
  if (x.count == 0) return;
  const int64_t inputs = stack[0].inputs, outputs = stack[0].outputs;
  std::vector<int32_t> rows(x.count);
  for (int64_t t = 0; t < x.count; ++t) rows[t] = t * stack.count;
  std::vector<Gemm> gemms;
  for (int64_t head = 0; head < stack.count; ++head) {
    gemms.push_back({.x = x.data + head * inputs,
                     .rows = rows.data(),
                     .tokens = x.count,
                     .first = head * x.count,
                     .matrix = &stack[head],
                     .epilogue = {.stride = stack.count * outputs},
                     .out = out + head * outputs});
  }
  Linear(pool, gemms);
}

}  // namespace ftops
