// Address ranges that may overlap, and finding those that touch another.
#pragma once

#include <bit>
#include <map>

#include "memory/key_table.hpp"

namespace softhca::memory {

/// Ranges are kept by the magnitude of their size, so a huge one does not lengthen every search.
template <class Owner>
class RangeIndex {
  struct Entry {
    std::uint64_t end;
    Owner* owner;
  };
  using Ranges = std::multimap<std::uint64_t, Entry>;

 public:
  using Place = typename Ranges::iterator;

  /// Not an empty range.
  Place add(AddressRange range, Owner& owner) {
    return by_size_[std::bit_width(range.size() - 1)].emplace(range.begin,
                                                              Entry{range.end, &owner});
  }
  void remove(Place place) {
    by_size_[std::bit_width(place->second.end - place->first - 1)].erase(place);
  }

  /// The first owner of an overlapping range that `accept` takes; null if there is none.
  template <class Accept>
  Owner* find(AddressRange range, Accept accept) const {
    for (const auto& [magnitude, ranges] : by_size_) {
      const std::uint64_t reach = magnitude < 64 ? 1ULL << magnitude : UINT64_MAX;
      auto at = ranges.lower_bound(range.begin - std::min(range.begin, reach));
      for (; at != ranges.end() && at->first < range.end; ++at) {
        if (at->second.end > range.begin && accept(*at->second.owner)) return at->second.owner;
      }
    }
    return nullptr;
  }
  [[nodiscard]] Owner* find(AddressRange range) const {
    return find(range, [](const Owner& /*owner*/) { return true; });
  }

 private:
  std::map<std::uint64_t, Ranges> by_size_;
};

}  // namespace softhca::memory
