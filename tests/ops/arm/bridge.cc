// Makes the kernel calls that bridge.py sends, on the library that the first argument names.
//
//   request   a line of JSON, then the bytes of each storage that it lists
//   reply     a line: "failed MESSAGE", or "done" and the address and size of any result. Then
//             the bytes of each storage again, and those of the result

#include <dlfcn.h>
#include <tvm/ffi/container/array.h>
#include <tvm/ffi/container/map.h>
#include <tvm/ffi/container/tensor.h>
#include <tvm/ffi/extra/json.h>
#include <tvm/ffi/function.h>

#include <deque>
#include <iostream>
#include <map>
#include <span>

namespace {

namespace ffi = tvm::ffi;
using Fields = ffi::Map<ffi::String, ffi::Any>;
using Numbers = ffi::Array<int64_t>;

class Library {
 public:
  explicit Library(void* handle) : handle_(handle) {}

  ffi::Function Exported(const std::string& name) const {
    void* symbol = dlsym(handle_, ("__tvm_ffi_" + name).c_str());
    return ffi::Function::FromExternC(nullptr, TVMFFISafeCallType(symbol), nullptr);
  }

  ffi::Function Op(int threads, const ffi::String& name) {
    if (!ops_.contains(threads)) {
      ops_[threads] = Exported("start")(threads, Numbers()).cast<Fields>();
    }
    return ops_[threads][name].cast<ffi::Function>();
  }

 private:
  void* handle_;
  std::map<int, Fields> ops_;
};

// The memory of one call's tensors.
class Tensors {
 public:
  // A packed matrix points into itself, so it comes with the address at which it was made.
  void ReadStorage(int64_t address, int64_t size) {
    char* bytes = address ? reinterpret_cast<char*>(address) : copies_.emplace_back(size).data();
    std::cin.read(bytes, size);
    storages_.emplace_back(bytes, size);
  }

  void WriteStorages() const {
    for (const auto storage : storages_) std::cout.write(storage.data(), storage.size());
  }

  DLTensor* View(const Fields& fields) {
    const auto numbers = [&](const char* name) {
      const auto values = fields[name].cast<Numbers>();
      return numbers_.emplace_back(values.begin(), values.end()).data();
    };
    char* storage = storages_.at(fields["storage"].cast<int>()).data();
    return &views_.emplace_back(DLTensor{.data = storage + fields["offset"].cast<int64_t>(),
                                         .device = {kDLCPU, 0},
                                         .ndim = int32_t(fields["shape"].cast<Numbers>().size()),
                                         .dtype = fields["dtype"].cast<DLDataType>(),
                                         .shape = numbers("shape"),
                                         .strides = numbers("strides")});
  }

 private:
  std::vector<std::span<char>> storages_;
  std::deque<std::vector<char>> copies_;
  std::deque<std::vector<int64_t>> numbers_;
  std::deque<DLTensor> views_;
};

void Serve(Library& library, const Fields& request) {
  static std::vector<ffi::Tensor> results;

  Tensors tensors;
  for (const Numbers storage : request["storages"].cast<ffi::Array<Numbers>>()) {
    tensors.ReadStorage(storage[0], storage[1]);
  }
  const auto given = request["arguments"].cast<ffi::Array<ffi::Any>>();
  std::vector<ffi::AnyView> arguments(given.GetArrayObj()->begin(), given.GetArrayObj()->end());
  for (ffi::AnyView& argument : arguments) {
    const auto fields = argument.try_cast<Fields>();
    if (fields && fields->count("storage")) argument = tensors.View(*fields);
  }
  const auto name = request["name"].cast<ffi::String>();
  const int threads = request["threads"].cast<int>();
  ffi::Any result;
  (threads ? library.Op(threads, name) : library.Exported(name))
      .CallPacked(arguments.data(), arguments.size(), &result);

  std::span<const char> bytes;
  if (result != nullptr) {
    const ffi::Tensor& tensor = results.emplace_back(result.cast<ffi::Tensor>());
    bytes = {static_cast<const char*>(tensor.data_ptr()), size_t(tensor.numel())};
  }
  std::cout << "done " << intptr_t(bytes.data()) << " " << bytes.size() << "\n";
  tensors.WriteStorages();
  std::cout.write(bytes.data(), bytes.size());
}

}  // namespace

// The first line out names the instruction sets that this CPU can run.
int main(int, char** arguments) {
  void* handle = dlopen(arguments[1], RTLD_NOW);
  if (!handle) throw std::runtime_error(dlerror());
  Library library(handle);
  for (const auto name : library.Exported("instruction_sets")().cast<ffi::Array<ffi::String>>()) {
    std::cout << name << " ";
  }
  std::cout << std::endl;

  for (std::string line; std::getline(std::cin, line); std::cout.flush()) {
    try {
      Serve(library, ffi::json::Parse(line).cast<Fields>());
    } catch (const ffi::Error& error) {
      std::cout << "failed " << error.message() << "\n";
    }
  }
}
