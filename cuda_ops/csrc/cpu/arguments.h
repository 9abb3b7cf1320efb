// Turns tensors into pointers, and refuses any that a kernel could not safely read or write.
#pragma once

#include <tvm/ffi/container/tensor.h>
#include <tvm/ffi/dtype.h>
#include <tvm/ffi/error.h>
#include <tvm/ffi/optional.h>

#include <algorithm>
#include <initializer_list>
#include <span>

#include "kernels.h"

#define REQUIRE(condition) \
  if (!(condition)) TVM_FFI_THROW(ValueError)

namespace ftops {

using Tensor = tvm::ffi::TensorView;
using OptionalTensor = tvm::ffi::Optional<Tensor>;
using Shape = std::initializer_list<int64_t>;

inline std::string Describe(std::span<const int64_t> shape) {
  std::string text;
  for (const int64_t size : shape) text += (text.empty() ? "" : ", ") + std::to_string(size);
  return "[" + text + "]";
}

inline int64_t Size(Tensor tensor, const char* name, int axis, int axes) {
  REQUIRE(tensor.ndim() == axes) << name << " must have " << axes << " axes, not " << tensor.ndim();
  return tensor.size(axis);
}

inline void* Bytes(Tensor tensor, const char* name, Shape shape) {
  const std::span<const int64_t> actual(tensor.shape().data(), tensor.ndim());
  REQUIRE(std::ranges::equal(actual, shape))
      << name << " must have shape " << Describe(shape) << ", not " << Describe(actual);
  REQUIRE(tensor.device().device_type == kDLCPU) << name << " must be on the CPU";
  REQUIRE(tensor.numel() == 0 || tensor.IsContiguous()) << name << " must be contiguous";
  return static_cast<char*>(tensor.data_ptr()) + tensor.byte_offset();
}

inline void* Bytes(Tensor tensor, const char* name, Shape shape, DLDataType dtype) {
  REQUIRE(tensor.dtype() == dtype) << name << " must be " << dtype << ", not " << tensor.dtype();
  return Bytes(tensor, name, shape);
}

inline float* Floats(Tensor tensor, const char* name, Shape shape) {
  return static_cast<float*>(Bytes(tensor, name, shape, {kDLFloat, 32, 1}));
}

inline float* OptionalFloats(const OptionalTensor& tensor, const char* name, Shape shape) {
  return tensor.has_value() ? Floats(tensor.value(), name, shape) : nullptr;
}

inline int32_t* Integers(Tensor tensor, const char* name, Shape shape) {
  return static_cast<int32_t*>(Bytes(tensor, name, shape, {kDLInt, 32, 1}));
}

inline void CheckIndices(std::span<const int32_t> indices, const char* name, int64_t end) {
  for (const int32_t index : indices) {
    REQUIRE(0 <= index && index < end)
        << name << " holds " << index << ", outside 0 to " << end - 1;
  }
}

// Integers from 0 to `end` - 1.
inline const int32_t* Indices(Tensor tensor, const char* name, Shape shape, int64_t end) {
  const int32_t* indices = Integers(tensor, name, shape);
  CheckIndices({indices, indices + tensor.numel()}, name, end);
  return indices;
}

inline Rows FloatRows(Tensor tensor, const char* name) {
  const int64_t count = Size(tensor, name, 0, 2), width = tensor.size(1);
  REQUIRE(width > 0) << name << " must have at least one column";
  return {Floats(tensor, name, {count, width}), count, width};
}

inline Dtype FloatDtype(DLDataType dtype, const char* name) {
  if (dtype == DLDataType{kDLFloat, 32, 1}) return Dtype::kFloat32;
  if (dtype == DLDataType{kDLFloat, 16, 1}) return Dtype::kFloat16;
  REQUIRE((dtype == DLDataType{kDLBfloat, 16, 1}))
      << name << " must be float32, bfloat16 or float16, not " << dtype;
  return Dtype::kBfloat16;
}

}  // namespace ftops
