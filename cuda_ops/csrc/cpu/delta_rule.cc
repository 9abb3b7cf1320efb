// The recurrence of Gated DeltaNet. For each token in turn, and each head:
//
//   q, k, v = silu(convolution(qkv)), with q and k scaled to a length of 1 / √key_size and 1
//   S = decay * S;  S += beta * k (v - Sᵀk)ᵀ;  out = Sᵀq
//
// A slot holds the convolution's last inputs, [width - 1][channels], and then each head's S,
// [key_size][value_size]. Tokens go one by one, so the bits do not depend on where a row is cut.

#include <cmath>

#include "activations.h"

namespace ftops {
namespace {

constexpr int64_t kTaskChannels = 512;
constexpr int kVecs = 4;  // of S's columns at a time, for sums that do not wait for each other

struct Row {
  Row(const Sequences& sequences, const DeltaRule& rule, int64_t row)
      : first(sequences.row_starts[row]),
        tokens(sequences.row_starts[row + 1] - first),
        is_new(tokens > 0 && sequences.positions[first] == 0),
        state(sequences.states + sequences.slots[row] * rule.state_size()) {}

  int64_t first, tokens;
  bool is_new;
  float* state;
};

// Channels `begin` to `end` - 1.
void Convolve(Rows qkv, const DeltaRule& rule, const Row& row, int64_t begin, int64_t end,
              float* out) {
  const int64_t kept = rule.width - 1;
  const auto input = [&](int64_t t) {
    return t < 0 ? row.state + (kept + t) * qkv.width : qkv[row.first + t];
  };
  for (int64_t i = 0; i < kept && row.is_new; ++i) {
    std::fill_n(row.state + i * qkv.width + begin, end - begin, 0);
  }
  for (int64_t t = 0; t < row.tokens; ++t) {
    for (int64_t c = begin; c < end; c += kLanes) {
      Vec sum = {};
      for (int64_t i = 0; i < rule.width; ++i) {
        const Vec tap = Load(rule.taps + i * qkv.width + c, end - c);
        sum = Fma(Load(input(t - kept + i) + c, end - c), tap, sum);
      }
      Store(out + (row.first + t) * qkv.width + c, Activate(Activation::kSilu, sum), end - c);
    }
  }
  for (int64_t i = 0; i < kept && row.tokens > 0; ++i) {
    std::copy_n(input(row.tokens - kept + i) + begin, end - begin,
                row.state + i * qkv.width + begin);
  }
}

void ScaleTo(float length, const float* x, int64_t size, float* out) {
  Vec squares = {};
  for (int64_t i = 0; i < size; i += kLanes) {
    squares = Fma(Load(x + i, size - i), Load(x + i, size - i), squares);
  }
  const float scale = length / std::sqrt(ReduceSum(squares) + 1e-6f);
  for (int64_t i = 0; i < size; ++i) out[i] = x[i] * scale;
}

struct Token {
  const float *query, *key, *value;
  float decay, beta;
};

// Updates the `count` columns of S from `column` on, of which it takes at most kVecs vectors.
[[gnu::always_inline]] inline void Update(const Token& token, const DeltaRule& rule, int64_t column,
                                          int64_t count, float* state, float* out) {
  const auto each = [&](auto f) {
    for (int v = 0; v < kVecs; ++v) f(v, column + v * kLanes, count - v * kLanes);
  };
  Vec recalled[kVecs] = {}, change[kVecs], result[kVecs] = {};
  for (int64_t i = 0; i < rule.key_size; ++i) {
    each([&](int v, int64_t c, int64_t left) {
      const Vec s = Load(state + i * rule.value_size + c, left);
      recalled[v] = Fma(s, Splat(token.key[i]), recalled[v]);
    });
  }
  each([&](int v, int64_t c, int64_t left) {
    change[v] = (Load(token.value + c, left) - recalled[v] * token.decay) * token.beta;
  });
  for (int64_t i = 0; i < rule.key_size; ++i) {
    const Vec key = Splat(token.key[i]), query = Splat(token.query[i]);
    each([&](int v, int64_t c, int64_t left) {
      float* at = state + i * rule.value_size + c;
      const Vec s = Fma(change[v], key, Load(at, left) * token.decay);
      Store(at, s, left);
      result[v] = Fma(s, query, result[v]);
    });
  }
  each([&](int v, int64_t c, int64_t left) { Store(out + c, result[v], left); });
}

void RecurHead(Rows mixed, const float* gates, const DeltaRule& rule, const Row& row, int64_t head,
               float* out) {
  const int64_t key_size = rule.key_size, value_size = rule.value_size;
  const int64_t keys = rule.key_heads * key_size;
  const int64_t key_head = (rule.first + head) / rule.group % rule.key_heads;
  float* const state = row.state + (rule.width - 1) * mixed.width + head * key_size * value_size;
  if (row.is_new) std::fill_n(state, key_size * value_size, 0);
  thread_local Scratch<float> scratch;
  float *const query = scratch.Get(2 * key_size), *const key = query + key_size;

  for (int64_t t = row.first; t < row.first + row.tokens; ++t) {
    ScaleTo(1 / std::sqrt(float(key_size)), mixed[t] + key_head * key_size, key_size, query);
    ScaleTo(1, mixed[t] + keys + key_head * key_size, key_size, key);
    const float* own = gates + 2 * t * rule.heads + head;
    const float alpha = own[rule.heads] + rule.biases[head];
    const float softplus = alpha > 20 ? alpha : std::log1p(std::exp(alpha));
    const Token token{.query = query,
                      .key = key,
                      .value = mixed[t] + 2 * keys + head * value_size,
                      .decay = std::exp(rule.rates[head] * softplus),
                      .beta = 1 / (1 + std::exp(-own[0]))};
    float* const result = out + (t * rule.heads + head) * value_size;
    constexpr int64_t kWhole = kVecs * kLanes;
    int64_t c = 0;
    for (; c + kWhole <= value_size; c += kWhole) Update(token, rule, c, kWhole, state, result);
    if (c < value_size) Update(token, rule, c, value_size - c, state, result);
  }
}

}  // namespace

void Recur(Pool& pool, Rows qkv, const float* gates, const DeltaRule& rule,
           const Sequences& sequences, float* out) {
  thread_local Scratch<float> scratch;
  float* const mixed = scratch.Get(qkv.count * qkv.width);
  const int64_t chunks = CeilDiv(qkv.width, kTaskChannels);
  pool.Run(sequences.rows * chunks, [&](int64_t task) {
    const int64_t begin = task % chunks * kTaskChannels;
    const int64_t end = std::min(begin + kTaskChannels, qkv.width);
    Convolve(qkv, rule, Row(sequences, rule, task / chunks), begin, end, mixed);
  });
  pool.Run(sequences.rows * rule.heads, [&](int64_t task) {
    const Row row(sequences, rule, task / rule.heads);
    RecurHead({mixed, qkv.count, qkv.width}, gates, rule, row, task % rule.heads, out);
  });
}

}  // namespace ftops
