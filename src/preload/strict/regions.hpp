// This process's regions, and the memory that it has freed or unmapped under them.
#pragma once

#include <mutex>

#include "adapter/shared_fabric.hpp"
#include "memory/range_index.hpp"
#include "preload/strict/call_site.hpp"

namespace softhca::preload::strict {

using memory::AddressRange;

/// The bytes that a key and an address stand for.
struct Located {
  const memory::KeyEntry* region;
  Lkey lkey;
  /// In the region's owner.
  AddressRange range;
};

/// Empty unless the key is alive and covers them.
std::optional<Located> locate(const adapter::AdapterState& adapter, Lkey key, std::uint64_t address,
                              std::uint64_t length);
std::optional<Located> locate(const adapter::FabricState& fabric,
                              const adapter::AdapterState& adapter, Rkey key, std::uint64_t address,
                              std::uint64_t length);

/// In the table of any process.
std::optional<adapter::Loss> find_loss(const adapter::LossTable& table, std::uint8_t adapter,
                                       Lkey region, AddressRange range);

/// Thread-safe, with a lock under which nothing else is called: the allocator's hooks come here.
class Regions {
 public:
  explicit Regions(adapter::LossTable& table);

  void add(std::uint8_t adapter, Lkey key, AddressRange range, std::uint64_t epoch);
  void remove(std::uint8_t adapter, Lkey key);

  /// For the regions that were added before `epoch`.
  void lose(adapter::Loss::Kind kind, AddressRange range, std::uint64_t epoch);
  /// A block that was freed has its old pages when it is allocated again. Registration caches
  /// count on that.
  void regain(AddressRange range);
  /// Where the program caused one of its own losses.
  CallSite site_of(const adapter::Loss& loss);

 private:
  struct Region {
    std::uint8_t adapter;
    Lkey key;
    std::uint64_t epoch;
    memory::RangeIndex<Region>::Place place;
  };
  class Change;

  void record(const adapter::Loss& loss, const CallSite& site);
  template <class Predicate>
  void erase_losses(Predicate is_over);

  std::mutex mutex_;
  adapter::LossTable& table_;
  std::array<CallSite, adapter::LossTable::capacity> sites_;
  std::map<std::pair<std::uint8_t, Lkey>, Region> regions_;
  memory::RangeIndex<Region> index_;
};

}  // namespace softhca::preload::strict
