// The kernels, as the binding sees them. ftops/ops.py says what each one computes. Arrays are
// contiguous, their sizes and indices have been checked, and an optional one may be null.
#pragma once

#include "pool.h"
#include "types.h"

namespace ftops {

inline constexpr int kBlockTokens = 16;  // ftcluster.spec.BLOCK_TOKENS

enum class Activation { kNone, kGelu, kGeluTanh, kRelu, kSilu };

// matrix.h describes the layout.
struct Matrix {
  int64_t outputs, inputs;
  bool gated;
  Dtype dtype;
  void* tables;  // the scales of a quantised matrix, or the index of a coded one
  void* panels;

  int64_t table_bytes() const;
  int64_t panel_bytes() const;  // which may depend on the tables
};

struct Epilogue {
  const float* bias;
  Activation activation;
  const float* residual;
  float residual_scale;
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
