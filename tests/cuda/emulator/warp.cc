// The operations that a warp's 32 lanes perform together.

#include <array>

#include "hardware.cuh"

namespace emulator {

void ExchangeLanes(void* const exchanges[32]) {
  for (int lane = 0; lane < 32; ++lane) {
    Exchange& own = *static_cast<Exchange*>(exchanges[lane]);
    own.received = static_cast<Exchange*>(exchanges[own.source])->given;
  }
}

void LoadMatrices(void* const loads[32]) {
  std::array<uint16_t, 8> matrices[4][8];
  for (int lane = 0; lane < 32; ++lane) {
    const uint4 row = static_cast<MatrixLoad*>(loads[lane])->row;
    matrices[lane / 8][lane % 8] = std::bit_cast<std::array<uint16_t, 8>>(row);
  }
  for (int lane = 0; lane < 32; ++lane) {
    const MatrixLoad& load = *static_cast<MatrixLoad*>(loads[lane]);
    for (int i = 0; i < 4; ++i) {
      const auto element = [&](int row, int column) -> uint32_t {
        return load.transpose ? matrices[i][column][row] : matrices[i][row][column];
      };
      load.words[i] = element(lane / 4, lane % 4 * 2) | element(lane / 4, lane % 4 * 2 + 1) << 16;
    }
  }
}

// mma.m16n8k16, with A as [m, k] and B as [k, n].
void Multiply(void* const products[32]) {
  static const auto halves = [] {
    std::array<float, 1 << 16> table;
    for (int i = 0; i < 1 << 16; ++i) table[i] = std::bit_cast<ftops::cuda::Half>(uint16_t(i));
    return table;
  }();
  float a[16][16], b[16][8], c[16][8] = {};
  for (int lane = 0; lane < 32; ++lane) {
    const Product& own = *static_cast<Product*>(products[lane]);
    const auto value = [&](const uint32_t* words, int i) {
      const uint32_t bits = words[i / 2] >> i % 2 * 16 & 0xffff;
      return own.half ? halves[bits] : __uint_as_float(bits << 16);
    };
    const int group = lane / 4, column = lane % 4 * 2;
    for (int i = 0; i < 8; ++i)
      a[group + (i & 2) * 4][column + (i & 1) + (i & 4) * 2] = value(own.a, i);
    for (int i = 0; i < 4; ++i) b[column + (i & 1) + (i & 2) * 4][group] = value(own.b, i);
  }
  for (int m = 0; m < 16; ++m) {
    for (int k = 0; k < 16; ++k) {
      for (int n = 0; n < 8; ++n) c[m][n] += a[m][k] * b[k][n];
    }
  }
  for (int lane = 0; lane < 32; ++lane) {
    float* own = static_cast<Product*>(products[lane])->c;
    for (int i = 0; i < 4; ++i) own[i] += c[lane / 4 + (i & 2) * 4][lane % 4 * 2 + (i & 1)];
  }
}

}  // namespace emulator
