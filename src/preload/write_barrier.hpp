// Holds up other threads' writes to pages that are about to be replaced, by userfaultfd.
#pragma once

#include <optional>

#include "preload/address_map.hpp"

namespace softhca::preload {

/// A thread that writes to the range waits until the barrier goes, and then writes to whatever is
/// mapped there. Its holder must block signals, and write nothing there.
class WriteBarrier {
 public:
  /// For private anonymous memory. Empty where the kernel offers no safe way.
  static std::optional<WriteBarrier> raise(AddressRange range);

  /// No page of the range has ever been touched. Then the holder must not read it either.
  [[nodiscard]] bool untouched() const { return untouched_; }

 private:
  WriteBarrier(UniqueFd faults, bool untouched)
      : faults_(std::move(faults)), untouched_(untouched) {}

  /// Closing it wakes those who wait.
  UniqueFd faults_;
  bool untouched_;
};

}  // namespace softhca::preload
