// Several short copies between this process and one region of another, by one system call. They
// happen in order, and each one's last word lands last.
#pragma once

#include "memory/payload.hpp"
#include "memory/reach.hpp"

namespace softhca::memory {

class CopyBatch {
 public:
  static constexpr std::uint32_t capacity = (std::tuple_size_v<BatchBuffers> - 1) / 2;

  /// Whether a copy to or from it would take a system call by itself, and can share one.
  static bool suits(const Extent& remote) {
    return remote.direct == nullptr && remote.region->extent_count.load() == 0 &&
           !remote.space->is_own();
  }

  /// False if this thread can have no batch.
  bool start(Executor& executor, Direction direction);
  /// False if that copy has to go by itself. Both have `local`'s length.
  bool add(const Extent& local, const Extent& remote);
  /// How many of the copies are done. The next may be partly done.
  std::uint32_t run();

 private:
  Direction direction_;
  std::span<iovec> here_;
  std::array<iovec, 1 + capacity> there_;
  std::uint32_t count_;
  /// Of the first copy.
  Extent remote_;
  AddressRange local_range_, remote_range_;
  Spaces* spaces_;
};

}  // namespace softhca::memory
