// The calls that only Linux has.
#pragma once

#include <cstddef>

namespace ftops {

// Does nothing if the core is not this process's to use.
void PinThisThread(int core);

// Has this thread run only on a core that no other wants. False if the system refuses.
bool RunOnlyWhenIdle();

// Zeroed pages that take up memory only once they are touched. Null if there is no room.
void* MapSmallPages(size_t bytes);

// The same in huge pages, which spare a pass over the weights most of its TLB misses.
// Consecutive calls get consecutive addresses, so small matrices share a huge page.
void* MapHugePages(size_t bytes);

// Gives memory to the page at `address`, as a write would. It changes no byte, and does nothing if
// the page is gone or Linux is older than 5.14.
void Populate(char* address);

void Unmap(void* pages, size_t bytes);

}  // namespace ftops
