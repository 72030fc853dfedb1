// Lets a program that does nothing but poll an extended CQ notice that the daemon has ended.
#pragma once

#include <cstdint>

namespace softhca::preload {

// `cq` is the address of a CQ whose provider has extended ones, and so room for their calls in all.

/// While it is being created. The provider fills the calls in afterwards, if it is extended.
void clear_polls_of(std::uint64_t cq);
/// Whenever it gets a source of completions.
void watch_polls_of(std::uint64_t cq);

}  // namespace softhca::preload
