// The recurrence of Gated DeltaNet, all in float32. For each token in turn, and each head:
//
//   q, k, v = silu(convolution(qkv)), with q and k scaled to a length of 1 / √key_size and 1
//   S = decay * S;  S += beta * k (v - Sᵀk)ᵀ;  out = Sᵀq
//
// A slot holds the convolution's last inputs, [width - 1][channels], and then each head's Sᵀ,
// [value_size][key_size]. S's columns do not meet, so a warp keeps one in registers for a whole
// row.

#include "common.cuh"

namespace ftops::cuda {
namespace {

constexpr int kThreads = 128, kMostKeySize = 256;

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
  for (int64_t t = row.first; t < row.end; ++t) {
    float sum = 0;
    for (int i = 0; i < width; ++i) sum += input(t - kept + i) * taps[i * channels + c];
    out[t * channels + c] = sum / (1 + expf(-sum));
  }
  for (int i = 0; i < kept; ++i) row.state[i * channels + c] = input(row.end - kept + i);
}

struct Rule {
  int key_heads, key_size, heads, value_size, group, first;
  const float *rates, *biases;
};

__global__ void __launch_bounds__(kThreads)
    DeltaKernel(float* out, const float* mixed, const float* gates, Sequences sequences, Rule r) {
  constexpr int kEach = kMostKeySize / kWarp;
  const Row row(sequences);
  const int lane = threadIdx.x % kWarp, column = (blockIdx.y * kThreads + threadIdx.x) / kWarp;
  const int keys = r.key_heads * r.key_size, values = r.heads * r.value_size;
  if (column >= values || row.first == row.end) return;
  const int head = column / r.value_size, key_head = (r.first + head) / r.group % r.key_heads;
  float* const stored = row.state + sequences.state_size - (values - column) * r.key_size;

  float s[kEach], q[kEach], k[kEach];
  const auto each = [&](auto f) {
#pragma unroll
    for (int i = 0; i < kEach; ++i) {
      if (i * kWarp + lane < r.key_size) f(i, i * kWarp + lane);
    }
  };
  each([&](int i, int at) { s[i] = row.is_new ? 0.0f : stored[at]; });

  for (int64_t t = row.first; t < row.end; ++t) {
    const float* token = mixed + t * (2 * keys + values);
    float q_squares = 0, k_squares = 0, recalled = 0, result = 0;
    each([&](int i, int at) {
      q[i] = token[key_head * r.key_size + at];
      k[i] = token[keys + key_head * r.key_size + at];
      q_squares += q[i] * q[i];
      k_squares += k[i] * k[i];
      recalled += s[i] * k[i];
    });
    const float q_scale = rsqrtf((WarpReduce(q_squares, Sum()) + 1e-6f) * r.key_size);
    const float k_scale = rsqrtf(WarpReduce(k_squares, Sum()) + 1e-6f);
    const float* own = gates + 2 * t * r.heads + head;
    const float alpha = own[r.heads] + r.biases[head], beta = 1 / (1 + expf(-own[0]));
    const float decay = expf(r.rates[head] * (alpha > 20 ? alpha : log1pf(expf(alpha))));
    const float error = token[2 * keys + column] - decay * k_scale * WarpReduce(recalled, Sum());
    each([&](int i, int) {
      s[i] = decay * s[i] + beta * error * k_scale * k[i];
      result += s[i] * q[i];
    });
    result = WarpReduce(result, Sum());
    if (lane == 0) out[t * values + column] = q_scale * result;
  }
  each([&](int i, int at) { stored[at] = s[i]; });
}

Sequences ToSequences(Array states, Array row_starts, Array positions, Array slots) {
  return {Data<float>(states), states.shape[1], Data<int>(row_starts), Data<int>(positions),
          Data<int>(slots)};
}

}  // namespace

void Convolve(Array out, Array qkv, Array states, Array row_starts, Array positions, Array slots,
              Array taps) {
  const int channels = qkv.shape[1];
  Launch(ConvolveKernel, dim3(slots.shape[0], CeilDiv(channels, kThreads)), kThreads, 0,
         Data<float>(out), Data<float>(qkv), ToSequences(states, row_starts, positions, slots),
         Data<float>(taps), taps.shape[0], channels);
}

void DeltaRule(Array out, Array mixed, Array gates, Array states, Array row_starts, Array positions,
               Array slots, Array rates, Array biases, int key_heads, int key_size, int group,
               int first) {
  Require(key_size <= kMostKeySize, "a recurrent layer's keys have at most 256 channels");
  const int heads = rates.shape[0], values = out.shape[1];
  const Rule rule{key_heads,          key_size,           heads, values / heads, group, first,
                  Data<float>(rates), Data<float>(biases)};
  Launch(DeltaKernel, dim3(slots.shape[0], CeilDiv(values, kThreads / kWarp)), kThreads, 0,
         Data<float>(out), Data<float>(mixed), Data<float>(gates),
         ToSequences(states, row_starts, positions, slots), rule);
}

}  // namespace ftops::cuda
