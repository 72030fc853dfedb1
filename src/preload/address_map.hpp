// What the kernel says of this process's memory.
#pragma once

#include <functional>
#include <vector>

#include "base/system.hpp"
#include "memory/key_table.hpp"

namespace softhca::preload {

using memory::AddressRange;

/// A mapping, or the part of one that was asked about.
struct Area {
  AddressRange range;
  int protection = 0;
  bool shared = false;
  bool main_stack = false;
  std::uint64_t offset = 0;
  /// Both 0 for anonymous memory.
  std::uint64_t device = 0, inode = 0;

  [[nodiscard]] bool private_anonymous() const { return !shared && inode == 0; }
};

class AddressMap {
 public:
  /// `maps` is /proc/self/maps.
  explicit AddressMap(UniqueFd maps) : maps_(std::move(maps)) {}

  /// In order, and cut to `range`.
  std::vector<Area> areas_in(AddressRange range);
  /// Whether the mapping at `address` looks like a thread's stack.
  bool above_a_guard(std::uint64_t address);

 private:
  bool query(AddressRange range, std::vector<Area>& areas);
  void parse(AddressRange range, std::vector<Area>& areas);

  UniqueFd maps_;
  bool can_query_ = true;
};

/// Visits the runs of a private mapping's pages that have ever been touched, or all if that is
/// hidden.
void for_each_touched(AddressRange range, const std::function<void(AddressRange)>& visit);

bool never_touched(AddressRange range);

bool single_threaded();
bool other_threads_asleep();
/// Whether the program has locked pages, or the kernel holds some for I/O.
bool has_pinned_pages();

}  // namespace softhca::preload
