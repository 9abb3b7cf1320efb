// The recurrence of Gated DeltaNet, all in float32. For each token in turn, and each head:
//
//   q, k, v = silu(convolution(qkv)), with q and k scaled to a length of 1 / √key_size and 1
//   S = decay * S;  S += beta * k (v - Sᵀk)ᵀ;  out = Sᵀq
//
// A slot holds the convolution's last inputs, [width - 1][channels], and then each head's Sᵀ,
// [value_size][key_size]. S's columns do not meet, so eight lanes keep one in registers for a
// whole row.

#include "common.cuh"

namespace ftops::cuda {
namespace {

constexpr int kThreads = 256;
constexpr int kRunTokens = 32;  // a block takes so many of a row at a time

struct Sequences {
  float* states;
  int state_size;
  const int *row_starts, *positions, *slots;
};

// The row of this block.
struct Row {
  __device__ explicit Row(const Sequences& s)
      : first(s.row_starts[blockIdx.x]),
        end(s.row_starts[blockIdx.x + 1]),
        is_new(first < end && s.positions[first] == 0),
        state(s.states + int64_t{s.slots[blockIdx.x]} * s.state_size) {}

  int64_t first, end;
  bool is_new;
  float* state;
};

// The grid's z axis deals out runs of tokens. Only the first run reads the slot, and so writes it.
__global__ void __launch_bounds__(kThreads)
    ConvolveKernel(float* out, const float* qkv, Sequences sequences, const float* taps, int width,
                   int channels) {
  const Row row(sequences);
  const int c = blockIdx.y * kThreads + threadIdx.x, kept = width - 1;
  if (c >= channels || row.first == row.end) return;
  const auto input = [&](int64_t t) {
    if (t >= row.first) return qkv[t * channels + c];
    return row.is_new ? 0.0f : row.state[(kept + t - row.first) * channels + c];
  };
  const int run = max(kRunTokens, kept);
  for (int64_t first = row.first + blockIdx.z * run; first < row.end; first += gridDim.z * run) {
    for (int64_t t = first; t < min(first + run, row.end); ++t) {
      float sum = 0;
      for (int i = 0; i < width; ++i) sum += input(t - kept + i) * taps[i * channels + c];
      out[t * channels + c] = sum / (1 + expf(-sum));
    }
  }
  if (blockIdx.z > 0) return;
  for (int i = 0; i < kept; ++i) row.state[i * channels + c] = input(row.end - kept + i);
}

struct Rule {
  int key_heads, key_size, heads, value_size, group, first;
  const float *rates, *biases;
};

constexpr int kColumnLanes = 8, kColumns = kThreads / kColumnLanes;

// What a block's columns of one head need of a token, for keys of up to kSize channels.
template <int kSize>
struct alignas(16) Token {
  float q[kSize], k[kSize];  // scaled, with channel c at Place(c)
  float v[kColumns], decay, beta;

  // A lane has every eighth channel, and finds four of them side by side.
  __device__ static int Place(int c) { return c / 32 * 32 + c % 8 * 4 + c / 8 % 4; }

  // By one warp.
  __device__ __forceinline__ void Read(const float* mixed, const float* gates, const Rule& r,
                                       int head, int first_column) {
    const int lane = threadIdx.x % kWarp, keys = r.key_heads * r.key_size;
    const float* own = mixed + (r.first + head) / r.group % r.key_heads * r.key_size;
    float qs[kSize / kWarp], ks[kSize / kWarp], q_squares = 0, k_squares = 0;
#pragma unroll
    for (int i = 0; i < kSize / kWarp; ++i) {
      const int c = i * kWarp + lane;
      qs[i] = c < r.key_size ? own[c] : 0.0f;
      ks[i] = c < r.key_size ? own[keys + c] : 0.0f;
      q_squares += qs[i] * qs[i];
      k_squares += ks[i] * ks[i];
    }
    const int column = min(first_column + lane, r.value_size - 1);
    const float value = mixed[2 * keys + head * r.value_size + column];
    const float alpha = gates[r.heads + head] + r.biases[head], strength = gates[head];
    const float rate = r.rates[head];

    const float q_scale = rsqrtf((WarpReduce(q_squares, Sum()) + 1e-6f) * r.key_size);
    const float k_scale = rsqrtf(WarpReduce(k_squares, Sum()) + 1e-6f);
#pragma unroll
    for (int i = 0; i < kSize / kWarp; ++i) {
      q[Place(i * kWarp + lane)] = q_scale * qs[i];
      k[Place(i * kWarp + lane)] = k_scale * ks[i];
    }
    v[lane] = value;
    if (lane > 0) return;
    decay = expf(rate * (alpha > 20 ? alpha : log1pf(expf(alpha))));
    beta = 1 / (1 + expf(-strength));
  }
};

// The grid is (rows, heads, a head's columns / kColumns). A block first prepares a run of tokens in
// shared memory, side by side, which leaves only products to be done in turn.
template <int kSize>
__global__ void __launch_bounds__(kThreads, kSize <= 128 ? 3 : 1)
    DeltaKernel(float* out, const float* mixed, const float* gates, Sequences sequences, Rule r) {
  constexpr int kEach = kSize / kColumnLanes;
  const Row row(sequences);
  if (row.first == row.end) return;
  const int head = blockIdx.y, first_column = blockIdx.z * kColumns;
  const int lane = threadIdx.x % kColumnLanes, own = threadIdx.x / kColumnLanes;
  const int values = r.heads * r.value_size, channels = 2 * r.key_heads * r.key_size + values;
  const int column = head * r.value_size + first_column + own;
  const bool exists = first_column + own < r.value_size;
  float* const stored = row.state + sequences.state_size - (values - column) * r.key_size + lane;
  const auto is_stored = [&](int i) { return exists && i * kColumnLanes + lane < r.key_size; };

  float s[kEach];
#pragma unroll
  for (int i = 0; i < kEach; ++i) s[i] = is_stored(i) && !row.is_new ? stored[i * kColumnLanes] : 0;

  Token<kSize>* const tokens = Shared<Token<kSize>>();
  for (int64_t first = row.first; first < row.end; first += kRunTokens) {
    const int count = min(int(row.end - first), kRunTokens);
    __syncthreads();  // the last run is used up
    for (int i = threadIdx.x / kWarp; i < count; i += kThreads / kWarp) {
      const int64_t t = first + i;
      tokens[i].Read(mixed + t * channels, gates + 2 * t * r.heads, r, head, first_column);
    }
    __syncthreads();

#pragma unroll 1
    for (int i = 0; i < count; ++i) {
      const Token<kSize>& token = tokens[i];
      const auto channel = [&](const float* all, int j) {
        return Load<4>(all + j / 4 * 32 + 4 * lane).values[j % 4];
      };
      const auto times_s = [&](const float* all) {
        float sums[4] = {};
#pragma unroll
        for (int j = 0; j < kEach; ++j) sums[j % 4] += s[j] * channel(all, j);
        return WarpReduce<kColumnLanes>((sums[0] + sums[1]) + (sums[2] + sums[3]), Sum());
      };
      const float error = token.beta * (token.v[own] - token.decay * times_s(token.k));
#pragma unroll
      for (int j = 0; j < kEach; ++j) s[j] = token.decay * s[j] + error * channel(token.k, j);
      const float result = times_s(token.q);
      if (exists && lane == 0) out[(first + i) * values + column] = result;
    }
  }
#pragma unroll
  for (int i = 0; i < kEach; ++i) {
    if (is_stored(i)) stored[i * kColumnLanes] = s[i];
  }
}

Sequences ToSequences(Array states, Array row_starts, Array positions, Array slots) {
  return {Data<float>(states), states.shape[1], Data<int>(row_starts), Data<int>(positions),
          Data<int>(slots)};
}

}  // namespace

void Convolve(Array out, Array qkv, Array states, Array row_starts, Array positions, Array slots,
              Array taps) {
  const int channels = qkv.shape[1];
  const int longest = out.shape[0] - slots.shape[0] + 1;  // if each other row has one token
  const int runs = std::clamp(CeilDiv(longest, kRunTokens), 1, 16);
  Launch(ConvolveKernel, dim3(slots.shape[0], CeilDiv(channels, kThreads), runs), kThreads, 0,
         Data<float>(out), Data<float>(qkv), ToSequences(states, row_starts, positions, slots),
         Data<float>(taps), taps.shape[0], channels);
}

void DeltaRule(Array out, Array mixed, Array gates, Array states, Array row_starts, Array positions,
               Array slots, Array rates, Array biases, int key_heads, int key_size, int group,
               int first) {
  Require(key_size <= 256, "a recurrent layer's keys have at most 256 channels");
  const int heads = rates.shape[0], values = out.shape[1];
  const Rule rule{key_heads,          key_size,           heads, values / heads, group, first,
                  Data<float>(rates), Data<float>(biases)};
  const bool narrow = key_size <= 128;
  Launch(narrow ? DeltaKernel<128> : DeltaKernel<256>,
         dim3(slots.shape[0], heads, CeilDiv(rule.value_size, kColumns)), kThreads,
         kRunTokens * (narrow ? sizeof(Token<128>) : sizeof(Token<256>)), Data<float>(out),
         Data<float>(mixed), Data<float>(gates), ToSequences(states, row_starts, positions, slots),
         rule);
}

}  // namespace ftops::cuda
