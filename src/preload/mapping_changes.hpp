// The program's changes to its mappings, as its keys have to follow them. Each function makes the
// real call through `call`, and returns its result; -1 is a failure.
#pragma once

#include <cstdint>
#include <functional>

#include "memory/key_table.hpp"

namespace softhca::preload::mapping_changes {

using Call = std::function<long()>;

long map(std::uint64_t address, std::uint64_t size, int protection, int flags, int fd,
         std::uint64_t offset, const Call& call);
long unmap(std::uint64_t address, std::uint64_t size, const Call& call);
long remap(std::uint64_t address, std::uint64_t old_size, std::uint64_t new_size, int flags,
           std::uint64_t target, const Call& call);
long advise(std::uint64_t address, std::uint64_t size, int advice, const Call& call);
/// `key` is a protection key, or -1.
long protect(std::uint64_t address, std::uint64_t size, int protection, int key, const Call& call);
long detach(std::uint64_t address, const Call& call);

/// For a call that may move the pages and cut off their end. It returns where they lie afterwards.
void relocate(memory::AddressRange range, const std::function<memory::AddressRange()>& call);
/// The heap has lost these pages, so a pointer there would crash. Keys keep the addresses, as if it
/// had not: MPICH's registration cache misses this, and uses them when the heap has grown again.
void trimmed(memory::AddressRange range);

/// Whether the program has ever tied memory to a protection key.
bool uses_protection_keys();

}  // namespace softhca::preload::mapping_changes
