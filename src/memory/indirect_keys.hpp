// Keys whose bytes are those of other keys: a list of parts, which may repeat as a pattern.
#pragma once

#include <span>

#include "memory/key_table.hpp"

namespace softhca::memory {

/// How many indirect keys may lie between a request and its region.
inline constexpr unsigned max_indirection = 4;
inline constexpr std::uint32_t max_key_parts = 512;

/// What a request changes in an indirect key. Its parts are the request's SGEs.
struct KeyChange {
  /// Its index names the key; its tag is the new one.
  Lkey key;
  bool sets_access, sets_iova, sets_length, sets_parts;
  Access access;
  std::uint32_t rounds;
  std::uint64_t iova, length;
  std::array<std::uint16_t, 64> strides;
};

/// While nobody uses the key. The parts fit its layout, and their `start` is filled in here.
void set_parts(KeyTable& keys, std::uint32_t index, std::span<const KeyPart> parts,
               std::uint32_t rounds);

/// Consecutive bytes of a region, or of the null key.
struct Run {
  const KeyEntry* key;
  std::uint64_t iova;
  std::uint64_t length;
};

/// Where the bytes of an indirect key lead, from `iova` on. They must have been checked.
Run first_run(const KeyEntry& indirect, std::uint64_t iova);

}  // namespace softhca::memory
