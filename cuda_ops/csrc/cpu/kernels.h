// The kernels, as the binding sees them. ftops/ops.py says what each one computes. Arrays are
// contiguous, their sizes and indices have been checked, and an optional one may be null.
#pragma once

#include <span>

#include "pool.h"
#include "types.h"

namespace ftops {

inline constexpr int kBlockTokens = 16;  // ftcluster.spec.BLOCK_TOKENS

enum class Activation { kNone, kGelu, kGeluTanh, kRelu, kSilu, kClampedSilu, kSigmoid, kTanh };

// ftcluster.formats.Scheme, which explains the fields. quantised/layout.h describes the layout.
struct Scheme {
  int bits, group, block;
  int zero;  // what makes every T[code] unsigned, also with a table
  bool is_float, has_table;
  int8_t table[16];
  Dtype scale_dtype;
  bool factors, minimums, offsets, nibbles;
  int64_t columns;       // of codes. They differ from the inputs only if there is an order
  const int32_t* order;  // the input of each column, or -1 for none
};

// The arrays of an ftcluster.formats.Quantised, each with a row for every row of the matrix.
struct Planes {
  uint8_t* codes;
  void *scales, *minimums;
  int8_t* factors;
  uint8_t* offsets;
};

// matrix.h describes the layout.
struct Matrix {
  int64_t outputs, inputs;
  bool gated;
  Dtype dtype;
  void* tables;  // the scales of an int8 matrix, the index of a coded one, or a Scheme
  void* panels;

  const Scheme& scheme() const { return *static_cast<const Scheme*>(tables); }
  int64_t table_bytes() const;
  int64_t panel_bytes() const;  // which may depend on the tables
};

struct Epilogue {
  const float* bias;
  Activation activation;
  const float* times;  // multiplies the activation, for a gate that is a matrix of its own
  const float* residual;
  float residual_scale;
  int64_t stride;  // between two tokens in `times`, `residual` and the result
};

// One product among those that share the threads. Its token t is row rows[t] of x, or else row t.
struct Gemm {
  const float* Input(int64_t t) const { return x + (rows ? rows[t] : t) * matrix->inputs; }

  const float* x;
  const int32_t* rows;
  int64_t tokens;  // at least one
  int64_t first;   // the tokens of the products before it
  const Matrix* matrix;
  Epilogue epilogue;
  float* out;
};

// Their matrices have the same shape and format.
using Gemms = std::span<const Gemm>;

// Such matrices, `pitch` bytes apart, each with a row of `bias`.
struct Stack {
  const Matrix& operator[](int64_t i) const {
    return *reinterpret_cast<const Matrix*>(bytes + i * pitch);
  }
  const float* Bias(int64_t i) const { return bias ? bias + i * bias_pitch : nullptr; }

  const char* bytes;
  int64_t count, pitch;
  const float* bias;
  int64_t bias_pitch;
};

struct Routing {
  int64_t active;
  bool sigmoid, renormalise;
  int64_t groups, kept_groups;
  const float *bias, *scales;
};

struct Mixture {
  Routing routing;
  Stack gate, up;  // `up` is empty if the gate's matrices are gated
  Stack down;
  Activation activation;
};

struct Norm {
  const float *weight, *bias;
  float eps;
  bool rms;
};

// cache.h describes the layout.
struct Cache {
  Dtype dtype;
  void* data;
  int64_t blocks;
  int64_t kinds, kv_heads, head_size;  // with one kind, there are only keys
};

struct Rotation {
  const float* angles;
  int64_t pairs, stride;
};

struct Attention {
  int64_t rows, table_width, heads;
  const int32_t *row_starts, *block_tables, *positions, *visible;
  float scale;
  int64_t window;
  const float *slopes, *sinks;
  float growth;
  int64_t period;
  int64_t value_size;
};

struct HeadNorms {
  Norm query, key, value;  // one without a weight is skipped
};

struct DeltaRule {
  int64_t width;  // of the convolution
  int64_t key_heads, key_size, heads, value_size, group, first;
  const float *taps, *rates, *biases;

  int64_t channels() const { return 2 * key_heads * key_size + heads * value_size; }
  int64_t state_size() const { return (width - 1) * channels() + heads * key_size * value_size; }
};

// The rows of a step, for a recurrent mixer.
struct Sequences {
  int64_t rows;
  const int32_t *row_starts, *positions, *slots;
  float* states;
};

struct Draws {
  const float* temperature;
  const int32_t* top_k;
  const float *top_p, *min_p;
  const int32_t* keys;
};

struct Examples {
  const float *keys, *values;
  int64_t count;
  float floor, gain;
};

struct Rows {
  const float* data;
  int64_t count, width;

  const float* operator[](int64_t row) const { return data + row * width; }
};

// Survey fills the tables, which start as zeros. Then Pack can fill the panels.
void Survey(Pool& pool, const void* weight, Dtype weight_dtype, const Matrix& matrix);
void Pack(Pool& pool, const void* weight, Dtype weight_dtype, const Matrix& matrix);
void Embed(Pool& pool, const Matrix& table, const int32_t* ids, int64_t tokens, float* out);
void Linear(Pool& pool, Gemms gemms);  // of any dtype

// The same for a matrix of Dtype::kQuantised, whose tables begin with its Scheme.
namespace quantised {
int64_t PanelBytes(const Matrix& matrix);
void Pack(Pool& pool, const Planes& planes, const Matrix& matrix);
void Embed(Pool& pool, const Matrix& table, const int32_t* ids, int64_t tokens, float* out);
void Linear(Pool& pool, Gemms gemms);

// Fills the planes of a scheme in ftcluster.formats.ROUNDED.
inline constexpr int kRoundedGroup = 32, kRoundedBlock = 256;
void RoundToCodes(Pool& pool, const void* weight, Dtype weight_dtype, int64_t rows, int64_t inputs,
                  int bits, const Planes& planes);
}  // namespace quantised

void LinearByHead(Pool& pool, Rows x, const Stack& stack, float* out);
void Experts(Pool& pool, Rows x, Rows logits, const Mixture& mixture, const float* residual,
             float residual_scale, float* out);

// out[i] = x[i] * factors[i * step]
void ScaleRows(Pool& pool, Rows x, const float* factors, int64_t step, float* out);
void Concatenate(Pool& pool, Rows left, Rows right, float* out);
void NormaliseRow(const float* x, int64_t width, const Norm& norm, const float* residual,
                  float* out);
void Normalise(Pool& pool, Rows x, const Norm& norm, const float* residual, float* out);

void Angles(Pool& pool, const int32_t* positions, const int32_t* tables, int64_t tokens,
            int64_t streams, const float* frequencies, int64_t pairs, float scale, float* out);
// A rotation without pairs is skipped. Without slots, qkv holds only queries.
void RotateAndStore(Pool& pool, Rows qkv, const Cache& cache, const int32_t* slots,
                    const Rotation& rotation, const HeadNorms& norms, float* query);
void Attend(Pool& pool, const float* query, const Cache& cache, const Attention& attention,
            float* out);

void Recur(Pool& pool, Rows qkv, const float* gates, const DeltaRule& rule,
           const Sequences& sequences, float* out);

void LogSumExp(Pool& pool, Rows logits, float* out);
// Each row has `count` ids.
void LogProbs(Pool& pool, Rows logits, const int32_t* ids, int64_t count, float* out);
void Recall(Pool& pool, Rows scores, Rows query, const float* priors, const Examples& examples,
            float* out);
void TopK(Pool& pool, Rows scores, int64_t k, int32_t* ids);
void Sample(Pool& pool, Rows scores, const Draws& draws, int32_t* ids);

}  // namespace ftops
