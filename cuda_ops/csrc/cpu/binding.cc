// The library's entry points, and the ops on rows and on scores.

#include "binding.h"

#include <sys/auxv.h>

#include "linux.h"

namespace ftops {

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

namespace {

// A tensor's rows, each cut into `parts`.
Rows Parts(Tensor tensor, const char* name, int64_t parts) {
  const Rows rows = FloatRows(tensor, name);
  REQUIRE(parts > 0 && rows.width % parts == 0) << name << " cannot be cut into " << parts;
  return {rows.data, rows.count * parts, rows.width / parts};
}

void NormOp(Pool& pool, Tensor x, Tensor weight, OptionalTensor bias, double eps, bool rms,
            OptionalTensor residual, Tensor out) {
  const int64_t tokens = Size(x, "x", 0, 2), width = x.size(1);
  const Rows rows =
      Parts(x, "x", std::max<int64_t>(width / std::max<int64_t>(weight.numel(), 1), 1));
  const Norm norm{Floats(weight, "weight", {rows.width}),
                  OptionalFloats(bias, "bias", {rows.width}), float(eps), rms};
  Normalise(pool, rows, norm, OptionalFloats(residual, "residual", {tokens, width}),
            Floats(out, "out", {tokens, width}));
}

void ScaleRowsOp(Pool& pool, Tensor x, Tensor factors, Tensor out) {
  const Rows rows = FloatRows(x, "x");
  const bool each = factors.ndim() == 2;
  ScaleRows(pool, rows,
            each ? Floats(factors, "factors", {rows.count, 1}) : Floats(factors, "factors", {1}),
            each, Floats(out, "out", {rows.count, rows.width}));
}

void ConcatenateOp(Pool& pool, Tensor left, Tensor right, int64_t parts, Tensor out) {
  const Rows lefts = Parts(left, "left", parts), rights = Parts(right, "right", parts);
  REQUIRE(lefts.count == rights.count) << "left and right must have the same rows";
  Concatenate(pool, lefts, rights,
              Floats(out, "out", {left.size(0), left.size(1) + right.size(1)}));
}

void LogSumExpOp(Pool& pool, Tensor logits, Tensor out) {
  const Rows rows = FloatRows(logits, "logits");
  LogSumExp(pool, rows, Floats(out, "out", {rows.count}));
}

void LogProbsOp(Pool& pool, Tensor logits, Tensor ids, Tensor out) {
  const Rows rows = FloatRows(logits, "logits");
  const auto run = [&](Shape shape, int64_t count) {
    LogProbs(pool, rows, Indices(ids, "ids", shape, rows.width), count, Floats(out, "out", shape));
  };
  if (ids.ndim() == 1) return run({rows.count}, 1);
  const int64_t count = Size(ids, "ids", 1, 2);
  run({rows.count, count}, count);
}

void RecallOp(Pool& pool, Tensor scores, Tensor query, Tensor priors, Tensor keys, Tensor values,
              double floor, double gain, Tensor out) {
  const Rows rows = FloatRows(scores, "scores"), known = FloatRows(keys, "keys");
  REQUIRE(known.count > 0) << "there must be at least one example";
  const Rows queries{Floats(query, "query", {rows.count, known.width}), rows.count, known.width};
  const Examples examples{known.data, Floats(values, "values", {known.count, rows.width}),
                          known.count, float(floor), float(gain)};
  Recall(pool, rows, queries, Floats(priors, "priors", {rows.count, known.count}), examples,
         Floats(out, "out", {rows.count, rows.width}));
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
  Ops ops{std::make_shared<Pool>(threads, std::vector<int>(cores.begin(), cores.end()))};
  AddMatrixOps(ops);
  AddMixerOps(ops);
  ops.Add("norm", NormOp);
  ops.Add("scale_rows", ScaleRowsOp);
  ops.Add("concatenate", ConcatenateOp);
  ops.Add("log_sum_exp", LogSumExpOp);
  ops.Add("logprobs", LogProbsOp);
  ops.Add("recall", RecallOp);
  ops.Add("top_k", TopKOp);
  ops.Add("sample", SampleOp);
  return ops.by_name;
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
#elif defined(__aarch64__)
  if (getauxval(AT_HWCAP) & HWCAP_ASIMDDP) sets.push_back("neon");
#endif
  sets.push_back("portable");
  return sets;
}

}  // namespace

TVM_FFI_DLL_EXPORT_TYPED_FUNC(start, Start)
TVM_FFI_DLL_EXPORT_TYPED_FUNC(allocate, Allocate)
TVM_FFI_DLL_EXPORT_TYPED_FUNC(instruction_sets, InstructionSets)

}  // namespace ftops
