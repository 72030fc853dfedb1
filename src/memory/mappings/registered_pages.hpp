// Making this process's keys follow their pages, as pinning would, while the program changes its
// mappings. Nothing here replaces a page that the program can still reach: it only keeps those
// that the program is about to discard.
//
// A change has three steps: `freeze` or `set_aside`, the program's own call, and `thaw`. Executors
// find frozen pages busy, and come again.
#pragma once

#include <map>
#include <mutex>

#include "memory/mappings/address_map.hpp"
#include "memory/range_index.hpp"
#include "memory/spaces.hpp"

namespace softhca::memory {

/// Thread-safe. No lock is held across the program's call, which may well deregister.
class RegisteredPages {
 public:
  using Cause = reasons::StaleKey::Cause;
  /// Each may take one of the process's 65,530 mappings. Beyond this, discarded pages are lost.
  static constexpr std::size_t most_set_aside = 8192;

  struct Discard {
    Cause cause;
    /// Advice leaves shared pages alone, and stops at locked ones unless this is set.
    bool even_locked = false;
    /// A shared mapping may bring the very same pages back.
    bool maps_shared = false;
  };

  RegisteredPages(Spaces& spaces, AddressMap& map) : spaces_(spaces), map_(map) {}

  /// Before the program has the key. `files` has an entry for each area.
  void add(KeyEntry& key, std::span<const Area> areas, std::span<const FileId> files, bool writable,
           bool by_pointer);
  /// Once the key has died.
  void remove(KeyEntry& key);

  /// Whether a key has pages there. False in a signal handler that has interrupted this class.
  bool has_pages_in(AddressRange range);

  /// Returns once nobody uses the pages.
  void freeze(AddressRange range);
  /// Moves the pages that the call will discard elsewhere, and freezes those for which that fails.
  /// Returns the ranges whose keys are now stale.
  std::vector<AddressRange> set_aside(AddressRange range, Discard discard);
  /// The frozen pages of `range` now lie from `address` on, or nowhere if that is 0.
  void thaw(AddressRange range, std::uint64_t address);
  /// For pages that have gone already.
  void lose(AddressRange range);

  /// Before the range gets this protection.
  void protect(AddressRange range, int protection);

 private:
  struct Region {
    KeyEntry& key;
    bool writable;
    /// The shared file has a copy of it, at the offset that equals its address.
    std::vector<PageExtent> extents;
    std::vector<RangeIndex<Region>::Place> places;
  };
  class Lock;

  std::vector<Region*> regions_in(AddressRange range);
  template <class Change>
  void edit(Region& region, Change change);
  AddressRange freeze_locked(AddressRange range);
  void thaw_locked(AddressRange range, std::uint64_t address, std::optional<Cause> aside);
  AddressRange keep(const Area& area, Cause cause);
  std::uint64_t move_aside(AddressRange pages, bool shared);
  void unmap_unused(AddressRange aside);

  Spaces& spaces_;
  AddressMap& map_;
  std::mutex mutex_;
  std::map<const KeyEntry*, Region> regions_;
  std::atomic<bool> any_{false};
  /// By where their pages lie now.
  RangeIndex<Region> index_;
  std::size_t extents_aside_ = 0;
  std::uint64_t bytes_moved_aside_ = 0;
};

}  // namespace softhca::memory
