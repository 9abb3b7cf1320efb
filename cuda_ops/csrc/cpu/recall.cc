// out = scores + gain * relu(softmax(priors + query keysᵀ) - floor) values
//
// keys is [examples, width], and values [examples, vocabulary]. Few weights clear the floor, and
// only their values are read.

#include <cmath>
#include <numeric>

#include "kernels.h"
#include "vec.h"

namespace ftops {
namespace {

constexpr int64_t kTaskScores = 8192;

struct Term {
  const float* values;
  float weight;
};

float Dot(const float* a, const float* b, int64_t width) {
  Vec sum = {};
  for (int64_t i = 0; i < width; i += kLanes) {
    sum = Fma(Load(a + i, width - i), Load(b + i, width - i), sum);
  }
  return ReduceSum(sum);
}

std::vector<Term> Weigh(const float* query, int64_t width, const float* priors,
                        const Examples& examples, int64_t vocabulary) {
  std::vector<float> weights(examples.count);
  for (int64_t n = 0; n < examples.count; ++n) {
    weights[n] = priors[n] + Dot(query, examples.keys + n * width, width);
  }
  const float highest = std::ranges::max(weights);
  for (float& weight : weights) weight = std::exp(weight - highest);
  const float total = std::accumulate(weights.begin(), weights.end(), 0.0f);

  std::vector<Term> terms;
  for (int64_t n = 0; n < examples.count; ++n) {
    if (const float weight = weights[n] / total - examples.floor; weight > 0) {
      terms.push_back({examples.values + n * vocabulary, examples.gain * weight});
    }
  }
  return terms;
}

}  // namespace

void Recall(Pool& pool, Rows scores, Rows query, const float* priors, const Examples& examples,
            float* out) {
  const int64_t vocabulary = scores.width;
  for (int64_t row = 0; row < scores.count; ++row) {
    const auto terms =
        Weigh(query[row], query.width, priors + row * examples.count, examples, vocabulary);
    pool.Run(CeilDiv(vocabulary, kTaskScores), [&](int64_t task) {
      const int64_t end = std::min(vocabulary, (task + 1) * kTaskScores);
      for (int64_t i = task * kTaskScores; i < end; i += kLanes) {
        Vec sum = Load(scores[row] + i, end - i);
        for (const Term& term : terms) {
          sum = Fma(Load(term.values + i, end - i), Splat(term.weight), sum);
        }
        Store(out + row * vocabulary + i, sum, end - i);
      }
    });
  }
}

}  // namespace ftops
