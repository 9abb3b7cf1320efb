// Stands in for CUDA's header, so that a C++ compiler can run the kernels' source on a CPU.
// scheduler.cc runs the threads, and hardware.cuh replaces the kernels' inline PTX.

#pragma once

#include <math.h>

#include <algorithm>
#include <bit>
#include <cstdint>
#include <functional>

#define __global__
#define __device__
#define __host__
#define __forceinline__ inline
#define __launch_bounds__(...)

struct dim3 {
  unsigned x, y, z;
  dim3(unsigned x = 1, unsigned y = 1, unsigned z = 1) : x(x), y(y), z(z) {}
};

struct alignas(16) uint4 {
  uint32_t x, y, z, w;
};

extern dim3 threadIdx, blockIdx, blockDim, gridDim;

using cudaStream_t = void*;
using cudaError_t = const char*;  // the error's message
constexpr cudaError_t cudaSuccess = nullptr;
enum cudaDeviceAttr { cudaDevAttrMultiProcessorCount };
enum cudaFuncAttribute { cudaFuncAttributeMaxDynamicSharedMemorySize };

struct cudaLaunchConfig_t {
  dim3 gridDim, blockDim;
  size_t dynamicSmemBytes;
  cudaStream_t stream;
};

namespace emulator {

cudaError_t AllowShared(const void* kernel, size_t bytes);
cudaError_t Launch(const cudaLaunchConfig_t& config, const void* kernel,
                   const std::function<void()>& thread);

// Waits for the whole block at one line of the source, and counts the threads that vote true.
int Barrier(int line, bool vote);

// Waits until every lane of the warp has brought its operands to the same operation, which then
// runs once for all of them.
using WarpOperation = void (*)(void* const operands[32]);
void AsWarp(WarpOperation operation, void* operands);

struct Exchange {
  uint64_t given, received;
  int source;
};
void ExchangeLanes(void* const exchanges[32]);

}  // namespace emulator

inline const char* cudaGetErrorString(cudaError_t error) { return error; }
inline cudaError_t cudaSetDevice(int) { return cudaSuccess; }

inline cudaError_t cudaGetDevice(int* device) {
  *device = 0;
  return cudaSuccess;
}

inline cudaError_t cudaDeviceGetAttribute(int* multiprocessors, cudaDeviceAttr, int) {
  *multiprocessors = 4;  // so that the op cases have grids of more blocks, as well as of fewer
  return cudaSuccess;
}

template <class... Parameters>
cudaError_t cudaFuncSetAttribute(void (*kernel)(Parameters...), cudaFuncAttribute, int bytes) {
  return emulator::AllowShared(reinterpret_cast<const void*>(kernel), bytes);
}

template <class... Parameters, class... Arguments>
cudaError_t cudaLaunchKernelEx(const cudaLaunchConfig_t* config, void (*kernel)(Parameters...),
                               Arguments... arguments) {
  return emulator::Launch(*config, reinterpret_cast<const void*>(kernel),
                          [&] { kernel(arguments...); });
}

#define __syncthreads() emulator::Barrier(__LINE__, false)
#define __syncthreads_count(vote) emulator::Barrier(__LINE__, vote)

template <class T>
T __shfl_sync(unsigned, T value, int lane) {
  emulator::Exchange exchange{0, 0, lane % 32};
  __builtin_memcpy(&exchange.given, &value, sizeof(T));
  emulator::AsWarp(emulator::ExchangeLanes, &exchange);
  __builtin_memcpy(&value, &exchange.received, sizeof(T));
  return value;
}

template <class T>
T __shfl_xor_sync(unsigned mask, T value, int bits) {
  return __shfl_sync(mask, value, threadIdx.x ^ bits);
}

inline uint32_t __ballot_sync(unsigned mask, bool vote) {
  uint32_t votes = uint32_t{vote} << threadIdx.x % 32;
  for (int bit = 1; bit < 32; bit *= 2) votes |= __shfl_xor_sync(mask, votes, bit);
  return votes;
}

inline void __syncwarp() { __shfl_sync(~0u, 0, 0); }

// Each hexadecimal digit of the selector picks one byte of the result from high:low.
inline uint32_t __byte_perm(uint32_t low, uint32_t high, uint32_t selector) {
  const uint64_t bytes = uint64_t{high} << 32 | low;
  uint32_t result = 0;
  for (int i = 0; i < 4; ++i) result |= (bytes >> 8 * (selector >> 4 * i & 7) & 0xff) << 8 * i;
  return result;
}

inline uint32_t __float_as_uint(float value) { return std::bit_cast<uint32_t>(value); }
inline float __uint_as_float(uint32_t bits) { return std::bit_cast<float>(bits); }
inline int atomicAdd(int* address, int value) {  // threads take turns only where they wait
  *address += value;
  return *address - value;
}

inline float rsqrtf(float value) { return 1 / sqrtf(value); }

// These take one type, where CUDA's would quietly turn a negative int into an unsigned.
using std::max;
using std::min;
