// out = softmax(scale * q·k + slope * distance) v, with K and V read from the pages of cache.h.
//
// query is [tokens, heads, head_size], and out [tokens, heads, value_size]. A task takes some of
// the queries that share a sequence and a KV head, and passes over their keys in spans, keeping a
// running softmax. Spans start at fixed positions and a hidden key adds an exact zero, so a query's
// result does not depend on which others go with it. The first tile of queries fetches V while it
// reads K, and the next K while it reads V.

#include <cmath>

#include "cache.h"

namespace ftops {
namespace {

constexpr int kSpan = 256;
constexpr int kSpanBlocks = kSpan / kBlockTokens;
constexpr int kTaskQueries = 8 * kTileRows;
static_assert(kTileColumns % kBlockTokens == 0 && kSpan % kTileColumns == 0);

// A row's queries for one KV head are numbered by token, and then by head.
struct Task {
  int64_t row, kv_head, first, count;
};

// Key positions from `begin` to `end` - 1.
struct Range {
  int begin, end;

  Range Within(int span) const {
    return {std::clamp(begin - span, 0, kSpan), std::clamp(end - span, 0, kSpan)};
  }
};

struct Query {
  Vec weight_sum;
  float highest;  // score so far, in powers of two
  Range seen;
  int position;
  float scale;     // from q·k to powers of two
  float slope;     // in units of q·k
  int64_t offset;  // in `out`
};

Range SeenByAny(const Query* queries, int count) {
  Range range{std::numeric_limits<int>::max(), 0};
  for (int i = 0; i < count; ++i) {
    range = {std::min(range.begin, queries[i].seen.begin),
             std::max(range.end, queries[i].seen.end)};
  }
  return range;
}

template <class Stored>
class Attender {
 public:
  Attender(const Cache& cache, const Attention& attention, const Task& task, const float* query)
      : pages_(cache, task.kv_head),
        table_(attention.block_tables + task.row * attention.table_width),
        head_size_(cache.head_size),
        stride_(RoundUp(head_size_, kLanes)),
        value_size_(attention.value_size),
        value_stride_(RoundUp(value_size_, kLanes)),
        is_latent_(cache.kinds == 1),
        count_(task.count) {
    thread_local Scratch<Input> inputs;
    thread_local Scratch<float> sums;
    thread_local Scratch<Stored> copies;
    inputs_ = inputs.Get(count_ * stride_);
    sums_ = sums.Get(count_ * value_stride_);
    copies_ = copies.Get(kSpanBlocks * pages_.size() + kLanes * kDepth);
    std::fill_n(sums_, count_ * value_stride_, 0);

    const int group = attention.heads / cache.kv_heads;
    for (int i = 0; i < count_; ++i) {
      const int64_t token = attention.row_starts[task.row] + (task.first + i) / group;
      const int64_t head = task.kv_head * group + (task.first + i) % group;
      const int position = attention.positions[token];
      const int begin =
          attention.window ? std::max<int64_t>(position + 1 - attention.window, 0) : 0;
      const int64_t index = token * attention.heads + head;
      const float growth = attention.growth * std::log1p(float(position / attention.period));
      const float scale = attention.scale * (1 + growth);
      queries_[i] = {.weight_sum = Vec{},
                     .highest = std::numeric_limits<float>::lowest(),
                     .seen = {begin, attention.visible[token]},
                     .position = position,
                     .scale = scale * kLog2E,
                     .slope = attention.slopes ? attention.slopes[head] / scale : 0,
                     .offset = index * value_size_};
      if (attention.sinks) {  // as if it were a key that came first
        queries_[i].highest = attention.sinks[head] * kLog2E;
        queries_[i].weight_sum[0] = 1;
      }
      Convert(query + index * head_size_, head_size_, inputs_ + i * stride_, stride_);
    }
  }

  void Run(float* out) {
    const Range seen = SeenByAny(queries_, count_);
    for (int span = seen.begin / kSpan * kSpan; span < seen.end; span += kSpan) {
      FindPages(span, seen);
      ForEachTile(count_, [&](auto height, int first) {
        first ? AddSpan<height, false>(span, first) : AddSpan<height, true>(span, first);
      });
    }
    for (int i = 0; i < count_; ++i) {
      const float scale = 1 / ReduceSum(queries_[i].weight_sum);
      for (int64_t c = 0; c < value_size_; c += kLanes) {
        const Vec sum = Load(sums_ + i * value_stride_ + c);
        Store(out + queries_[i].offset + c, sum * scale, value_size_ - c);
      }
    }
  }

 private:
  using Input = Product<Stored>::Input;
  static constexpr int kDepth = Product<Stored>::kDepth;

  void FindPages(int span, Range seen) {
    const int first = seen.begin / kBlockTokens, last = (seen.end - 1) / kBlockTokens;
    for (int b = 0; b < kSpanBlocks; ++b) {
      // A tile may reach past either end. Any page will do there, because its scores get hidden.
      const int index = span / kBlockTokens + b;
      const int32_t block = table_[std::clamp(index, first, last)];
      keys_[b] = pages_.Keys(block);
      values_[b] = is_latent_ ? keys_[b] : pages_.Values(block);
      // After the last span, the next task most likely reads the next KV head from the start.
      next_keys_[b] = span + kSpan < seen.end
                          ? pages_.Keys(table_[std::min(index + kSpanBlocks, last)])
                          : pages_.Keys(table_[std::min(first + b, last)]) + pages_.size();
      const int written = seen.end - index * kBlockTokens;
      Stored* const copy = copies_ + b * pages_.size();
      if (written <= 0) continue;
      if (is_latent_) {
        values_[b] = ValuesOfKeys(keys_[b], written, copy);
      } else if (written < kBlockTokens || head_size_ != stride_) {
        values_[b] = CleanCopy(values_[b], written, copy);
      }
    }
  }

  // Zero times a NaN in an unwritten slot is no zero, and a head size that is no multiple of
  // kLanes makes the last vector reach past the page. Such pages are read from a copy.
  const Stored* CleanCopy(const Stored* page, int written, Stored* copy) const {
    const int tokens = RoundUp(std::min(written, kBlockTokens), kDepth);
    std::fill(std::copy_n(page, tokens * head_size_, copy), copy + pages_.size(), Stored{});
    for (int token = written; token < tokens; ++token) {
      for (int64_t c = 0; c < head_size_; ++c) copy[pages_.ValueIndex(token, c, head_size_)] = {};
    }
    return copy;
  }

  // A page of latents, laid out as values. All of a task's queries share the cost.
  const Stored* ValuesOfKeys(const Stored* keys, int written, Stored* copy) const {
    const int64_t size = value_size_, skipped = head_size_ - size;
    for (int token = 0; token < kBlockTokens; ++token) {
      for (int64_t c = 0; c < size; ++c) {
        copy[pages_.ValueIndex(token, c, size)] =
            token < written ? keys[pages_.KeyIndex(token, skipped + c)] : Stored{};
      }
    }
    return copy;
  }

  template <int kRows, bool kFetches>
  void AddSpan(int span, int first) {
    const Range keys = SeenByAny(queries_ + first, kRows).Within(span);
    if (keys.begin >= keys.end) return;
    const Range blocks{keys.begin / kBlockTokens * kBlockTokens,
                       int(RoundUp(keys.end, kBlockTokens))};
    for (int key = keys.begin / kTileColumns * kTileColumns; key < keys.end; key += kTileColumns) {
      Score<kRows, kFetches>(first, key);
    }
    for (int r = 0; r < kRows; ++r) BiasAndHide(queries_[first + r], span, blocks, scores_[r]);
    Weigh<kRows>(first, blocks);
    int64_t c = 0;
    for (; c + kTileColumns <= value_stride_; c += kTileColumns)
      Blend<kRows, kTileVecs, kFetches>(first, blocks, c);
    for (; c < value_stride_; c += kLanes) Blend<kRows, 1, kFetches>(first, blocks, c);
  }

  // scores = q·k for one tile of keys.
  template <int kRows, bool kFetches>
  [[gnu::noinline, gnu::flatten]] void Score(int first, int key) {
    Tile<Stored, kRows> tile{};
    const Input* inputs = inputs_ + first * stride_;
    const int block = key / kBlockTokens;
    for (int64_t channel = 0; channel < head_size_; channel += kDepth) {
      tile.Step(inputs + channel, stride_, [&](int c) {
        const int64_t at = channel * kBlockTokens + c % kBlockTokens * kDepth;
        if (kFetches) Prefetch(values_[block + c / kBlockTokens] + at);
        return keys_[block + c / kBlockTokens] + at;
      });
    }
    tile.Each([&](Vec sum, int r, int c) { Store(&scores_[r][key + c], sum); });
  }

  static void BiasAndHide(const Query& query, int span, Range blocks, float* scores) {
    if (query.slope != 0) {
      for (int key = blocks.begin; key < blocks.end; key += kLanes) {
        const Vec distance = ToFloats(LaneIndices() + (span + key - query.position));
        Store(scores + key, Fma(distance, Splat(query.slope), Load(scores + key)));
      }
    }
    const Range seen = query.seen.Within(span);
    const auto hide = [&](int begin, int end) {
      for (int key = begin / kLanes * kLanes; key < end; key += kLanes) {
        const IntVec keys = LaneIndices() + key;
        Store(scores + key, (keys >= begin) & (keys < end) ? -kInfinity : Load(scores + key));
      }
    };
    hide(blocks.begin, seen.begin);
    hide(seen.end, blocks.end);
  }

  // weights = 2^(score - highest), and what was summed before is rescaled to the new highest.
  // The rows go side by side, because each one alone is a chain of dependent instructions.
  template <int kRows>
  [[gnu::noinline, gnu::flatten]] void Weigh(int first, Range blocks) {
    const auto scale = [&](int r) { return Splat(queries_[first + r].scale); };
    Vec highest[kRows], weight_sums[kRows];
    Unroll<kRows>([&](int r) { highest[r] = Splat(-kInfinity); });
    for (int key = blocks.begin; key < blocks.end; key += kLanes) {
      Unroll<kRows>([&](int r) { highest[r] = Max(Load(&scores_[r][key]), highest[r]); });
    }
    Unroll<kRows>([&](int r) {
      Query& query = queries_[first + r];
      const Vec before = Splat(query.highest);
      highest[r] = Max(ReduceMax(highest[r]) * scale(r), before);
      query.highest = highest[r][0];
      const Vec shrink = Exp2(before - highest[r]);
      weight_sums[r] = query.weight_sum * shrink;
      float* sums = sums_ + (first + r) * value_stride_;
      for (int64_t c = 0; c < value_stride_; c += kLanes) Store(sums + c, Load(sums + c) * shrink);
    });
    for (int key = blocks.begin; key < blocks.end; key += kLanes) {
      Unroll<kRows>([&](int r) {
        const Vec weight = Exp2(Fma(Load(&scores_[r][key]), scale(r), -highest[r]));
        weight_sums[r] += weight;
        Store(&weights_[r][key], weight);
      });
    }
    Unroll<kRows>([&](int r) { queries_[first + r].weight_sum = weight_sums[r]; });
  }

  // sums += weights · V, for kVecs vectors of channels.
  template <int kRows, int kVecs, bool kFetches>
  [[gnu::noinline, gnu::flatten]] void Blend(int first, Range blocks, int64_t channel) {
    Tile<Stored, kRows, kVecs> tile;
    const int64_t stride = value_stride_, size = value_size_;
    float* sums = sums_ + first * stride + channel;
    tile.Each([&](Vec& sum, int r, int c) { sum = Load(sums + r * stride + c); });
    for (int key = blocks.begin; key < blocks.end; key += kBlockTokens) {
      const Stored *page = values_[key / kBlockTokens], *next = next_keys_[key / kBlockTokens];
#pragma GCC unroll 1
      for (int token = 0; token < kBlockTokens; token += kDepth) {
        tile.Step(&weights_[0][key + token], kSpan, [&](int c) {
          const int64_t at = token * size + (channel + c) * kDepth;
          if (kFetches) Prefetch(next + at);
          return page + at;
        });
      }
    }
    asm("" : "+r"(sums));  // or GCC keeps each address from above on the stack
    tile.Each([&](Vec sum, int r, int c) { Store(sums + r * stride + c, sum); });
  }

  const Pages<Stored> pages_;
  const int32_t* const table_;
  const int64_t head_size_, stride_, value_size_, value_stride_;
  const bool is_latent_;
  const int count_;

  Query queries_[kTaskQueries];
  Input* inputs_;  // [count][stride]
  float* sums_;    // [count][value_stride]

  // Of the current span.
  const Stored *keys_[kSpanBlocks], *values_[kSpanBlocks], *next_keys_[kSpanBlocks];
  Stored* copies_;
  alignas(64) float scores_[kTileRows][kSpan];
  alignas(64) Input weights_[kTileRows][kSpan];
};

}  // namespace

void Attend(Pool& pool, const float* query, const Cache& cache, const Attention& attention,
            float* out) {
  std::vector<Task> tasks;
  for (int64_t row = 0; row < attention.rows; ++row) {
    const int64_t tokens = attention.row_starts[row + 1] - attention.row_starts[row];
    const int64_t queries = tokens * (attention.heads / cache.kv_heads);
    for (int64_t kv_head = 0; kv_head < cache.kv_heads; ++kv_head) {
      for (int64_t first = 0; first < queries; first += kTaskQueries) {
        tasks.push_back({row, kv_head, first, std::min<int64_t>(kTaskQueries, queries - first)});
      }
    }
  }
  WithFloatType(cache.dtype, [&]<class Stored>(Stored) {
    pool.Run(tasks.size(),
             [&](int64_t i) { Attender<Stored>(cache, attention, tasks[i], query).Run(out); });
  });
}

}  // namespace ftops
