// Makes a list of kernel calls with no Python between them. See ftops/tape.py.

#include "binding.h"

namespace ftops {
namespace {

struct Call {
  ffi::Function kernel;
  ffi::Array<ffi::Any> arguments;
  std::vector<std::pair<int, int>> variables;  // an argument's place, and the variable put there
};

// `variables` has a pair of numbers for each argument that is one. The result takes the variables.
ffi::Function Chain(ffi::Array<ffi::Function> kernels, ffi::Array<ffi::Array<ffi::Any>> arguments,
                    ffi::Array<ffi::Array<ffi::Array<int>>> variables) {
  std::vector<Call> calls;
  for (size_t i = 0; i < kernels.size(); ++i) {
    calls.push_back({kernels[i], arguments[i]});
    for (const auto& pair : variables[i]) calls.back().variables.emplace_back(pair[0], pair[1]);
  }
  return ffi::Function::FromTyped([calls](ffi::Array<ffi::Any> values) {
    std::vector<ffi::AnyView> given;
    for (const Call& call : calls) {
      given.assign(call.arguments.GetArrayObj()->begin(), call.arguments.GetArrayObj()->end());
      for (const auto& [place, variable] : call.variables) {
        given.at(place) = values.GetArrayObj()->at(variable);
      }
      ffi::Any nothing;
      call.kernel.CallPacked(given.data(), given.size(), &nothing);
    }
  });
}

}  // namespace

TVM_FFI_DLL_EXPORT_TYPED_FUNC(chain, Chain)

}  // namespace ftops
