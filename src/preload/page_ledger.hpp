// Which pages of this process its regions and queues use, and which of them may be shared.
// Registering memory must not change how it behaves: when in doubt, pages stay as they are.
#pragma once

#include <map>

#include "preload/remapper.hpp"

namespace softhca::preload {

/// One object's use of whole pages.
struct PageHold {
  AddressRange pages;
  bool queue = false;
  bool writable = true;
  /// The pages are the ledger's own, and go with the hold.
  bool allocated = false;
  /// The part that peers may reach by pointer.
  AddressRange shared;
  /// When pages were remapped for it, and how long that took.
  Instant remapped_at{};
  Duration remap_time{};
};

class PageLedger {
 public:
  /// `memory_file` is /proc/self/mem.
  PageLedger(int shared_file, int memory_file, UniqueFd maps, bool may_remap_payload)
      : memory_file_(memory_file),
        map_(std::move(maps)),
        remapper_(shared_file, map_),
        may_remap_payload_(may_remap_payload) {}

  /// Refuses memory that hardware could not pin.
  Result<> check(AddressRange bytes, bool writable);
  Result<PageHold> hold_payload(AddressRange bytes, bool writable);
  /// Always shares.
  Result<PageHold> hold_queue(AddressRange bytes);
  /// Fresh shared pages, for a device that allocates its queues.
  Result<PageHold> allocate_queue(std::uint64_t size);
  /// For a region that is paged on demand: none of it is remapped from now on.
  PageHold hold_unpinned(AddressRange bytes);
  /// Once no peer uses the pages through this hold any more.
  void release(const PageHold& hold);

  /// Whether the kernel would treat some payload page of `range` otherwise than the program
  /// expects.
  bool has_remapped(AddressRange range);
  /// The same, roughly, and the only call that needs no lock.
  [[nodiscard]] bool may_have_remapped(AddressRange range) const {
    return range.overlaps({lowest_remapped_.load(), highest_remapped_.load()});
  }
  /// Makes those pages anonymous again. Regions must have stopped using them by pointer.
  void give_up(AddressRange range);

  AddressMap& map() { return map_; }
  Remapper& remapper() { return remapper_; }

 private:
  enum class State : std::uint8_t { untouched, shared, detached };

  struct Run {
    std::uint64_t end = 0;
    std::uint32_t holds = 0;
    std::uint32_t queue_holds = 0;
    State state = State::untouched;
  };
  using Runs = std::map<std::uint64_t, Run>;

  struct Piece {
    AddressRange range;
    bool shared;
  };

  Runs::iterator split_at(std::uint64_t address);
  template <class Visitor>
  void for_each_run(AddressRange range, Visitor visit);
  void tidy(AddressRange range);

  Result<std::vector<Area>> usable_areas(AddressRange bytes, bool writable);
  std::vector<Piece> sharable_pieces(const std::vector<Area>& areas, AddressRange whole_pages);
  bool worth_remapping(const std::vector<Piece>& pieces, Instant now);
  std::uint64_t share(AddressRange range, bool others_may_write);
  void note_waste(const PageHold& hold, Instant released_at);

  int memory_file_;
  AddressMap map_;
  Remapper remapper_;
  bool may_remap_payload_;
  Runs runs_;
  std::size_t remapped_holds_ = 0;
  std::atomic<std::uint64_t> lowest_remapped_{UINT64_MAX}, highest_remapped_{0};
  /// Remapping pauses while this lies far enough ahead.
  Instant waste_repaid_at_{};
};

}  // namespace softhca::preload
