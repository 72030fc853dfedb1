// The library's own heap, behind its operator new. Hooks run inside the program's allocator, and
// while the pages of its heap are being remapped, so the library never calls malloc.
#pragma once

#include <mutex>

namespace softhca::preload {

/// Held across fork.
std::mutex& heap_mutex();

}  // namespace softhca::preload
