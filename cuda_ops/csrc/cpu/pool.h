// The threads that share a kernel's tasks.
#pragma once

#include <algorithm>
#include <atomic>
#include <condition_variable>
#include <memory>
#include <mutex>
#include <span>
#include <thread>
#include <unordered_map>
#include <vector>

#include "types.h"

namespace ftops {

// Each thread starts on a contiguous share of the tasks and then helps with the others' shares.
// A job ends when its tasks are done, so a thread that is asleep or has lost its core before it
// took one delays nobody.
class Pool {
 public:
  // The caller is thread 0. Thread i is pinned to cores[i % cores.size()], if there are any.
  Pool(int threads, std::vector<int> cores);
  ~Pool();

  int64_t threads() const { return shares_.size(); }

  // Calls f(0) to f(tasks - 1), in any order and on any thread. f must not throw.
  template <class F>
  void Run(int64_t tasks, const F& f) {
    Run(tasks, &f, [](const void* f, int64_t task) { (*static_cast<const F*>(f))(task); });
  }

  // The same for rows of `width` values, in batches that are worth handing to another thread.
  template <class F>
  void RunRows(int64_t rows, int64_t width, const F& f) {
    const int64_t batch = CeilDiv(kBatchValues, std::max<int64_t>(width, 1));
    Run(CeilDiv(rows, batch), [&](int64_t task) {
      for (int64_t row = task * batch; row < std::min(rows, (task + 1) * batch); ++row) f(row);
    });
  }

  // Says that the coming job shares out these bytes. Whatever came after them the last time is then
  // fetched by idle helpers, since memory would rest during the small ops between two products.
  void WillRead(std::span<const char> bytes);

  // Says that a later step may be the first to write these bytes, so that idle helpers take the
  // page faults. In a virtual machine, those of a token's KV can take 4% of its time.
  void MayWrite(std::span<char> bytes);

 private:
  static constexpr int64_t kBatchValues = 16384;

  using Call = void (*)(const void* context, int64_t task);

  // The next task in the low half and the end in the high half, so one addition claims a task.
  struct alignas(64) Share {
    std::atomic<uint64_t> range = 0;
  };

  // A place to sleep until a condition on atomics holds. Waking nobody costs one load.
  class Sleepers {
   public:
    template <class Condition>
    void WaitFor(Condition condition);
    void Wake();

   private:
    std::atomic<int> count_ = 0;
    std::mutex mutex_;
    std::condition_variable woken_;
  };

  void Run(int64_t tasks, const void* context, Call call);
  void Serve(int thread);
  void Work(int thread);
  char* TakeUnwrittenPage();
  void KeepAwake(int thread);
  void Pin(int thread) const;

  const std::vector<int> cores_;
  std::vector<Share> shares_;
  std::mutex one_job_;
  Sleepers idle_helpers_, idle_keepers_, waiting_caller_;

  alignas(64) std::atomic<uint64_t> jobs_ = 0;
  std::atomic<bool> stopping_ = false;
  const void* context_ = nullptr;
  Call call_ = nullptr;
  alignas(64) std::atomic<int64_t> unfinished_ = 0;
  alignas(64) std::atomic<uint64_t> uses_ = 0;

  // These addresses only ever go into hints, so they may outlive their memory.
  std::unordered_map<const char*, std::span<const char>> followers_;
  std::span<const char>* latest_follower_ = nullptr;
  alignas(64) std::atomic<const char*> expected_ = nullptr;
  std::atomic<int64_t> expected_bytes_ = 0;
  alignas(64) std::mutex unwritten_mutex_;
  std::vector<std::span<char>> unwritten_;

  std::vector<std::thread> helpers_, keepers_;
};

// A buffer that a thread keeps from call to call. Get forgets what it held.
template <class T>
class Scratch {
 public:
  T* Get(int64_t count) {
    if (count > capacity_) {
      lines_.reset(new Line[CeilDiv(count * sizeof(T), sizeof(Line))]);
      capacity_ = count;
    }
    return reinterpret_cast<T*>(lines_.get());
  }

 private:
  struct alignas(64) Line {
    std::byte bytes[64];
  };
  std::unique_ptr<Line[]> lines_;
  int64_t capacity_ = 0;
};

}  // namespace ftops
