// The layout of the KV cache: [blocks][K, V][kv_heads][page]. Both kinds of page are laid out as
// a tile reads them, with the axis that is summed over outermost:
//
//   K: [head_size / kDepth][kBlockTokens][kDepth]
//   V: [kBlockTokens / kDepth][head_size][kDepth]
//
// A cache of latents has only the first kind. Its values are the last channels of its keys.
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
        kind_(cache.kv_heads * size()),
        block_(cache.kinds * kind_),
        first_(static_cast<Stored*>(cache.data) + kv_head * size()) {}

  int64_t size() const { return kBlockTokens * head_size_; }
  Stored* Keys(int64_t block) const { return first_ + block * block_; }
  Stored* Values(int64_t block) const { return Keys(block) + kind_; }

  static int64_t KeyIndex(uint64_t token, uint64_t channel) {
    return (channel / kDepth * kBlockTokens + token) * kDepth + channel % kDepth;
  }
  static int64_t ValueIndex(uint64_t token, uint64_t channel, int64_t size) {
    return (token / kDepth * size + channel) * kDepth + token % kDepth;
  }

 private:
  int64_t head_size_, kind_, block_;
  Stored* first_;
};

}  // namespace ftops
