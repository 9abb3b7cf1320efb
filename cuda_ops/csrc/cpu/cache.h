// The layout of the KV cache: [blocks][K, V][kv_heads][page]. Both kinds of page are laid out as
// a tile reads them, with the axis that is summed over outermost:
//
//   K: [head_size / kDepth][kBlockTokens][kDepth]
//   V: [kBlockTokens / kDepth][head_size][kDepth]
#pragma once

#include "kernels.h"
#include "tile.h"

namespace ftops {

// The pages of one KV head.
template <class Stored>
class Pages {
 public:
  static constexpr int kDepth = Product<Stored>::kDepth;

  Pages(const Cache& cache, int64_t kv_head)
      : head_size_(cache.head_size),
        half_block_(cache.kv_heads * size()),
        first_(static_cast<Stored*>(cache.data) + kv_head * size()) {}

  int64_t size() const { return kBlockTokens * head_size_; }
  Stored* Keys(int64_t block) const { return first_ + 2 * block * half_block_; }
  Stored* Values(int64_t block) const { return Keys(block) + half_block_; }

  int64_t ValueIndex(uint64_t token, uint64_t channel) const {
    return (token / kDepth * head_size_ + channel) * kDepth + token % kDepth;
  }

 private:
  int64_t head_size_, half_block_;
  Stored* first_;
};

}  // namespace ftops
