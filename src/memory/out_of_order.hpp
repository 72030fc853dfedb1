// Placing the bytes of a write in an order that no program may rely on.
#pragma once

#include "base/chance.hpp"
#include "memory/payload.hpp"

namespace softhca::memory {

/// The last word first; then, after a pause in which a watcher can see it, the rest in shuffled
/// pieces. `to` is one extent.
Copied copy_out_of_order(const Payload& to, const Payload& from, Chance chance);

}  // namespace softhca::memory
