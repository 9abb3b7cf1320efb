// The ops that ftops/cpu.py calls. Each checks its arguments, and all but those that pack then
// fill the last ones.
#pragma once

#include <tvm/ffi/container/array.h>
#include <tvm/ffi/container/map.h>
#include <tvm/ffi/function.h>

#include "arguments.h"

namespace ftops {

namespace ffi = tvm::ffi;

inline constexpr DLDataType kInt8{kDLInt, 8, 1}, kUint8{kDLUInt, 8, 1};

struct Ops {
  template <class Result, class... Args>
  void Add(const char* name, Result (*op)(Pool&, Args...)) {
    const auto call = [pool = pool, op](Args... args) { return op(*pool, args...); };
    by_name.Set(name, ffi::Function::FromTyped(call));
  }

  std::shared_ptr<Pool> pool;
  ffi::Map<ffi::String, ffi::Function> by_name;
};

ffi::Tensor Allocate(int64_t bytes, bool huge);
void AddMatrixOps(Ops& ops);
void AddMixerOps(Ops& ops);

}  // namespace ftops
