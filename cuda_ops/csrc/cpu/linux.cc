#include "linux.h"

#include <sched.h>
#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <mutex>

#include "types.h"

namespace ftops {
namespace {

constexpr size_t kRegionBytes = 256 << 20;
constexpr int kPopulateWrite = 23;  // MADV_POPULATE_WRITE, which glibc names only from 2.35

char* Map(size_t bytes, int advice) {
  const int flags = MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE;
  void* pages = mmap(nullptr, bytes, PROT_READ | PROT_WRITE, flags, -1, 0);
  if (pages == MAP_FAILED) return nullptr;
  madvise(pages, bytes, advice);
  return static_cast<char*>(pages);
}

}  // namespace

void PinThisThread(int core) {
  cpu_set_t set;
  CPU_ZERO(&set);
  CPU_SET(core, &set);
  sched_setaffinity(0, sizeof set, &set);
}

bool RunOnlyWhenIdle() {
  const sched_param priority = {};
  return sched_setscheduler(0, SCHED_IDLE, &priority) == 0;
}

void* MapSmallPages(size_t bytes) { return Map(bytes, MADV_NOHUGEPAGE); }

void* MapHugePages(size_t bytes) {
  static std::mutex mutex;
  static char* next = nullptr;
  static size_t left = 0;

  bytes = RoundUp(bytes, getpagesize());
  const std::lock_guard lock(mutex);
  if (bytes > left) {
    const size_t size = std::max(bytes, kRegionBytes);
    char* region = Map(size, MADV_HUGEPAGE);
    if (!region) return nullptr;
    if (left > 0) munmap(next, left);
    next = region;
    left = size;
  }
  left -= bytes;
  next += bytes;
  return next - bytes;
}

void Populate(char* address) {
  const uintptr_t into_page = reinterpret_cast<uintptr_t>(address) % getpagesize();
  madvise(address - into_page, 1, kPopulateWrite);
}

void Unmap(void* pages, size_t bytes) { munmap(pages, bytes); }

}  // namespace ftops
