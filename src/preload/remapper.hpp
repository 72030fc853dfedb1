// Moving pages of this process into its shared file and back, with their contents.
// When that is safe is for page_ledger.hpp to say.
#pragma once

#include "preload/address_map.hpp"

namespace softhca::preload {

class Remapper {
 public:
  Remapper(int shared_file, AddressMap& map);

  /// A shared mapping that `share` made, and that the program has not replaced.
  [[nodiscard]] bool is_shared(const Area& area) const { return is_ours(area) && area.shared; }

  /// The range is private, anonymous and writable, and nobody else writes to it meanwhile.
  /// Returns how far it got.
  std::uint64_t share(AddressRange range);
  /// The same while other threads may write. It gets nowhere unless it can make them wait.
  std::uint64_t share_among_threads(AddressRange range);
  /// Zeroed pages that are shared from the start, and their end.
  [[nodiscard]] Result<Mapping> allocate(std::uint64_t size) const;
  void discard(AddressRange range) const;
  /// Makes `mremap` fail on the range instead of moving it, since glibc's realloc calls it unseen.
  static void pin_in_place(AddressRange range);

  /// Makes what is left of ours in the range anonymous again. Nobody uses it meanwhile.
  void restore(AddressRange range);
  /// Safe while other threads write: it becomes a private mapping of the file, with all pages
  /// copied.
  void detach(AddressRange range);

  void prepare_fork();
  void after_fork_in_parent() { copies_.clear(); }
  void after_fork_in_child();

 private:
  struct Copy {
    Area area;
    Mapping pages;
  };

  [[nodiscard]] bool is_ours(const Area& area) const {
    return area.inode == inode_ && area.device == device_ && area.offset == area.range.begin;
  }
  void for_each_stored(AddressRange range, const std::function<void(AddressRange)>& visit) const;
  void read_stored(AddressRange range, std::byte* to) const;
  void restore(const Area& area);

  int file_;
  AddressMap& map_;
  std::uint64_t device_ = 0, inode_ = 0;
  std::vector<Copy> copies_;
};

}  // namespace softhca::preload
