// The ops of attention, and of recurrent layers.

#include "binding.h"

namespace ftops {
namespace {

Cache ToCache(Tensor cache) {
  const int64_t kinds = Size(cache, "cache", 1, 4), kv_heads = cache.size(2);
  const int64_t head_size = cache.size(3) / kBlockTokens;
  REQUIRE(kinds == 1 || kinds == 2) << "the cache must hold keys, and perhaps values";
  REQUIRE(kv_heads > 0 && head_size > 0 && head_size % 2 == 0)
      << "the cache must have heads of an even size";
  void* data = Bytes(cache, "cache", {cache.size(0), kinds, kv_heads, kBlockTokens * head_size});
  return {FloatDtype(cache.dtype(), "cache"), data, cache.size(0), kinds, kv_heads, head_size};
}

const int32_t* RowStarts(Tensor row_starts, int64_t rows, int64_t tokens) {
  const std::span starts(Integers(row_starts, "row_starts", {rows + 1}), rows + 1);
  REQUIRE(starts.front() == 0 && starts.back() == tokens && std::ranges::is_sorted(starts))
      << "row_starts must rise from 0 to " << tokens;
  return starts.data();
}

void AnglesOp(Pool& pool, Tensor positions, Tensor tables, Tensor frequencies, double scale,
              Tensor out) {
  const int64_t tokens = Size(positions, "positions", 0, 2), streams = positions.size(1);
  const int64_t count = Size(frequencies, "frequencies", 0, 2), pairs = frequencies.size(1);
  REQUIRE(streams > 0 && pairs % streams == 0)
      << pairs << " pairs cannot be divided among " << streams << " streams";
  Angles(pool, Integers(positions, "positions", {tokens, streams}),
         Indices(tables, "tables", {tokens}, count), tokens, streams,
         Floats(frequencies, "frequencies", {count, pairs}), pairs, scale,
         Floats(out, "out", {tokens, 2, pairs}));
}

void RotateAndStoreOp(Pool& pool, Tensor qkv, Tensor cache_tensor, OptionalTensor slots,
                      OptionalTensor angles, int64_t stride, OptionalTensor query_weight,
                      double query_eps, OptionalTensor key_weight, double key_eps,
                      OptionalTensor value_weight, double value_eps, Tensor out) {
  const Cache cache = ToCache(cache_tensor);
  const int64_t tokens = Size(out, "out", 0, 3), heads = out.size(1), size = cache.head_size;
  const int64_t width = (heads + (slots.has_value() ? cache.kinds * cache.kv_heads : 0)) * size;
  const int64_t pairs = angles.has_value() ? Size(*angles, "angles", 2, 3) : 0;
  REQUIRE(pairs == 0 || (2 * pairs <= size && stride > 0 && pairs % stride == 0))
      << pairs << " pairs with stride " << stride << " do not fit a head of size " << size;
  const auto norm = [&](const OptionalTensor& weight, double eps) {
    return Norm{OptionalFloats(weight, "a head's norm", {size}), nullptr, float(eps), true};
  };
  const int64_t places = cache.blocks * kBlockTokens;
  RotateAndStore(
      pool, {Floats(qkv, "qkv", {tokens, width}), tokens, width}, cache,
      slots.has_value() ? Indices(*slots, "slots", {tokens}, places) : nullptr,
      {OptionalFloats(angles, "angles", {tokens, 2, pairs}), pairs, stride},
      {norm(query_weight, query_eps), norm(key_weight, key_eps), norm(value_weight, value_eps)},
      Floats(out, "out", {tokens, heads, size}));
}

void AttendOp(Pool& pool, Tensor query, Tensor cache_tensor, Tensor row_starts, Tensor tables,
              Tensor positions, Tensor visible, double scale, int64_t window, OptionalTensor slopes,
              OptionalTensor sinks, double growth, int64_t period, Tensor out) {
  const Cache cache = ToCache(cache_tensor);
  const int64_t tokens = Size(query, "query", 0, 3), heads = query.size(1);
  const int64_t rows = Size(tables, "block_tables", 0, 2), width = tables.size(1);
  REQUIRE(heads > 0 && heads % cache.kv_heads == 0)
      << heads << " heads cannot share " << cache.kv_heads << " KV heads";
  REQUIRE(scale > 0 && period > 0 && window >= 0 && growth >= 0)
      << "scale and period must be positive, and window and growth must not be negative";
  const int64_t value_size = cache.kinds == 2 ? cache.head_size : Size(out, "out", 1, 2) / heads;
  REQUIRE(value_size <= cache.head_size) << "the values must be a part of the keys";
  const Attention attention{
      .rows = rows,
      .table_width = width,
      .heads = heads,
      .row_starts = RowStarts(row_starts, rows, tokens),
      .block_tables = Integers(tables, "block_tables", {rows, width}),
      .positions = Indices(positions, "positions", {tokens}, width * kBlockTokens),
      .visible = Indices(visible, "visible", {tokens}, width * kBlockTokens + 1),
      .scale = float(scale),
      .window = window,
      .slopes = OptionalFloats(slopes, "slopes", {heads}),
      .sinks = OptionalFloats(sinks, "sinks", {heads}),
      .growth = float(growth),
      .period = period,
      .value_size = value_size};
  const int32_t* starts = attention.row_starts;
  for (int64_t row = 0; row < rows; ++row) {
    int64_t seen = 0;
    for (int64_t t = starts[row]; t < starts[row + 1]; ++t) {
      REQUIRE(attention.visible[t] > attention.positions[t]) << "a token must be visible to itself";
      seen = std::max<int64_t>(seen, attention.visible[t]);
    }
    const int32_t* table = attention.block_tables + row * width;
    CheckIndices({table, table + CeilDiv(seen, kBlockTokens)}, "block_tables",
                 cache_tensor.size(0));
  }
  Attend(pool, Floats(query, "query", {tokens, heads, cache.head_size}), cache, attention,
         Floats(out, "out", {tokens, heads * value_size}));
}

void DeltaRuleOp(Pool& pool, Tensor qkv, Tensor gates, Tensor states, Tensor row_starts,
                 Tensor positions, Tensor slots, Tensor taps, Tensor rates, Tensor biases,
                 int64_t key_heads, int64_t key_size, int64_t group, int64_t first, Tensor out) {
  const int64_t tokens = Size(out, "out", 0, 2), heads = rates.numel(), rows = slots.numel();
  const int64_t width = Size(taps, "taps", 0, 2), count = Size(states, "states", 0, 2);
  REQUIRE(std::min({heads, width, key_heads, key_size, group, first + 1}) > 0)
      << "a recurrent layer's sizes must be positive";
  DeltaRule rule{width, key_heads, key_size, heads, out.size(1) / heads, group, first};
  const int64_t channels = rule.channels();
  rule.taps = Floats(taps, "taps", {width, channels});
  rule.rates = Floats(rates, "rates", {heads});
  rule.biases = Floats(biases, "biases", {heads});
  const Sequences sequences{.rows = rows,
                            .row_starts = RowStarts(row_starts, rows, tokens),
                            .positions = Integers(positions, "positions", {tokens}),
                            .slots = Indices(slots, "slots", {rows}, count),
                            .states = Floats(states, "states", {count, rule.state_size()})};
  Recur(pool, {Floats(qkv, "qkv", {tokens, channels}), tokens, channels},
        Floats(gates, "gates", {tokens, 2 * heads}), rule, sequences,
        Floats(out, "out", {tokens, heads * rule.value_size}));
}

}  // namespace

void AddMixerOps(Ops& ops) {
  ops.Add("angles", AnglesOp);
  ops.Add("rotate_and_store", RotateAndStoreOp);
  ops.Add("attend", AttendOp);
  ops.Add("delta_rule", DeltaRuleOp);
}

}  // namespace ftops
