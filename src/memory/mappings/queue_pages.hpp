// Sharing the pages of this process's queues and doorbell records, so that peers reach them by
// pointer. These pages hold nothing else, and are private again before the provider frees them.
// A child does not inherit them, however it is made, and so can never write to its parent's queues.
#pragma once

#include <map>
#include <set>

#include "base/fork_safe_list.hpp"
#include "memory/mappings/address_map.hpp"
#include "memory/space.hpp"

namespace softhca::memory {

/// For one thread at a time.
class QueuePages {
 public:
  QueuePages(const SpaceHandles& own, AddressMap& map) : own_(own), map_(map) {}

  /// What to release.
  struct Held {
    AddressRange pages;
    bool shared = true;
  };

  /// Moves the pages around `bytes` into the shared file, unless they are there.
  Result<Held> hold(AddressRange bytes);
  // The same for what a program's own allocator may have made. If the pages may hold other data
  // too, or cannot be shared, they stay as they are.
  /// `fresh`: the provider's own rings have nothing but zeroes behind them on their last page.
  Result<Held> hold_entries(AddressRange bytes, bool fresh);
  Result<Held> hold_record(AddressRange bytes);
  /// For bytes that are known to lie among other data.
  Result<Held> leave_unshared(AddressRange bytes);
  /// From now on a record may lie among other data even if it is the first thing on its page.
  static void expect_foreign_records() { foreign_records.store(true); }

  void hold_again(Held held);
  /// Fresh pages, for a device that allocates its queues.
  Result<AddressRange> allocate(std::uint64_t size);
  /// Once no peer uses the pages through this hold any more. Without `keep_contents` they are
  /// zero afterwards, which suits a provider that is about to free them.
  void release(Held held, bool keep_contents = false);

  /// Maps held pages a second time, in the place of what is at `view`.
  Result<> map_view(AddressRange view, std::uint64_t offset);
  /// The provider has done so.
  void note_view(AddressRange view, std::uint64_t offset);

  /// Gives the child of a fork private pages where its parent has queues, so that its provider can
  /// still walk and free them. They show `file`, the parent's, until they are written.
  void fill_gaps_in_child(int file) const;

 private:
  struct Gap {
    AddressRange range;
    std::uint64_t offset;
  };
  using Gaps = ForkSafeList<Gap>;

  struct Run {
    std::uint64_t end;
    std::uint32_t holds;
    /// The pages are ours, and go with the last hold.
    bool allocated;
    Gaps::Node* gap;
  };

  /// Each costs its process two of the 65,530 mappings that Linux allows by default.
  static constexpr std::int64_t most_mappings = 8192;
  static inline constinit std::atomic<bool> foreign_records{false};

  /// Null if no run overlaps these pages.
  std::pair<const std::uint64_t, Run>* run_at(AddressRange pages);
  /// How many mappings a run adds to those of its neighbours, which it joins: 1, 0 or -1.
  int mappings_for(AddressRange pages);
  Result<> map_shared(AddressRange range, std::uint64_t offset) const;
  Result<> share(AddressRange pages);
  void make_private(AddressRange pages, bool keep_contents) const;

  const SpaceHandles& own_;
  AddressMap& map_;
  std::map<std::uint64_t, Run> runs_;
  std::int64_t mappings_ = 0;
  /// By their first byte.
  std::multiset<std::uint64_t> unshared_;
  /// By offset.
  std::multimap<std::uint64_t, Gaps::Node*> views_;
  Gaps gaps_;
};

}  // namespace softhca::memory
