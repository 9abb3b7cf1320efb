// The instructions that CUDA C++ has no words for. All inline PTX is here, and this is the only
// one of the kernels' files that the tests' emulator replaces.

#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <cuda_runtime.h>

#include <cstdint>
#include <type_traits>

namespace ftops::cuda {

using Half = __half;
using BFloat16 = __nv_bfloat16;

// The block's shared memory, whose size is set at launch.
template <class T>
__device__ __forceinline__ T* Shared() {
  extern __shared__ uint4 shared_memory[];
  return reinterpret_cast<T*>(shared_memory);
}

// Rounds two values to T, with the first in the low half of the word.
template <class T>
__device__ __forceinline__ uint32_t RoundPair(float low, float high) {
  uint32_t word;
  if constexpr (std::is_same_v<T, Half>) {
    asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(word) : "f"(high), "f"(low));
  } else {
    asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(word) : "f"(high), "f"(low));
  }
  return word;
}

// a * b + c on both halves of a word, with one rounding. Subnormal values count.
template <class T>
__device__ __forceinline__ uint32_t FmaPair(uint32_t a, uint32_t b, uint32_t c) {
  uint32_t word;
  if constexpr (std::is_same_v<T, Half>) {
    asm("fma.rn.f16x2 %0, %1, %2, %3;" : "=r"(word) : "r"(a), "r"(b), "r"(c));
  } else {
    asm("fma.rn.bf16x2 %0, %1, %2, %3;" : "=r"(word) : "r"(a), "r"(b), "r"(c));
  }
  return word;
}

// Loads 16 bytes that are read once and that no kernel is writing, leaving L1 to other data.
__device__ __forceinline__ uint4 LoadOnce(const void* global) {
  uint4 v;
  asm volatile("ld.global.nc.L1::no_allocate.L2::128B.v4.u32 {%0, %1, %2, %3}, [%4];"
               : "=r"(v.x), "=r"(v.y), "=r"(v.z), "=r"(v.w)
               : "l"(__cvta_generic_to_global(global)));
  return v;
}

__device__ __forceinline__ uint32_t SharedAddress(const void* shared) {
  return static_cast<uint32_t>(__cvta_generic_to_shared(shared));
}

// Starts to copy 16 bytes. If they are not `present`, it reads nothing and writes zeros.
__device__ __forceinline__ void StartCopy(void* shared, const void* global, bool present) {
  asm volatile("cp.async.cg.shared.global.L2::128B [%0], [%1], 16, %2;"
               :
               : "r"(SharedAddress(shared)), "l"(__cvta_generic_to_global(global)),
                 "r"(present ? 16 : 0)
               : "memory");
}

// Makes one group of the copies that this thread has started since the last group.
__device__ __forceinline__ void CommitCopies() {
  asm volatile("cp.async.commit_group;" ::: "memory");
}

// Waits for all of this thread's groups but the newest kPending. Others' copies need a barrier.
template <int kPending>
__device__ __forceinline__ void AwaitCopies() {
  asm volatile("cp.async.wait_group %0;" ::"n"(kPending) : "memory");
}

// Loads four 8×8 matrices of 16-bit values. Lane 8i + r points to row r of matrix i, and lane
// 4g + t receives in words[i] the elements (g, 2t) and (g, 2t + 1) of matrix i or its transpose.
template <bool kTranspose>
__device__ __forceinline__ void LoadMatrices(uint32_t (&words)[4], const void* shared) {
  if constexpr (kTranspose) {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(words[0]), "=r"(words[1]), "=r"(words[2]), "=r"(words[3])
                 : "r"(SharedAddress(shared))
                 : "memory");
  } else {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(words[0]), "=r"(words[1]), "=r"(words[2]), "=r"(words[3])
                 : "r"(SharedAddress(shared))
                 : "memory");
  }
}

// C[16, 8] += A[16, 16] · B[8, 16]ᵀ on the tensor cores. Lane 4g + t holds pairs of neighbours:
//   a[0] = A(g, 2t)       a[1] = A(g + 8, 2t)   a[2] = A(g, 2t + 8)   a[3] = A(g + 8, 2t + 8)
//   b0   = B(g, 2t)       b1   = B(g, 2t + 8)
//   c[0], c[1] = C(g, 2t)                       c[2], c[3] = C(g + 8, 2t)
template <class T>
__device__ __forceinline__ void Multiply(float (&c)[4], const uint32_t (&a)[4], uint32_t b0,
                                         uint32_t b1) {
  if constexpr (std::is_same_v<T, Half>) {
    asm volatile(
        "mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32 "
        "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
        : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])
        : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1));
  } else {
    asm volatile(
        "mma.sync.aligned.m16n8k16.row.col.f32.bf16.bf16.f32 "
        "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
        : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])
        : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1));
  }
}

}  // namespace ftops::cuda
