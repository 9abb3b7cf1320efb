// Rotary positions, and the writing of keys and values to the cache.

#include "common.cuh"

namespace ftops::cuda {
namespace {

// out[t] = scale * (cos, sin)(positions[t, stream of the pair] * frequencies[tables[t]]), [T, 2,
// pairs].
__global__ void AnglesKernel(float* out, const int* positions, const int* tables,
                             const float* frequencies, int streams, int pairs, float scale) {
  const int64_t token = blockIdx.x;
  frequencies += tables[token] * pairs;
  for (int pair = threadIdx.x; pair < pairs; pair += blockDim.x) {
    const float turn = positions[token * streams + pair / (pairs / streams)] * frequencies[pair];
    float sine, cosine;
    sincosf(turn, &sine, &cosine);
    out[2 * token * pairs + pair] = scale * cosine;
    out[(2 * token + 1) * pairs + pair] = scale * sine;
  }
}

struct HeadNorm {
  const float* weight;
  float eps;
};

struct Heads {
  int heads, kinds, kv_heads, size;  // kv_heads is 0 if nothing is stored
  int pairs, stride;                 // see ftcluster.spec.Rotary
  HeadNorm query_norm, key_norm, value_norm;
};

constexpr int kWarps = 4;

// One warp takes one head of qkv [T, heads + kinds * kv_heads, size]. It applies the RMSNorm,
// rotates a query or a key, and writes the head to `query` or to its token's slot in the cache.
template <class T>
__global__ void RotateAndStoreKernel(T* __restrict__ query, const T* __restrict__ qkv,
                                     T* __restrict__ cache, const int* slots, const float* angles,
                                     Heads h) {
  const int64_t token = blockIdx.x;
  const int head = blockIdx.y * kWarps + threadIdx.x / kWarp, lane = threadIdx.x % kWarp;
  const int all_heads = h.heads + h.kinds * h.kv_heads;
  if (head >= all_heads) return;
  const bool is_query = head < h.heads, is_value = head >= h.heads + h.kv_heads;

  const T* in = qkv + (token * all_heads + head) * h.size;
  const int slot = is_query ? 0 : slots[token], kv_head = head - h.heads - is_value * h.kv_heads;
  T* out =
      is_query
          ? query + (token * h.heads + head) * h.size
          : cache + PageOffset(slot / kPageTokens, is_value, kv_head, h.kinds, h.kv_heads, h.size) +
                slot % kPageTokens * h.size;

  const HeadNorm norm = is_query ? h.query_norm : is_value ? h.value_norm : h.key_norm;
  const float* weight = norm.weight;
  float scale = 1;
  if (weight) {
    float squares = 0;
    for (int c = lane; c < h.size; c += kWarp) squares += float(in[c]) * float(in[c]);
    scale = rsqrtf(WarpReduce(squares, Sum()) / h.size + norm.eps);
  }
  const auto channel = [&](int c) { return float(in[c]) * (weight ? scale * weight[c] : 1.0f); };

  const int pairs = is_value ? 0 : h.pairs;
#pragma unroll 2
  for (int pair = lane; pair < pairs; pair += kWarp) {
    const int first = pair + pair / h.stride * h.stride, second = first + h.stride;
    const float cosine = angles[2 * token * pairs + pair];
    const float sine = angles[(2 * token + 1) * pairs + pair];
    const float u = channel(first), v = channel(second);
    out[first] = T(u * cosine - v * sine);
    out[second] = T(v * cosine + u * sine);
  }
#pragma unroll 4
  for (int c = 2 * pairs + lane; c < h.size; c += kWarp) out[c] = T(channel(c));
}

}  // namespace

void Angles(Array out, Array positions, Array tables, Array frequencies, float scale) {
  const int pairs = frequencies.shape[1];
  Launch(AnglesKernel, out.shape[0], ThreadsFor(pairs), 0, Data<float>(out), Data<int>(positions),
         Data<int>(tables), Data<float>(frequencies), positions.shape[1], pairs, scale);
}

void RotateAndStore(Array query, Array qkv, Array cache, Array slots, Array angles, int stride,
                    Array query_norm, float query_eps, Array key_norm, float key_eps,
                    Array value_norm, float value_eps) {
  const Heads h{query.shape[1],
                cache.shape[1],
                slots.data ? cache.shape[2] : 0,
                query.shape[2],
                angles.shape[2],
                stride,
                {Data<float>(query_norm), query_eps},
                {Data<float>(key_norm), key_eps},
                {Data<float>(value_norm), value_eps}};
  const dim3 grid(query.shape[0], CeilDiv(h.heads + h.kinds * h.kv_heads, kWarps));
  DispatchFloat(cache.type, [&](auto element) {
    using T = decltype(element);
    Launch(RotateAndStoreKernel<T>, grid, kWarps * kWarp, 0, Data<T>(query), Data<T>(qkv),
           Data<T>(cache), Data<int>(slots), Data<float>(angles), h);
  });
}

}  // namespace ftops::cuda
