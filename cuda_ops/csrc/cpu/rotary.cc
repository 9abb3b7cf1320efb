// Splits qkv [tokens, (heads + kinds * kv_heads) head_size] and normalises each head. In Q and K it
// turns each pair (u, v) into (u cos - v sin, v cos + u sin). It writes K and any V to the cache.

#include <cmath>

#include "cache.h"

namespace ftops {
namespace {

void PrepareHead(const float* head, int64_t head_size, const Norm& norm, const Rotation& rotation,
                 int64_t token, float* out) {
  if (norm.weight) {
    NormaliseRow(head, head_size, norm, nullptr, out);
  } else {
    for (int64_t c = 0; c < head_size; c += kLanes)
      Store(out + c, Load(head + c, head_size - c), head_size - c);
  }
  const float *cos = rotation.angles + token * 2 * rotation.pairs, *sin = cos + rotation.pairs;
  int64_t first = 0;
  for (; rotation.stride == 1 && first + kLanes / 2 <= rotation.pairs; first += kLanes / 2) {
    const Vec c = FromLanes([&](int i) { return cos[first + i / 2]; });
    const Vec s = FromLanes([&](int i) { return sin[first + i / 2]; });
    const Vec pairs = Load(out + 2 * first);
    Store(out + 2 * first, pairs * c + Exchange<1>(pairs) * (LaneIndices() & 1 ? s : -s));
  }
  for (; first < rotation.pairs; first += rotation.stride) {
    float *us = out + 2 * first, *vs = us + rotation.stride;
    int64_t i = 0;
    for (; i + kLanes <= rotation.stride; i += kLanes) {
      const Vec u = Load(us + i), v = Load(vs + i), c = Load(cos + first + i),
                s = Load(sin + first + i);
      Store(us + i, u * c - v * s);
      Store(vs + i, v * c + u * s);
    }
    for (; i < rotation.stride; ++i) {
      const float u = us[i], v = vs[i], c = cos[first + i], s = sin[first + i];
      us[i] = u * c - v * s;
      vs[i] = v * c + u * s;
    }
  }
}

template <class Stored>
void StoreHead(const float* key, const float* value, const Cache& cache, int64_t kv_head,
               int32_t slot) {
  constexpr int kDepth = Pages<Stored>::kDepth;
  const Pages<Stored> pages(cache, kv_head);
  const int64_t size = cache.head_size, padded = RoundUp(size, kLanes);
  const int block = slot / kBlockTokens, token = slot % kBlockTokens;
  thread_local Scratch<Stored> scratch;
  Stored* rounded = scratch.Get(padded);

  Convert(key, size, rounded, padded);
  Stored* keys = pages.Keys(block) + token * kDepth;
  for (int64_t c = 0; c < size; c += kDepth) {
    std::memcpy(keys + c * kBlockTokens, rounded + c, kDepth * sizeof(Stored));
  }
  if (!value) return;
  Convert(value, size, rounded, padded);
  Stored* values = pages.Values(block) + pages.ValueIndex(token, 0, size);
  for (int64_t c = 0; c < size; ++c) values[c * kDepth] = rounded[c];
}

// Blocks are first used in ascending order. So when a step begins one, the next is due soon.
template <class Stored>
void ExpectNextBlock(Pool& pool, const Cache& cache, std::span<const int32_t> slots) {
  int64_t next = 0;
  for (const int32_t slot : slots) {
    if (slot % kBlockTokens == 0) next = std::max<int64_t>(next, slot / kBlockTokens + 1);
  }
  if (next == 0 || next == cache.blocks) return;
  const Pages<Stored> pages(cache, 0);
  const auto start = [&](int64_t block) { return reinterpret_cast<char*>(pages.Keys(block)); };
  pool.MayWrite({start(next), start(next + 1)});
}

}  // namespace

void Angles(Pool& pool, const int32_t* positions, const int32_t* tables, int64_t tokens,
            int64_t streams, const float* frequencies, int64_t pairs, float scale, float* out) {
  pool.RunRows(tokens, pairs, [&](int64_t t) {
    const float* table = frequencies + tables[t] * pairs;
    for (int64_t pair = 0; pair < pairs; ++pair) {
      const float turn = positions[t * streams + pair / (pairs / streams)] * table[pair];
      out[2 * t * pairs + pair] = scale * std::cos(turn);
      out[(2 * t + 1) * pairs + pair] = scale * std::sin(turn);
    }
  });
}

// A task takes one KV head and its queries. So no two threads write to one line of the cache or
// wait for one fresh page, and a few tokens' heads stay with the thread that attends to them.
void RotateAndStore(Pool& pool, Rows qkv, const Cache& cache, const int32_t* slots,
                    const Rotation& rotation, const HeadNorms& norms, float* query) {
  const int64_t size = cache.head_size, kv_heads = cache.kv_heads;
  const int64_t heads = qkv.width / size - (slots ? cache.kinds * kv_heads : 0);
  const auto rotate = [&]<class Stored>(Stored, int64_t kv_head, int64_t t) {
    for (int64_t h = heads * kv_head / kv_heads; h < heads * (kv_head + 1) / kv_heads; ++h) {
      PrepareHead(qkv[t] + h * size, size, norms.query, rotation, t,
                  query + (t * heads + h) * size);
    }
    if (!slots) return;
    thread_local Scratch<float> scratch;
    float *const key = scratch.Get(2 * size), *const normed = key + size;
    const float* const given = qkv[t] + (heads + kv_head) * size;
    PrepareHead(given, size, norms.key, rotation, t, key);
    const float* value = cache.kinds == 2 ? given + kv_heads * size : nullptr;
    if (value && norms.value.weight) {
      NormaliseRow(value, size, norms.value, nullptr, normed);
      value = normed;
    }
    StoreHead<Stored>(key, value, cache, kv_head, slots[t]);
  };
  WithFloatType(cache.dtype, [&]<class Stored>(Stored stored) {
    if (slots) ExpectNextBlock<Stored>(pool, cache, {slots, size_t(qkv.count)});
    pool.Run(CeilDiv(qkv.count, kBlockTokens) * kv_heads, [&](int64_t task) {
      const int64_t first = task / kv_heads * kBlockTokens;
      for (int64_t t = first; t < std::min(first + kBlockTokens, qkv.count); ++t) {
        rotate(stored, task % kv_heads, t);
      }
    });
  });
}

}  // namespace ftops
