// The ops that pack matrices, and those that use them.

#include <cstring>

#include "binding.h"

namespace ftops {
namespace {

using Fields = ffi::Map<ffi::String, ffi::Any>;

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

// A stack is [matrices, bytes], and each row a packed matrix that PlaceOp has put there.
bool IsPlaced(const Stack& stack, int64_t i) {
  return stack[i].tables == stack.bytes + i * stack.pitch + kLineBytes;
}

Stack ToSlots(Tensor tensor) {
  const int64_t count = Size(tensor, "stack", 0, 2), pitch = tensor.size(1);
  REQUIRE(count > 0 && pitch > kLineBytes && pitch % kLineBytes == 0) << "this is no stack";
  return {static_cast<char*>(Bytes(tensor, "stack", {count, pitch}, kUint8)), count, pitch};
}

Stack ToStack(Tensor tensor, const OptionalTensor& bias) {
  Stack stack = ToSlots(tensor);
  REQUIRE(IsPlaced(stack, 0) && IsPlaced(stack, stack.count - 1)) << "the stack is not full";
  stack.bias_pitch = stack[0].outputs * (stack[0].gated ? 2 : 1);
  stack.bias = OptionalFloats(bias, "bias", {stack.count, stack.bias_pitch});
  return stack;
}

// Whether one kernel can multiply both.
bool AreAlike(const Matrix& a, const Matrix& b) {
  const auto shape = [](const Matrix& m) {
    return std::tie(m.outputs, m.inputs, m.gated, m.dtype);
  };
  const auto codes = [](const Scheme& s) {
    return std::tie(s.bits, s.group, s.block, s.zero, s.is_float, s.has_table, s.factors);
  };
  return shape(a) == shape(b) &&
         (a.dtype != Dtype::kQuantised || codes(a.scheme()) == codes(b.scheme()));
}

// Copies a matrix to row `index` of a stack, whose earlier rows must be filled.
void PlaceOp(Pool&, Tensor packed, int64_t index, Tensor tensor) {
  const Matrix& source = ToMatrix(packed);
  const Stack stack = ToSlots(tensor);
  REQUIRE(0 <= index && index < stack.count && packed.numel() <= stack.pitch)
      << "the stack has no room for the matrix";
  REQUIRE(index == 0 || (IsPlaced(stack, index - 1) && AreAlike(stack[index - 1], source)))
      << "a stack takes matrices of one shape and format, in order";
  char* const bytes = const_cast<char*>(stack.bytes) + index * stack.pitch;
  const auto moved = [&](const void* part) {
    return bytes + (static_cast<const char*>(part) - reinterpret_cast<const char*>(&source));
  };
  auto* matrix = static_cast<Matrix*>(std::memcpy(bytes, &source, packed.numel()));
  matrix->tables = moved(source.tables);
  matrix->panels = moved(source.panels);
  if (source.dtype == Dtype::kQuantised && source.scheme().order) {
    static_cast<Scheme*>(matrix->tables)->order =
        reinterpret_cast<int32_t*>(moved(source.scheme().order));
  }
}

Activation ToActivation(const ffi::Optional<ffi::String>& name) {
  if (!name.has_value()) return Activation::kNone;
  if (*name == "silu") return Activation::kSilu;
  if (*name == "gelu") return Activation::kGelu;
  if (*name == "gelu_tanh") return Activation::kGeluTanh;
  if (*name == "clamped_silu") return Activation::kClampedSilu;
  if (*name == "sigmoid") return Activation::kSigmoid;
  if (*name == "tanh") return Activation::kTanh;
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
                .scale_dtype = scales.dtype() == kUint8 ? Dtype::kExponent
                                                        : FloatDtype(scales.dtype(), "scales"),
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

void RoundToCodesOp(Pool& pool, Tensor weight, int bits, Tensor codes, Tensor scales,
                    Tensor minimums, Tensor factors, Tensor offsets) {
  const int64_t rows = Size(weight, "weight", 0, 2), inputs = weight.size(1);
  REQUIRE(FloatDtype(scales.dtype(), "scales") == Dtype::kBfloat16) << "scales must be bfloat16";
  REQUIRE(bits == 4 || bits == 5) << "weights are rounded to 4 or 5 bits";
  const Scheme scheme{.group = quantised::kRoundedGroup,
                      .block = quantised::kRoundedBlock,
                      .factors = true,
                      .minimums = true,
                      .offsets = true,
                      .columns = inputs};
  quantised::RoundToCodes(pool, Bytes(weight, "weight", {rows, inputs}),
                          FloatDtype(weight.dtype(), "weight"), rows, inputs, bits,
                          ToPlanes(scheme, rows, codes, scales, minimums, factors, offsets));
}

void EmbedOp(Pool& pool, Tensor packed, Tensor ids, Tensor out) {
  const Matrix& table = ToMatrix(packed);
  const int64_t tokens = ids.numel();
  const auto embed = table.dtype == Dtype::kQuantised ? quantised::Embed : Embed;
  embed(pool, table, Indices(ids, "ids", {tokens}, table.outputs), tokens,
        Floats(out, "out", {tokens, table.inputs}));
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
  const Gemm gemm{.x = Floats(x, "x", {tokens, inputs}),
                  .tokens = tokens,
                  .matrix = &matrix,
                  .epilogue = epilogue,
                  .out = columns(out, "out")};
  pool.WillRead({reinterpret_cast<const char*>(&matrix), size_t(packed.numel())});
  if (tokens > 0) Linear(pool, {&gemm, 1});
}

void LinearByHeadOp(Pool& pool, Tensor x, Tensor matrices, Tensor out) {
  const Stack stack = ToStack(matrices, std::nullopt);
  const int64_t tokens = Size(x, "x", 0, 2), width = stack.count * stack[0].inputs;
  LinearByHead(pool, {Floats(x, "x", {tokens, width}), tokens, width}, stack,
               Floats(out, "out", {tokens, stack.count * stack[0].outputs}));
}

void ExpertsOp(Pool& pool, Tensor x, Tensor logits, int64_t active, bool sigmoid, bool renormalise,
               int64_t groups, int64_t kept_groups, OptionalTensor selection_bias, Tensor scales,
               Tensor gate, OptionalTensor gate_bias, OptionalTensor up, OptionalTensor up_bias,
               Tensor down, OptionalTensor down_bias, ffi::String activation,
               OptionalTensor residual, double residual_scale, Tensor out) {
  const int64_t tokens = Size(x, "x", 0, 2), count = Size(logits, "logits", 1, 2);
  REQUIRE(0 < kept_groups && kept_groups <= groups && count % groups == 0 && 0 < active &&
          active <= count / groups * kept_groups)
      << "the router cannot choose " << active << " experts";
  const Mixture mixture{.routing = {active, sigmoid, renormalise, groups, kept_groups,
                                    OptionalFloats(selection_bias, "bias", {count}),
                                    Floats(scales, "scales", {count})},
                        .gate = ToStack(gate, gate_bias),
                        .up = up.has_value() ? ToStack(*up, up_bias) : Stack{},
                        .down = ToStack(down, down_bias),
                        .activation = ToActivation(activation)};
  const int64_t inputs = mixture.gate[0].inputs, outputs = mixture.down[0].outputs;
  const auto fits = [&](const Stack& stack) {
    return stack.count == count && stack[0].inputs == inputs &&
           stack[0].outputs == mixture.down[0].inputs;
  };
  REQUIRE(mixture.down.count == count && fits(mixture.gate) &&
          (!up.has_value() || fits(mixture.up)))
      << "the experts' matrices do not fit each other";
  Experts(pool, {Floats(x, "x", {tokens, inputs}), tokens, inputs},
          {Floats(logits, "logits", {tokens, count}), tokens, count}, mixture,
          OptionalFloats(residual, "residual", {tokens, outputs}), residual_scale,
          Floats(out, "out", {tokens, outputs}));
}

}  // namespace

void AddMatrixOps(Ops& ops) {
  ops.Add("pack", PackOp);
  ops.Add("pack_quantised", PackQuantisedOp);
  ops.Add("place", PlaceOp);
  ops.Add("round_to_codes", RoundToCodesOp);
  ops.Add("embed", EmbedOp);
  ops.Add("linear", LinearOp);
  ops.Add("linear_by_head", LinearByHeadOp);
  ops.Add("experts", ExpertsOp);
}

}  // namespace ftops
