// What all kernels share: typed access to arrays, checked launches, and reductions.

#pragma once

#include <algorithm>
#include <cmath>

#include "hardware.cuh"
#include "kernels.h"

namespace ftops::cuda {

constexpr int kWarp = 32;
constexpr int kPageTokens = 16;              // ftcluster.spec.BLOCK_TOKENS
constexpr int kMostSharedBytes = 99 * 1024;  // for a block, on 8.6, 8.9 and 12.0

__host__ __device__ constexpr int CeilDiv(int a, int b) { return (a + b - 1) / b; }

// Neighbouring values that are loaded and stored with one instruction.
template <class T, int kCount>
struct alignas(sizeof(T) * kCount) Pack {
  T values[kCount];
};

template <int kCount, class T>
__device__ __forceinline__ Pack<T, kCount> Load(const T* at) {
  return *reinterpret_cast<const Pack<T, kCount>*>(at);
}

template <int kCount, class T>
__device__ __forceinline__ void Store(T* at, const float (&values)[kCount]) {
  Pack<T, kCount> pack;
#pragma unroll
  for (int i = 0; i < kCount; ++i) pack.values[i] = T(values[i]);
  *reinterpret_cast<Pack<T, kCount>*>(at) = pack;
}

template <class T>
constexpr Type kTypeOf = std::is_same_v<T, float>      ? Type::kFloat32
                         : std::is_same_v<T, Half>     ? Type::kFloat16
                         : std::is_same_v<T, BFloat16> ? Type::kBFloat16
                         : std::is_same_v<T, int8_t>   ? Type::kInt8
                                                       : Type::kInt32;

// An array's values, or null. A misaligned access would end the process, so it is refused here.
template <class T>
T* Data(const Array& array, size_t alignment = sizeof(T)) {
  Require(!array.data || array.type == kTypeOf<T>, "a kernel was given the wrong dtype");
  Require(reinterpret_cast<uintptr_t>(array.data) % alignment == 0,
          "a kernel was given a misaligned tensor");
  return static_cast<T*>(array.data);
}

// Calls function(T()), with T the one among the candidates that `type` names.
template <class... Candidates, class Function>
void Dispatch(Type type, Function function) {
  const bool found = ((type == kTypeOf<Candidates> && (function(Candidates()), true)) || ...);
  Require(found, "no CUDA kernel takes this dtype");
}

template <class Function>
void DispatchFloat(Type type, Function function) {
  Dispatch<float, Half, BFloat16>(type, function);
}

template <class... Parameters, class... Arguments>
void Launch(void (*kernel)(Parameters...), dim3 grid, int threads, size_t shared_bytes,
            Arguments... arguments) {
  // A kernel gets more than this only by asking. It asks for the same each time, so as never to
  // lower the limit under a launch that a graph holds.
  if (shared_bytes > 48 * 1024) {
    Check(cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize,
                               kMostSharedBytes));
  }
  cudaLaunchConfig_t config = {};
  config.gridDim = grid;
  config.blockDim = dim3(threads);
  config.dynamicSmemBytes = shared_bytes;
  config.stream = current_stream;
  Check(cudaLaunchKernelEx(&config, kernel, arguments...));
}

inline int Multiprocessors() {
  int device, count;
  Check(cudaGetDevice(&device));
  Check(cudaDeviceGetAttribute(&count, cudaDevAttrMultiProcessorCount, device));
  return count;
}

// The size of a block, in whole warps, that has a thread for each item if it can.
inline int ThreadsFor(int items) { return std::clamp(CeilDiv(items, kWarp), 1, 32) * kWarp; }

struct Sum {
  template <class T>
  __device__ T operator()(T a, T b) const {
    return a + b;
  }
};

struct Max {
  template <class T>
  __device__ T operator()(T a, T b) const {
    return a > b ? a : b;
  }
};

// Combines the values of each kLanes neighbouring lanes, and gives all of them the result.
template <int kLanes = kWarp, class T, class Combine>
__device__ __forceinline__ T WarpReduce(T value, Combine combine) {
#pragma unroll
  for (int distance = kLanes / 2; distance > 0; distance /= 2) {
    value = combine(value, __shfl_xor_sync(0xffffffffu, value, distance));
  }
  return value;
}

constexpr size_t kReduceBytes = kWarp * sizeof(uint64_t);

// The same across a block. It uses the first kReduceBytes of shared memory.
template <class T, class Combine>
__device__ __forceinline__ T BlockReduce(T value, Combine combine, T identity = T()) {
  T* warps = Shared<T>();
  const unsigned lane = threadIdx.x % kWarp;
  value = WarpReduce(value, combine);
  if (lane == 0) warps[threadIdx.x / kWarp] = value;
  __syncthreads();
  value = lane < blockDim.x / kWarp ? warps[lane] : identity;
  __syncthreads();  // the next reduction writes to the same place
  return WarpReduce(value, combine);
}

// Where one head's keys or values (kind 0 or 1) start for one block of a KV cache, which is
// [blocks, kinds, kv_heads, kPageTokens, head_size].
__device__ __forceinline__ int64_t PageOffset(int block, int kind, int head, int kinds,
                                              int kv_heads, int head_size) {
  return ((int64_t{block} * kinds + kind) * kv_heads + head) * (kPageTokens * head_size);
}

}  // namespace ftops::cuda
