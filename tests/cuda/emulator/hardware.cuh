// The meaning of the kernels' inline PTX, as the PTX manual gives it.

#pragma once

#include <cuda_runtime.h>

#include <type_traits>

namespace emulator {

void* SharedMemory();

// Of weights, keys and values, which the fast kernels read with LoadOnce and StartCopy.
extern "C" __attribute__((visibility("default"))) uint64_t bytes_streamed;

void StartCopy(uint4* shared, uint4 value);
void CommitCopies();
void AwaitCopies(int pending);

struct MatrixLoad {
  uint4 row;
  uint32_t* words;
  bool transpose;
};
void LoadMatrices(void* const loads[32]);

struct Product {
  const uint32_t* a;
  uint32_t b[2];
  float* c;
  bool half;
};
void Multiply(void* const products[32]);

}  // namespace emulator

namespace ftops::cuda {

#ifdef __aarch64__
using Half = __fp16;
#else
using Half = _Float16;
#endif

struct BFloat16 {
  uint16_t bits;

  BFloat16() = default;
  explicit BFloat16(float value) {
    const uint32_t wide = __float_as_uint(value);
    bits = value != value ? 0x7fff : (wide + 0x7fff + (wide >> 16 & 1)) >> 16;  // ties to even
  }
  explicit operator float() const { return __uint_as_float(uint32_t{bits} << 16); }
};

template <class T>
T* Shared() {
  return static_cast<T*>(emulator::SharedMemory());
}

template <class T>
uint32_t RoundPair(float low, float high) {
  return std::bit_cast<uint16_t>(T(low)) | uint32_t{std::bit_cast<uint16_t>(T(high))} << 16;
}

template <class T>
uint32_t FmaPair(uint32_t a, uint32_t b, uint32_t c) {
  const auto half = [](uint32_t word, int i) {
    return float(std::bit_cast<T>(uint16_t(word >> 16 * i)));
  };
  return RoundPair<T>(fmaf(half(a, 0), half(b, 0), half(c, 0)),
                      fmaf(half(a, 1), half(b, 1), half(c, 1)));
}

// Memory is touched here, where the sanitizers check bounds and alignment, not in the scheduler.
inline uint4 LoadOnce(const void* global) {
  emulator::bytes_streamed += sizeof(uint4);
  return *static_cast<const uint4*>(global);
}

// Until the copy is awaited its target holds NaN, which fails both a reader that does not wait
// and one that had not finished with what was there.
inline void StartCopy(void* shared, const void* global, bool present) {
  *static_cast<uint4*>(shared) = {~0u, ~0u, ~0u, ~0u};
  emulator::StartCopy(static_cast<uint4*>(shared), present ? LoadOnce(global) : uint4{});
}

using emulator::CommitCopies;

template <int kPending>
void AwaitCopies() {
  emulator::AwaitCopies(kPending);
}

template <bool kTranspose>
void LoadMatrices(uint32_t (&words)[4], const void* shared) {
  emulator::MatrixLoad load{*static_cast<const uint4*>(shared), words, kTranspose};
  emulator::AsWarp(emulator::LoadMatrices, &load);
}

template <class T>
void Multiply(float (&c)[4], const uint32_t (&a)[4], uint32_t b0, uint32_t b1) {
  emulator::Product product{a, {b0, b1}, c, std::is_same_v<T, Half>};
  emulator::AsWarp(emulator::Multiply, &product);
}

}  // namespace ftops::cuda
