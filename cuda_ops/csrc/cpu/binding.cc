// The library's entry points, which ftops/cpu.py calls. Each op checks its arguments, and all
// but those that pack then fill the last ones.

#include <tvm/ffi/container/array.h>
#include <tvm/ffi/container/map.h>
#include <tvm/ffi/function.h>

#include "arguments.h"
#include "linux.h"

namespace ftops {
namespace {

namespace ffi = tvm::ffi;

using Fields = ffi::Map<ffi::String, ffi::Any>;

constexpr DLDataType kInt8{kDLInt, 8, 1}, kUint8{kDLUInt, 8, 1};

// Bytes that come straight from the system, and go straight back when the tensor is freed.
ffi::Tensor Allocate(int64_t bytes, bool huge) {
  struct Pages {
    void* data;
    size_t bytes;

    void AllocData(DLTensor* tensor) { tensor->data = data; }
    void FreeData(DLTensor*) { Unmap(data, bytes); }
  };
  const size_t mapped = std::max<int64_t>(bytes, 1);
  void* data = huge ? MapHugePages(mapped) : MapSmallPages(mapped);
  if (!data) TVM_FFI_THROW(MemoryError) << "there is no room for " << bytes << " bytes";
  return ffi::Tensor::FromNDAlloc(Pages{data, mapped}, ffi::Shape{bytes}, kUint8, {kDLCPU, 0});
}

// A packed matrix is one tensor of bytes: its Matrix, its tables and its panels.
constexpr int64_t kLineBytes = 64;
static_assert(sizeof(Matrix) <= kLineBytes);

const Matrix& ToMatrix(Tensor packed) {
  const auto* bytes = static_cast<char*>(Bytes(packed, "matrix", {packed.numel()}, kUint8));
  const auto* matrix = reinterpret_cast<const Matrix*>(bytes);
  REQUIRE(packed.numel() > kLineBytes && matrix->tables == bytes + kLineBytes)
      << "matrix must be the very tensor that pack returned";
  return *matrix;
}

Cache ToCache(Tensor cache) {
  const int64_t kv_heads = Size(cache, "cache", 2, 4), head_size = cache.size(3) / kBlockTokens;
  REQUIRE(kv_heads > 0 && head_size > 0 && head_size % 2 == 0)
      << "the cache must have heads of an even size";
  void* data = Bytes(cache, "cache", {cache.size(0), 2, kv_heads, kBlockTokens * head_size});
  return {FloatDtype(cache.dtype(), "cache"), data, kv_heads, head_size};
}

Activation ToActivation(const ffi::Optional<ffi::String>& name) {
  if (!name.has_value()) return Activation::kNone;
  if (*name == "silu") return Activation::kSilu;
  if (*name == "gelu") return Activation::kGelu;
  if (*name == "gelu_tanh") return Activation::kGeluTanh;
  REQUIRE(*name == "relu") << "there is no activation called " << *name;
  return Activation::kRelu;
}

ffi::Tensor PackOp(Pool& pool, Tensor weight, bool gated, DLDataType as) {
  const int64_t parts = gated ? 2 : 1, outputs = Size(weight, "weight", 0, 2) / parts;
  const int64_t inputs = weight.size(1);
  REQUIRE(outputs > 0 && inputs > 0) << "a matrix must not be empty";
  const void* source = Bytes(weight, "weight", {parts * outputs, inputs});
  const Dtype source_dtype = FloatDtype(weight.dtype(), "weight");
  const bool int8 = as == kInt8;
  Matrix matrix{outputs, inputs, gated, int8 ? Dtype::kInt8 : FloatDtype(as, "dtype")};

  std::vector<char> tables(RoundUp(matrix.table_bytes(), kLineBytes));
  matrix.tables = tables.data();
  Survey(pool, source, source_dtype, matrix);
  const ffi::Tensor packed = Allocate(kLineBytes + tables.size() + matrix.panel_bytes(), true);
  char* bytes = static_cast<char*>(packed.data_ptr());
  matrix.tables = bytes + kLineBytes;
  matrix.panels = std::ranges::copy(tables, bytes + kLineBytes).out;
  Pack(pool, source, source_dtype, *new (bytes) Matrix(matrix));
  return packed;
}

// Refuses a scheme that the kernels would misread.
Scheme ToScheme(const Fields& fields, Tensor scales, int64_t columns) {
  const auto number = [&](const char* name) { return fields[name].cast<int>(); };
  const auto flag = [&](const char* name) { return fields[name].cast<bool>(); };
  const auto table = fields["table"].cast<ffi::Array<int>>();
  Scheme scheme{.bits = number("bits"),
                .group = number("group"),
                .block = number("block"),
                .zero = number("zero"),
                .is_float = flag("is_float"),
                .has_table = !table.empty(),
                .scale_dtype = FloatDtype(scales.dtype(), "scales"),
                .factors = flag("factors"),
                .minimums = flag("minimums"),
                .offsets = flag("offsets"),
                .nibbles = flag("nibbles"),
                .columns = columns};
  REQUIRE(scheme.bits >= 2 && scheme.bits <= 8 && scheme.bits != 7 && table.size() % 16 == 0 &&
          table.size() <= 16 && scheme.group >= 16 && scheme.block >= scheme.group &&
          256 % scheme.block == 0 && scheme.block % scheme.group == 0)
      << "no kernel takes this scheme";
  const bool is_centred = scheme.zero == 1 << (scheme.bits - 1);
  REQUIRE(scheme.bits < 5 || scheme.bits > 6 || is_centred || scheme.minimums || scheme.offsets)
      << "codes of five or six bits must be centred, or have minimums";
  std::copy(table.begin(), table.end(), scheme.table);
  if (scheme.has_table) scheme.zero = -std::ranges::min(scheme.table);
  return scheme;
}

Planes ToPlanes(const Scheme& scheme, int64_t rows, Tensor codes, Tensor scales,
                OptionalTensor minimums, OptionalTensor factors, OptionalTensor offsets) {
  const int64_t blocks = CeilDiv(scheme.columns, scheme.block);
  const int64_t groups = CeilDiv(scheme.columns, scheme.group);
  const auto plane = [&](bool needed, const OptionalTensor& tensor, const char* name, int64_t width,
                         DLDataType dtype) -> void* {
    REQUIRE(needed == tensor.has_value()) << "the scheme and its " << name << " disagree";
    return needed ? Bytes(*tensor, name, {rows, width}, dtype) : nullptr;
  };
  const bool own_factors = scheme.factors && !scheme.nibbles;
  return {static_cast<uint8_t*>(Bytes(codes, "codes", {rows, scheme.columns}, kUint8)),
          Bytes(scales, "scales", {rows, blocks}),
          plane(scheme.minimums, minimums, "minimums", blocks, scales.dtype()),
          static_cast<int8_t*>(plane(own_factors, factors, "factors", groups, kInt8)),
          static_cast<uint8_t*>(plane(scheme.offsets, offsets, "offsets", groups, kUint8))};
}

ffi::Tensor PackQuantisedOp(Pool& pool, Fields fields, Tensor codes, Tensor scales,
                            OptionalTensor minimums, OptionalTensor factors, OptionalTensor offsets,
                            OptionalTensor order, int64_t inputs, bool gated) {
  const int64_t parts = gated ? 2 : 1, outputs = Size(codes, "codes", 0, 2) / parts;
  Scheme scheme = ToScheme(fields, scales, order.has_value() ? codes.size(1) : inputs);
  REQUIRE(outputs > 0 && inputs > 0) << "a matrix must not be empty";
  const Planes planes =
      ToPlanes(scheme, parts * outputs, codes, scales, minimums, factors, offsets);
  std::span<const int32_t> sources;
  if (order.has_value())
    sources = {Integers(*order, "order", {scheme.columns}), size_t(scheme.columns)};
  for (const int32_t input : sources) REQUIRE(input < inputs) << "order holds " << input;

  Matrix matrix{outputs, inputs, gated, Dtype::kQuantised, &scheme};
  const int64_t table_bytes = RoundUp(sizeof scheme + sources.size_bytes(), kLineBytes);
  const ffi::Tensor packed =
      Allocate(kLineBytes + table_bytes + quantised::PanelBytes(matrix), true);
  char* bytes = static_cast<char*>(packed.data_ptr());
  auto* kept_order = reinterpret_cast<int32_t*>(bytes + kLineBytes + sizeof scheme);
  std::ranges::copy(sources, kept_order);
  scheme.order = sources.empty() ? nullptr : kept_order;
  matrix.tables = new (bytes + kLineBytes) Scheme(scheme);
  matrix.panels = bytes + kLineBytes + table_bytes;
  quantised::Pack(pool, planes, *new (bytes) Matrix(matrix));
  return packed;
}

void RoundToInt4Op(Pool& pool, Tensor weight, Tensor codes, Tensor scales, Tensor minimums,
                   Tensor factors, Tensor offsets) {
  const int64_t rows = Size(weight, "weight", 0, 2), inputs = weight.size(1);
  REQUIRE(FloatDtype(scales.dtype(), "scales") == Dtype::kBfloat16) << "scales must be bfloat16";
  const Scheme scheme{.group = quantised::kInt4Group,
                      .block = quantised::kInt4Block,
                      .factors = true,
                      .minimums = true,
                      .offsets = true,
                      .columns = inputs};
  quantised::RoundToInt4(pool, Bytes(weight, "weight", {rows, inputs}),
                         FloatDtype(weight.dtype(), "weight"), rows, inputs,
                         ToPlanes(scheme, rows, codes, scales, minimums, factors, offsets));
}

void EmbedOp(Pool& pool, Tensor packed, Tensor ids, Tensor out) {
  const Matrix& table = ToMatrix(packed);
  const int64_t tokens = ids.numel();
  const auto embed = table.dtype == Dtype::kQuantised ? quantised::Embed : Embed;
  embed(pool, table, Indices(ids, "ids", {tokens}, table.outputs), tokens,
        Floats(out, "out", {tokens, table.inputs}));
}

void NormOp(Pool& pool, Tensor x, Tensor weight, OptionalTensor bias, double eps, bool rms,
            OptionalTensor residual, Tensor out) {
  const Rows rows = FloatRows(x, "x");
  const Norm norm{Floats(weight, "weight", {rows.width}),
                  OptionalFloats(bias, "bias", {rows.width}), float(eps), rms};
  Normalise(pool, rows, norm, OptionalFloats(residual, "residual", {rows.count, rows.width}),
            Floats(out, "out", {rows.count, rows.width}));
}

// The matrix's outputs are the columns of `times`, `residual` and `out` from `first` on.
void LinearOp(Pool& pool, Tensor x, Tensor packed, OptionalTensor bias,
              ffi::Optional<ffi::String> activation, OptionalTensor times, OptionalTensor residual,
              double residual_scale, int64_t first, Tensor out) {
  const Matrix& matrix = ToMatrix(packed);
  const int64_t tokens = Size(x, "x", 0, 2), outputs = matrix.outputs, inputs = matrix.inputs;
  const int64_t width = Size(out, "out", 1, 2);
  REQUIRE(0 <= first && first + outputs <= width) << "out is too narrow for the matrix";
  const auto columns = [&](const OptionalTensor& tensor, const char* name) {
    return tensor.has_value() ? Floats(*tensor, name, {tokens, width}) + first : nullptr;
  };
  const Epilogue epilogue{
      .bias = OptionalFloats(bias, "bias", {matrix.gated ? 2 * outputs : outputs}),
      .activation = ToActivation(activation),
      .times = columns(times, "times"),
      .residual = columns(residual, "residual"),
      .residual_scale = float(residual_scale),
      .stride = width};
  const auto linear = matrix.dtype == Dtype::kQuantised ? quantised::Linear : Linear;
  linear(pool, {Floats(x, "x", {tokens, inputs}), tokens, inputs}, matrix, epilogue,
         columns(out, "out"));
}

void AnglesOp(Pool& pool, Tensor positions, Tensor frequencies, double scale, Tensor out) {
  const int64_t tokens = Size(positions, "positions", 0, 2), streams = positions.size(1);
  const int64_t pairs = frequencies.numel();
  REQUIRE(streams > 0 && pairs % streams == 0)
      << pairs << " pairs cannot be divided among " << streams << " streams";
  Angles(pool, Integers(positions, "positions", {tokens, streams}), tokens, streams,
         Floats(frequencies, "frequencies", {pairs}), pairs, scale,
         Floats(out, "out", {tokens, 2, pairs}));
}

void RotateAndStoreOp(Pool& pool, Tensor qkv, Tensor cache_tensor, Tensor slots,
                      OptionalTensor angles, int64_t stride, OptionalTensor query_weight,
                      double query_eps, OptionalTensor key_weight, double key_eps, Tensor out) {
  const Cache cache = ToCache(cache_tensor);
  const int64_t tokens = Size(out, "out", 0, 3), heads = out.size(1), size = cache.head_size;
  const int64_t width = (heads + 2 * cache.kv_heads) * size;
  const int64_t pairs = angles.has_value() ? Size(*angles, "angles", 2, 3) : 0;
  REQUIRE(pairs == 0 || (2 * pairs <= size && stride > 0 && pairs % stride == 0))
      << pairs << " pairs with stride " << stride << " do not fit a head of size " << size;
  RotateAndStore(
      pool, {Floats(qkv, "qkv", {tokens, width}), tokens, width}, cache,
      Indices(slots, "slots", {tokens}, cache_tensor.size(0) * kBlockTokens),
      {OptionalFloats(angles, "angles", {tokens, 2, pairs}), pairs, stride},
      {OptionalFloats(query_weight, "query_norm", {size}), nullptr, float(query_eps), true},
      {OptionalFloats(key_weight, "key_norm", {size}), nullptr, float(key_eps), true},
      Floats(out, "out", {tokens, heads, size}));
}

void AttendOp(Pool& pool, Tensor query, Tensor cache_tensor, Tensor row_starts, Tensor tables,
              Tensor positions, Tensor visible, double scale, int64_t window, OptionalTensor slopes,
              Tensor out) {
  const Cache cache = ToCache(cache_tensor);
  const int64_t tokens = Size(query, "query", 0, 3), heads = query.size(1);
  const int64_t rows = Size(tables, "block_tables", 0, 2), width = tables.size(1);
  REQUIRE(heads % cache.kv_heads == 0)
      << heads << " heads cannot share " << cache.kv_heads << " KV heads";
  REQUIRE(scale > 0 && window >= 0) << "scale must be positive, and window must not be negative";
  const Attention attention{
      .rows = rows,
      .table_width = width,
      .heads = heads,
      .row_starts = Integers(row_starts, "row_starts", {rows + 1}),
      .block_tables = Integers(tables, "block_tables", {rows, width}),
      .positions = Indices(positions, "positions", {tokens}, width * kBlockTokens),
      .visible = Indices(visible, "visible", {tokens}, width * kBlockTokens + 1),
      .scale = float(scale),
      .window = window,
      .slopes = OptionalFloats(slopes, "slopes", {heads})};
  const std::span starts(attention.row_starts, rows + 1);
  REQUIRE(starts.front() == 0 && starts.back() == tokens && std::ranges::is_sorted(starts))
      << "row_starts must rise from 0 to " << tokens;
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
         Floats(out, "out", {tokens, heads * cache.head_size}));
}

void LogSumExpOp(Pool& pool, Tensor logits, Tensor out) {
  const Rows rows = FloatRows(logits, "logits");
  LogSumExp(pool, rows, Floats(out, "out", {rows.count}));
}

void TopKOp(Pool& pool, Tensor scores, Tensor out) {
  const Rows rows = FloatRows(scores, "scores");
  const int64_t k = Size(out, "out", 1, 2);
  REQUIRE(0 < k && k <= rows.width) << "k must be from 1 to " << rows.width << ", not " << k;
  TopK(pool, rows, k, Integers(out, "out", {rows.count, k}));
}

void SampleOp(Pool& pool, Tensor scores, Tensor temperature, Tensor top_k, Tensor top_p,
              Tensor min_p, Tensor keys, Tensor out) {
  const Rows rows = FloatRows(scores, "scores");
  const int64_t n = rows.count;
  const Draws draws{Floats(temperature, "temperature", {n}), Integers(top_k, "top_k", {n}),
                    Floats(top_p, "top_p", {n}), Floats(min_p, "min_p", {n}),
                    Integers(keys, "keys", {n, 2})};
  Sample(pool, rows, draws, Integers(out, "out", {n}));
}

// The ops by name. They share a pool of threads, which ends with the last of them.
ffi::Map<ffi::String, ffi::Function> Start(int threads, ffi::Array<int> cores) {
  REQUIRE(threads > 0) << "threads must be at least 1, not " << threads;
  const auto pool = std::make_shared<Pool>(threads, std::vector<int>(cores.begin(), cores.end()));
  const auto bind = [&]<class Result, class... Args>(Result (*op)(Pool&, Args...)) {
    return ffi::Function::FromTyped([pool, op](Args... args) { return op(*pool, args...); });
  };
  return {{"pack", bind(PackOp)},
          {"pack_quantised", bind(PackQuantisedOp)},
          {"round_to_int4", bind(RoundToInt4Op)},
          {"embed", bind(EmbedOp)},
          {"norm", bind(NormOp)},
          {"linear", bind(LinearOp)},
          {"angles", bind(AnglesOp)},
          {"rotate_and_store", bind(RotateAndStoreOp)},
          {"attend", bind(AttendOp)},
          {"log_sum_exp", bind(LogSumExpOp)},
          {"top_k", bind(TopKOp)},
          {"sample", bind(SampleOp)}};
}

// Those that this CPU can run, best first. CMakeLists.txt has the matching compiler flags.
ffi::Array<ffi::String> InstructionSets() {
  ffi::Array<ffi::String> sets;
#ifdef __x86_64__
  // Every CPU with AVX-512 VNNI has the F, BW, DQ and VL parts, and every one with AVX2 has F16C.
  if (__builtin_cpu_supports("avx512vnni")) {
    if (__builtin_cpu_supports("avx512bf16")) sets.push_back("avx512");
    sets.push_back("avx512vnni");
  }
  if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")) sets.push_back("avx2");
#endif
  sets.push_back("portable");
  return sets;
}

}  // namespace

TVM_FFI_DLL_EXPORT_TYPED_FUNC(start, Start)
TVM_FFI_DLL_EXPORT_TYPED_FUNC(allocate, Allocate)
TVM_FFI_DLL_EXPORT_TYPED_FUNC(instruction_sets, InstructionSets)

}  // namespace ftops
