// Exports kernels.h through tvm-ffi. The kernels' own files stay clear of its headers, which
// nvcc is slow to compile.

#include <tvm/ffi/container/array.h>
#include <tvm/ffi/container/tensor.h>
#include <tvm/ffi/extra/c_env_api.h>
#include <tvm/ffi/function.h>
#include <tvm/ffi/optional.h>

#include <climits>
#include <type_traits>

#include "kernels.h"

namespace ftops::cuda {
namespace {

using tvm::ffi::TensorView;
using MaybeTensor = tvm::ffi::Optional<TensorView>;
using Tuple = tvm::ffi::Array<tvm::ffi::Any>;

Type TypeOf(DLDataType dtype) {
  if (dtype.code == kDLFloat && dtype.bits == 32) return Type::kFloat32;
  if (dtype.code == kDLFloat && dtype.bits == 16) return Type::kFloat16;
  if (dtype.code == kDLBfloat && dtype.bits == 16) return Type::kBFloat16;
  if (dtype.code == kDLInt && dtype.bits == 8) return Type::kInt8;
  Require(dtype.code == kDLInt && dtype.bits == 32, "no CUDA kernel takes this dtype");
  return Type::kInt32;
}

Array Unwrap(const MaybeTensor& argument, DLDevice device) {
  if (!argument.has_value()) return {};
  const TensorView tensor = argument.value();
  Require(tensor.device().device_type == device.device_type &&
              tensor.device().device_id == device.device_id,
          "a kernel's tensors must be on one device");
  Require(tensor.ndim() <= 4 && tensor.IsContiguous(), "a kernel's tensors must be contiguous");
  Array array{static_cast<char*>(tensor.data_ptr()) + tensor.byte_offset(), TypeOf(tensor.dtype())};
  for (int axis = 0; axis < tensor.ndim(); ++axis) {
    Require(tensor.size(axis) <= INT_MAX, "a tensor's axis is too long for the CUDA kernels");
    array.shape[axis] = static_cast<int>(tensor.size(axis));
  }
  return array;
}

// The fields of a tuple, in turn.
class Fields {
 public:
  Fields(const Tuple& tuple, DLDevice device) : tuple_(tuple), device_(device) {}

  template <class T>
  operator T() {
    const tvm::ffi::Any field = tuple_[next_++];
    if constexpr (std::is_same_v<T, Array>) {
      if (field == nullptr) return Array();
      const auto tensor = field.cast<tvm::ffi::Tensor>();
      return Unwrap(MaybeTensor(TensorView(tensor)), device_);
    } else {
      return field.cast<T>();
    }
  }

 private:
  const Tuple& tuple_;
  const DLDevice device_;
  int next_ = 0;
};

// What Python passes for a kernel's parameter.
template <class T>
using Wrapped = std::conditional_t<std::is_same_v<T, Array>, MaybeTensor,
                                   std::conditional_t<std::is_class_v<T>, Tuple, T>>;

template <class T>
T Argument(const Wrapped<T>& argument, DLDevice device) {
  if constexpr (std::is_same_v<T, Array>) {
    return Unwrap(argument, device);
  } else if constexpr (std::is_class_v<T>) {
    Fields f(argument, device);
    if constexpr (std::is_same_v<T, Panels>) return {f, f, f, f, f, f, f, f, f, f, f, f, f, f};
    if constexpr (std::is_same_v<T, Finish>) return {f, f, f, f, f, f, f};
    if constexpr (std::is_same_v<T, Tiles>) return {f, f, f};
  } else {
    return argument;
  }
}

template <auto kFunction>
struct Binding;

// The result's device is made current, because that is a setting of each thread. tvm-ffi asks
// torch for its current stream on every call, which during a capture is the capturing one.
template <class... Args, void (*kFunction)(Array, Args...)>
struct Binding<kFunction> {
  static void Call(TensorView out, Wrapped<Args>... args) {
    if (out.numel() == 0) return;
    const DLDevice device = out.device();
    Check(cudaSetDevice(device.device_id));
    current_stream =
        static_cast<cudaStream_t>(TVMFFIEnvGetStream(device.device_type, device.device_id));
    kFunction(Unwrap(MaybeTensor(out), device), Argument<Args>(args, device)...);
  }
};

}  // namespace

TVM_FFI_DLL_EXPORT_TYPED_FUNC(embed, Binding<Embed>::Call)
TVM_FFI_DLL_EXPORT_TYPED_FUNC(norm, Binding<Norm>::Call)
TVM_FFI_DLL_EXPORT_TYPED_FUNC(linear, Binding<Linear>::Call)
TVM_FFI_DLL_EXPORT_TYPED_FUNC(plain_stack, Binding<PlainStack>::Call)
TVM_FFI_DLL_EXPORT_TYPED_FUNC(tiled_linear, Binding<TiledLinear>::Call)
TVM_FFI_DLL_EXPORT_TYPED_FUNC(finish_linear, Binding<FinishLinear>::Call)
TVM_FFI_DLL_EXPORT_TYPED_FUNC(dequantize, Binding<Dequantize>::Call)
TVM_FFI_DLL_EXPORT_TYPED_FUNC(quantised_linear, Binding<QuantisedLinear>::Call)
TVM_FFI_DLL_EXPORT_TYPED_FUNC(quantised_tiled_linear, Binding<QuantisedTiledLinear>::Call)
TVM_FFI_DLL_EXPORT_TYPED_FUNC(expand, Binding<Expand>::Call)
TVM_FFI_DLL_EXPORT_TYPED_FUNC(route, Binding<Route>::Call)
TVM_FFI_DLL_EXPORT_TYPED_FUNC(sort_pairs, Binding<SortPairs>::Call)
TVM_FFI_DLL_EXPORT_TYPED_FUNC(combine, Binding<Combine>::Call)
TVM_FFI_DLL_EXPORT_TYPED_FUNC(convolve, Binding<Convolve>::Call)
TVM_FFI_DLL_EXPORT_TYPED_FUNC(delta_rule, Binding<DeltaRule>::Call)
TVM_FFI_DLL_EXPORT_TYPED_FUNC(angles, Binding<Angles>::Call)
TVM_FFI_DLL_EXPORT_TYPED_FUNC(rotate_and_store, Binding<RotateAndStore>::Call)
TVM_FFI_DLL_EXPORT_TYPED_FUNC(attend, Binding<Attend>::Call)
TVM_FFI_DLL_EXPORT_TYPED_FUNC(log_sum_exp, Binding<LogSumExp>::Call)
TVM_FFI_DLL_EXPORT_TYPED_FUNC(top_k, Binding<TopK>::Call)
TVM_FFI_DLL_EXPORT_TYPED_FUNC(sample, Binding<Sample>::Call)

}  // namespace ftops::cuda
