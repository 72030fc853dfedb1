// The library's own heap, behind its operator new. Hooks run inside the program's allocator, so the
// library never calls malloc.
#pragma once

namespace softhca::preload {

/// Another thread may have been allocating, so the child of a fork gives up what was free.
void reset_heap_in_child();

}  // namespace softhca::preload
