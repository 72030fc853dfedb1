// Memory to move: mappings, registered buffers, and patterns of which every byte is checked.
#pragma once

#include <gtest/gtest.h>
#include <sys/mman.h>

#include "programs/support/device.hpp"

namespace programs {

constexpr std::size_t KiB = 1024, MiB = KiB * KiB, GiB = KiB * MiB;
inline const std::size_t page = ::sysconf(_SC_PAGESIZE);

/// Writes the pattern of `seed`, from its byte `start` on. No byte of a pattern is zero.
void fill(Bytes bytes, std::size_t seed, std::size_t start = 0);
testing::AssertionResult holds(Bytes bytes, std::size_t seed, std::size_t start = 0);
testing::AssertionResult is_zero(Bytes bytes);

/// Where a one-sided operation aims.
struct Remote {
  std::uint64_t address = 0;
  std::uint32_t key = 0;

  Remote operator+(std::int64_t offset) const { return {address + offset, key}; }
};

ibv_sge segment_of(const ibv_mr& region, std::size_t offset, std::size_t length);
Remote remote_of(const ibv_mr& region);

/// Readable and writable pages.
class Mapping {
 public:
  explicit Mapping(std::size_t size, int flags = MAP_PRIVATE | MAP_ANONYMOUS, int file = -1);
  Mapping(const Mapping&) = delete;
  ~Mapping();

  std::uint8_t* data() const { return bytes_.data(); }
  std::size_t size() const { return bytes_.size(); }
  Bytes bytes(std::size_t offset = 0, std::size_t length = std::dynamic_extent) const {
    return bytes_.subspan(offset, length);
  }
  std::uint64_t& word(std::size_t offset = 0) const {
    return *reinterpret_cast<std::uint64_t*>(data() + offset);
  }

 private:
  Bytes bytes_;
};

/// Registered pages, all zero at first.
class Buffer : public Mapping {
 public:
  Buffer(const Device& device, std::size_t size, unsigned access = full_access)
      : Mapping(size), region(device.register_memory(bytes(), access)) {}

  ibv_sge segment(std::size_t offset, std::size_t length) const {
    return segment_of(*region, offset, length);
  }
  Remote remote(std::size_t offset = 0) const { return remote_of(*region) + offset; }

  /// Whether these bytes hold the pattern, and all others are still zero.
  testing::AssertionResult holds_only(std::size_t offset, std::size_t length,
                                      std::size_t seed) const;

  Owned<ibv_mr> region;
};

}  // namespace programs
