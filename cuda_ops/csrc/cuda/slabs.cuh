// From a slab of codes.cuh's matrix to the tensor cores' operands.
//
// Weights are worked out in registers, two at a time and in the type of x, so their cost does not
// grow with the tokens. An H100's memory leaves time for six instructions for each 4-bit weight,
// and these take about three.

#pragma once

#include "codes.cuh"
#include "pieces.cuh"

namespace ftops::cuda {

// One warp's way through a panel. A slab comes by way of a stage in shared memory.
template <class T, class Codes>
class SlabReader {
 public:
  using Matrix = Quantised;
  static constexpr int kInputs = kSlab, kLaneRun = kRun;

  __host__ __device__ static int StagePieces(const Quantised& matrix) {
    return kCodePieces + matrix.header_pieces;
  }

  __device__ __forceinline__ SlabReader(const Quantised& matrix, const Work& work, int panel)
      : matrix_(matrix),
        codes_(matrix.CodesOf<kBits>(work.StackPanel(panel), 0) + threadIdx.x % kWarp),
        headers_(matrix.HeaderOf(work.StackPanel(panel), 0)),
        decode_(matrix, Zero(matrix)) {}

  // The copies join the thread's next group.
  __device__ __forceinline__ void Start(uint4* stage, unsigned slab) const {
    if (slab >= matrix_.slabs) return;
    const int lane = threadIdx.x % kWarp;
#pragma unroll
    for (int i = 0; i < kCodePieces; i += kWarp) {
      StartCopy(stage + i + lane, codes_ + slab * kCodePieces + i, true);
    }
    const uint4* header = headers_ + slab / 2 * matrix_.header_pieces;
#pragma unroll 1
    for (int i = lane; i < matrix_.header_pieces; i += kWarp) {
      StartCopy(stage + kCodePieces + i, header + i, true);
    }
  }

  // Moves a slab to the registers, once the warp's copies are in. The stage is then free.
  // The slab must exist, so no tiling that rounds their number up can use this.
  __device__ __forceinline__ void Take(const uint4* stage, int slab) {
#pragma unroll
    for (int i = 0; i < kBits; ++i) {
      const uint4 words = stage[i * kWarp + threadIdx.x % kWarp];
#pragma unroll
      for (int row = 0; row < 4; ++row) shares_[row].words[i] = Word(words, row);
    }
    const int k = slab * kSlab + threadIdx.x % 4 * kRun;
    ReadLines(lines_[0], stage + kCodePieces, k);
#pragma unroll
    for (int row = 0; row < 4; ++row) lines_[1][row] = lines_[0][row];
    if (1 << matrix_.group_shift == kShortestGroup) {
      ReadLines(lines_[1], stage + kCodePieces, k + kShortestGroup);
    }
    __syncwarp();
  }

  // Multiply's A for one half of the panel, from this pair of the lane's inputs and the next.
  __device__ __forceinline__ void Operand(uint32_t (&a)[4], int half, int pair) const {
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const int row = 2 * half + i % 2;
      const RoundedLine line = lines_[2 * pair / kShortestGroup][row];
      a[i] = FmaPair<T>(decode_(shares_[row], pair + i / 2), line.step, line.shift);
    }
  }

 private:
  static constexpr int kBits = Codes::kBits, kCodePieces = kBits * kWarp;

  // w = step * T[code] + shift. Each is a T, in both halves of its word.
  struct RoundedLine {
    uint32_t step, shift;
  };

  // Counted from the middle of their range, codes magnify the rounding of a step least.
  __device__ static int Zero(const Quantised& matrix) {
    return Codes::kValues == Values::kIntegers ? 1 << (kBits - 1) : matrix.zero;
  }

  __device__ __forceinline__ void ReadLines(RoundedLine (&rounded)[4], const uint4* header,
                                            int k) const {
    Line lines[4];
    matrix_.ReadLines(lines, header, threadIdx.x % kWarp / 4 * 4, k);
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const float step = lines[i].step * decode_.kUnit;
      const float shift = step * (Zero(matrix_) - matrix_.zero) - lines[i].depth;
      rounded[i] = {RoundPair<T>(step, step), RoundPair<T>(shift, shift)};
    }
  }

  const Quantised& matrix_;
  const uint4 *const codes_, *const headers_;
  const Decoder<T, kBits, Codes::kValues> decode_;
  Share<kBits> shares_[4];
  RoundedLine lines_[2][4];  // for each half of the lane's run
};

}  // namespace ftops::cuda
