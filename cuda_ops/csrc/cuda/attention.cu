// Chooses an attention kernel, and merges its splits. attention.cuh has the formula and layouts.

#include "flash_attention.cuh"
#include "wide_attention.cuh"

namespace ftops::cuda {
namespace {

// With no tensor cores: for float32, for heads that are not whole 16-byte pieces, and where the
// flash kernel is wrong. The grid is (T, heads, splits). For each run of keys, a thread first
// scores one key, and then sums one channel of the values.
template <class T>
__global__ void __launch_bounds__(kAttentionThreads, 1) PlainAttentionKernel(Attention<T> a) {
  const int token = blockIdx.x, head = blockIdx.y, size = a.value_size;
  const int kv_head = head / (a.heads / a.kv_heads);
  const int row = a.FindRow(token, [&](int r) { return a.row_starts[r]; });
  const int64_t index = int64_t{token} * a.heads + head;
  const Keys keys = a.SplitOf(a.SeenBy(token), kPageTokens);
  const auto in_page = [&](int key) { return key % kPageTokens * a.head_size; };

  float* const weights = Shared<float>() + kReduceBytes / sizeof(float);  // [kAttentionThreads]
  float* const out = weights + kAttentionThreads;                         // [size]
  for (int c = threadIdx.x; c < size; c += kAttentionThreads) out[c] = 0;
  float highest = a.FirstScore(head), sum = a.HasSink();

  for (int first = keys.begin; first < keys.end; first += kAttentionThreads) {
    const int key = first + threadIdx.x, count = min(kAttentionThreads, keys.end - first);
    float score = -INFINITY;
    if (key < keys.end) {
      const T* q = a.query + index * a.head_size;
      const T* k = a.KeyPage(a.Block(row, key), kv_head) + in_page(key);
      float dot = 0;
#pragma unroll 16
      for (int c = 0; c < a.head_size; ++c) dot += float(q[c]) * float(k[c]);
      score = dot * a.Scale(token) + a.Slope(head) * (key - a.positions[token]);
    }
    // The barriers in these two reductions also fence the write to `weights` between them.
    const float top = fmaxf(highest, BlockReduce(score, Max(), -INFINITY));
    const float weight = exp2f(score - Shift(top)), decay = exp2f(highest - Shift(top));
    weights[threadIdx.x] = weight;
    sum = sum * decay + BlockReduce(weight, Sum());
    highest = top;

    for (int c = threadIdx.x; c < size; c += kAttentionThreads) {
      float total = out[c] * decay;
#pragma unroll 8
      for (int i = 0; i < count; ++i) {
        const T* page = a.ValuePage(a.Block(row, first + i), kv_head);
        total += weights[i] * float(page[in_page(first + i) + c]);
      }
      out[c] = total;
    }
  }

  if (threadIdx.x == 0) a.StoreLogSum(index, highest, sum);
  for (int c = threadIdx.x; c < size; c += kAttentionThreads) {
    const float result[1] = {sum == 0 ? 0.0f : out[c] / sum};
    a.StoreResult(index, c, result);
  }
}

// Averages one query's splits, each weighted by its denominator. Lane s works out split s's weight.
template <class T>
__global__ void __launch_bounds__(kAttentionThreads, 1)
    MergeKernel(T* out, const float* partials, const float* log_sums, int splits, int size) {
  const int64_t index = blockIdx.x;
  const int lane = threadIdx.x % kWarp, c = blockIdx.y * blockDim.x + threadIdx.x;
  const float log_sum = lane < splits ? log_sums[index * splits + lane] : -INFINITY;
  // The loads go out together, to cost one latency in all. An empty split stored nothing.
  const uint32_t stored = __ballot_sync(0xffffffffu, log_sum != -INFINITY);
  partials += index * splits * size + min(c, size - 1);
  float parts[kWarp];
#pragma unroll
  for (int split = 0; split < kWarp; ++split)
    parts[split] = stored >> split & 1 ? partials[split * size] : 0.0f;

  const float own = exp2f(log_sum - WarpReduce(log_sum, Max()));
  float total = 0;
#pragma unroll
  for (int split = 0; split < kWarp; ++split) {
    const float weight = __shfl_sync(0xffffffffu, own, split);
    total += weight > 0 ? weight * parts[split] : 0.0f;
  }
  total /= WarpReduce(own, Sum());
  if (c < size) out[index * size + c] = T(total);
}

template <class T, int kSize>
void LaunchFlash(const Attention<T>& a, int tokens, int splits) {
  Launch(FlashAttentionKernel<T, kSize>, GridOfTiles(a, tokens, kTile, splits), kAttentionThreads,
         kFlashBytes<kSize>, a);
}

template <class T, class Head>
void LaunchWide(const Attention<T>& a, int tokens, int splits) {
  Require(a.head_size <= Head::kKeys && a.value_size <= Head::kValues,
          "flash attention takes keys of up to 576 channels, and values of up to 512");
  Launch(WideAttentionKernel<T, Head>, GridOfTiles(a, tokens, kWideTile, splits), kWideThreads,
         Head::kBytes, a);
}

template <class T>
void LaunchSplits(const Attention<T>& a, int tokens, int splits, bool plain) {
  const int size = a.head_size;
  if (plain) {
    return Launch(PlainAttentionKernel<T>, dim3(tokens, a.heads, splits), kAttentionThreads,
                  kReduceBytes + (kAttentionThreads + size) * sizeof(float), a);
  }
  Require(sizeof(T) == 2 && size % 8 == 0 && a.value_size % 8 == 0,
          "flash attention takes heads of 16-bit values, in whole 16-byte pieces");
  if constexpr (sizeof(T) == 2) {
    if (size <= 64) return LaunchFlash<T, 64>(a, tokens, splits);
    if (size <= 128) return LaunchFlash<T, 128>(a, tokens, splits);
    if (size <= 256) return LaunchWide<T, WideHead<256, 256, false, 4>>(a, tokens, splits);
    if (a.kinds == 1 && size - a.value_size <= 576 - 512) {
      return LaunchWide<T, WideHead<576, 512, true, 4>>(a, tokens, splits);
    }
    return LaunchWide<T, WideHead<576, 512, false, 2>>(a, tokens, splits);
  }
}

}  // namespace

void Attend(Array out, Array partials, Array log_sums, Array query, Array cache, Array row_starts,
            Array block_tables, Array positions, Array visible, float scale, int window,
            Array slopes, Array sinks, float growth, int period, int split_keys, bool plain) {
  const int tokens = query.shape[0], heads = query.shape[1], size = out.shape[1] / heads;
  const int splits = log_sums.data ? log_sums.shape[1] : 1;
  Require(splits <= kWarp, "attention has at most 32 splits");
  DispatchFloat(cache.type, [&](auto element) {
    using T = decltype(element);
    const Attention<T> a{Data<T>(out, 16),
                         Data<float>(partials, 16),
                         Data<float>(log_sums),
                         Data<T>(query, 16),
                         Data<T>(cache, 16),
                         Data<int>(row_starts),
                         Data<int>(block_tables),
                         Data<int>(positions),
                         Data<int>(visible),
                         Data<float>(slopes),
                         Data<float>(sinks),
                         block_tables.shape[0],
                         block_tables.shape[1],
                         heads,
                         cache.shape[1],
                         cache.shape[2],
                         query.shape[2],
                         size,
                         window,
                         period,
                         scale,
                         growth,
                         split_keys};
    LaunchSplits(a, tokens, splits, plain);
    if (a.partials) {
      const int threads = ThreadsFor(std::min(size, kAttentionThreads));
      Launch(MergeKernel<T>, dim3(tokens * heads, CeilDiv(size, threads)), threads, 0, a.out,
             a.partials, a.log_sums, splits, size);
    }
  });
}

}  // namespace ftops::cuda
