// What the kernel says of this process's memory.
#pragma once

#include <atomic>
#include <functional>
#include <string>
#include <vector>

#include "base/system.hpp"
#include "memory/key_table.hpp"

namespace softhca::memory {

/// A mapping, or the part of one that was asked about.
struct Area {
  AddressRange range;
  int protection = 0;
  bool shared = false;
  std::uint64_t offset = 0;
  /// Both 0 for anonymous memory.
  std::uint64_t device = 0, inode = 0;
  /// For a file: its path, with " (deleted)" if that no longer leads to it.
  std::string name;
};

inline AddressRange pages_around(AddressRange bytes) {
  return {page_floor(bytes.begin), page_ceil(bytes.end)};
}
inline constexpr AddressRange all_addresses{0, 1ULL << 57};

/// Thread-safe.
class AddressMap {
 public:
  /// `maps` is /proc/self/maps.
  explicit AddressMap(UniqueFd maps) : maps_(std::move(maps)) {}

  /// In order, and cut to `range`.
  std::vector<Area> areas_in(AddressRange range);
  /// Refuses memory that an adapter could not pin. `memory_file` is /proc/self/mem.
  Result<std::vector<Area>> pinnable_areas(AddressRange bytes, bool writable, int memory_file);

  [[nodiscard]] UniqueFd& descriptor() { return maps_; }

 private:
  bool query(AddressRange range, std::vector<Area>& areas);
  bool uses_a_gpu();
  void parse(AddressRange range, std::vector<Area>& areas);

  UniqueFd maps_;
  std::atomic<bool> can_query_ = true;
};

/// Visits the runs of a private mapping's pages that have ever been touched, or all if that is
/// hidden.
void for_each_touched(AddressRange range, const std::function<void(AddressRange)>& visit);

}  // namespace softhca::memory
