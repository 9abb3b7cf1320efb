#include "pool.h"

#include <chrono>
#include <utility>

#include "linux.h"
#include "tile.h"

namespace ftops {
namespace {

// For the last tasks of a job, since waking a thread takes about as long.
constexpr std::chrono::microseconds kSpin(200);
// Long enough to bridge the small ops between two products.
constexpr std::chrono::microseconds kSmallOp(20);
// Long enough to bridge the Python between two passes, which runs from cold caches.
constexpr std::chrono::milliseconds kIdle(1);
// Long enough to bridge a token's trip through the other stages and the coordinator.
constexpr std::chrono::milliseconds kAwake(50);
// What an idle helper fetches at most, which is half of a small second cache, and at a time.
constexpr int64_t kMostAhead = 256 << 10, kAheadStep = 1 << 10;
// The start of the caller's share, which arrives while it prepares the inputs.
constexpr int kCallerAhead = 4 << 10;
constexpr size_t kPageBytes = 4 << 10, kMostUnwritten = 256;

template <class Condition, class Relax>
bool SpinFor(Condition condition, Relax relax, std::chrono::microseconds limit) {
  if (condition()) return true;
  const auto deadline = std::chrono::steady_clock::now() + limit;
  while (std::chrono::steady_clock::now() < deadline) {
    relax();
    if (condition()) return true;
  }
  return false;
}

}  // namespace

template <class Condition>
void Pool::Sleepers::WaitFor(Condition condition) {
  std::unique_lock lock(mutex_);
  ++count_;
  woken_.wait(lock, condition);
  --count_;
}

void Pool::Sleepers::Wake() {
  if (count_ == 0) return;
  // Whoever saw the condition fail holds the mutex until it is asleep.
  mutex_.lock();
  mutex_.unlock();
  woken_.notify_all();
}

Pool::Pool(int threads, std::vector<int> cores) : cores_(std::move(cores)), shares_(threads) {
  for (int thread = 1; thread < threads; ++thread)
    helpers_.emplace_back(&Pool::Serve, this, thread);
  for (int thread = 0; thread < std::min<int>(threads, cores_.size()); ++thread)
    keepers_.emplace_back(&Pool::KeepAwake, this, thread);
}

Pool::~Pool() {
  stopping_ = true;
  idle_helpers_.Wake();
  idle_keepers_.Wake();
  for (std::thread& helper : helpers_) helper.join();
  for (std::thread& keeper : keepers_) keeper.join();
}

void Pool::Run(int64_t tasks, const void* context, Call call) {
  Pin(0);
  ++uses_;
  idle_keepers_.Wake();
  if (tasks <= 1 || helpers_.empty()) {
    for (int64_t task = 0; task < tasks; ++task) call(context, task);
    return;
  }
  const std::lock_guard lock(one_job_);
  context_ = context;
  call_ = call;
  unfinished_.store(tasks, std::memory_order_relaxed);
  const int64_t threads = shares_.size();
  for (int64_t thread = 0; thread < threads; ++thread) {
    const uint64_t first = CeilDiv(tasks * thread, threads);
    const uint64_t end = CeilDiv(tasks * (thread + 1), threads);
    shares_[thread].range.store(end << 32 | first, std::memory_order_release);
  }
  ++jobs_;
  idle_helpers_.Wake();
  Work(0);
  const auto finished = [&] { return unfinished_ == 0; };
  if (!SpinFor(finished, Pause, kSpin)) waiting_caller_.WaitFor(finished);
}

void Pool::WillRead(std::span<const char> bytes) {
  Unroll<kCallerAhead / 64>([&](int i) { PrefetchNear(bytes.data() + 64 * i); });
  if (helpers_.empty()) return;
  const std::lock_guard lock(one_job_);
  if (latest_follower_) *latest_follower_ = bytes;
  latest_follower_ = &followers_[bytes.data()];
  expected_.store(latest_follower_->data(), std::memory_order_relaxed);
  expected_bytes_.store(latest_follower_->size(), std::memory_order_relaxed);
}

void Pool::MayWrite(std::span<char> bytes) {
  if (helpers_.empty()) return;
  const std::lock_guard lock(unwritten_mutex_);
  if (unwritten_.size() < kMostUnwritten) unwritten_.push_back(bytes);
}

char* Pool::TakeUnwrittenPage() {
  const std::lock_guard lock(unwritten_mutex_);
  if (unwritten_.empty()) return nullptr;
  const std::span<char> bytes = unwritten_.back();
  unwritten_.pop_back();
  if (bytes.size() > kPageBytes) unwritten_.push_back(bytes.subspan(kPageBytes));
  return bytes.data();
}

void Pool::Serve(int thread) {
  Pin(thread);
  const char* expected = nullptr;
  int64_t fetched = 0;
  for (uint64_t seen = 0; !stopping_;) {
    const auto called = [&] { return jobs_ != seen || stopping_; };
    if (expected != expected_) {
      expected = expected_;
      fetched = 0;
    }
    const int64_t share = expected_bytes_ / threads();
    for (; fetched < std::min(share, kMostAhead) && !called(); fetched += kAheadStep) {
      Unroll<kAheadStep / 64>(
          [&](int i) { Prefetch(expected + thread * share + fetched + 64 * i); });
    }
    // An idle helper yields, because any other thread has a better use for its core.
    SpinFor(called, std::this_thread::yield, kSmallOp);
    for (char* page; !called() && (page = TakeUnwrittenPage());) Populate(page);
    if (!SpinFor(called, std::this_thread::yield, kIdle)) idle_helpers_.WaitFor(called);
    seen = jobs_;
    Work(thread);
  }
}

// The job is read only after one of its tasks has been claimed, and it cannot end before that
// task is counted. So a helper that comes late finds nothing to claim, or joins the next job.
void Pool::Work(int thread) {
  int64_t done = 0;
  for (size_t i = 0; i < shares_.size(); ++i) {
    std::atomic<uint64_t>& share = shares_[(thread + i) % shares_.size()].range;
    const auto has_task = [](uint64_t range) { return uint32_t(range) < range >> 32; };
    while (has_task(share.load(std::memory_order_relaxed))) {
      const uint64_t range = share.fetch_add(1, std::memory_order_acquire);
      if (!has_task(range)) break;
      call_(context_, uint32_t(range));
      ++done;
    }
  }
  if (done > 0 && (unfinished_ -= done) == 0) waiting_caller_.Wake();
}

// A core that halts between two steps is slow to wake, and a hypervisor may then put it on the
// same host CPU as the core that woke it. So a thread of the lowest priority keeps each pinned core
// busy until no kernel has run for a while.
void Pool::KeepAwake(int thread) {
  Pin(thread);
  if (!RunOnlyWhenIdle()) return;
  for (uint64_t seen = 0; !stopping_;) {
    const auto used = [&] { return uses_ != seen || stopping_; };
    if (!used()) idle_keepers_.WaitFor(used);
    seen = uses_;
    SpinFor([&] { return stopping_.load(); }, std::this_thread::yield, kAwake);
  }
}

void Pool::Pin(int thread) const {
  thread_local int pinned_to = -1;
  if (cores_.empty()) return;
  const int core = cores_[thread % cores_.size()];
  if (std::exchange(pinned_to, core) != core) PinThisThread(core);
}

}  // namespace ftops
