// From a region's addresses to the pages that they stand for now.
#pragma once

#include "memory/payload.hpp"

namespace softhca::memory {

/// A run of bytes that are all reached in the same way.
struct Piece {
  /// The rest means something only if this is `yes`.
  Reached state = Reached::yes;
  std::size_t length;
  /// Null if they take a system call.
  std::byte* pointer = nullptr;
  /// The pointer leads into a file; see bus_errors.hpp.
  bool may_fault = false;
  /// Somebody may reach them by system call, so their transfers are announced.
  bool exposed = false;
  Space* space = nullptr;
  /// In that space; 0 if only a file has them.
  std::uint64_t address = 0;
  ObjectId object{};
  std::uint64_t offset = 0;
  /// All of this holds while the region's extents have this version.
  const KeyEntry* region = nullptr;
  std::uint32_t version = 0;

  /// By system call, from its byte `start` on.
  [[nodiscard]] Reached move(Direction direction, std::size_t start, LocalBytes local,
                             const Transfer& transfer) const;
};

/// The first piece of an extent, from its byte `start` on.
Piece piece_of(const Extent& extent, std::size_t start);

}  // namespace softhca::memory
