// The kernels, as the binding sees them. ftops/ops.py says what each one computes. Arrays are
// contiguous, their sizes and indices have been checked, and an optional one may be null.
#pragma once

#include "pool.h"
#include "types.h"

namespace ftops {

inline constexpr int kBlockTokens = 16;  // ftcluster.spec.BLOCK_TOKENS

enum class Activation { kNone, kGelu, kGeluTanh, kRelu, kSilu };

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

struct Norm {
  const float *weight, *bias;
  float eps;
  bool rms;
};

// cache.h describes the layout.
struct Cache {
  Dtype dtype;
  void* data;
  int64_t kv_heads, head_size;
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
  const float* slopes;
};

struct Draws {
  const float* temperature;
  const int32_t* top_k;
  const float *top_p, *min_p;
  const int32_t* keys;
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
void Linear(Pool& pool, Rows x, const Matrix& matrix, const Epilogue& epilogue, float* out);

// The same for a matrix of Dtype::kQuantised, whose tables begin with its Scheme.
namespace quantised {
int64_t PanelBytes(const Matrix& matrix);
void Pack(Pool& pool, const Planes& planes, const Matrix& matrix);
void Embed(Pool& pool, const Matrix& table, const int32_t* ids, int64_t tokens, float* out);
void Linear(Pool& pool, Rows x, const Matrix& matrix, const Epilogue& epilogue, float* out);

// Fills the planes of ftcluster.formats.INT4.
inline constexpr int kInt4Group = 32, kInt4Block = 256;
void RoundToInt4(Pool& pool, const void* weight, Dtype weight_dtype, int64_t rows, int64_t inputs,
                 const Planes& planes);
}  // namespace quantised

void NormaliseRow(const float* x, int64_t width, const Norm& norm, const float* residual,
                  float* out);
void Normalise(Pool& pool, Rows x, const Norm& norm, const float* residual, float* out);

void Angles(Pool& pool, const int32_t* positions, int64_t tokens, int64_t streams,
            const float* frequencies, int64_t pairs, float scale, float* out);
// A norm without a weight, or a rotation without pairs, is skipped.
void RotateAndStore(Pool& pool, Rows qkv, const Cache& cache, const int32_t* slots,
                    const Rotation& rotation, const Norm& query_norm, const Norm& key_norm,
                    float* query);
void Attend(Pool& pool, const float* query, const Cache& cache, const Attention& attention,
            float* out);

void LogSumExp(Pool& pool, Rows logits, float* out);
void TopK(Pool& pool, Rows scores, int64_t k, int32_t* ids);
void Sample(Pool& pool, Rows scores, const Draws& draws, int32_t* ids);

}  // namespace ftops
