// Several short copies between this process and one region of another, by one system call. They
// happen in order, and each one's last word lands last.
#pragma once

#include <memory>

#include "memory/payload.hpp"
#include "memory/reach.hpp"

namespace softhca::memory {

class CopyBatch {
 public:
  static constexpr std::uint32_t capacity = (std::tuple_size_v<BatchBuffers> - 2) / 2;
  static constexpr std::uint32_t longest_copy = 4096;

  /// Whether a copy to or from it would take a system call by itself, and can share one.
  static bool suits(const Extent& remote) {
    // An indirect key's extent has a place in its layout, and no address of its owner's.
    return remote.direct == nullptr && remote.region->kind == KeyKind::region &&
           remote.region->extent_count.load() == 0 && !remote.space->is_own();
  }

  /// False if this thread can have no batch.
  bool start(Executor& executor, Direction direction);
  /// False if that copy has to go by itself. Both have `local`'s length.
  bool add(const Extent& local, const Extent& remote);
  /// How many of the copies are done. The next may be partly done.
  std::uint32_t run();

 private:
  struct Copy {
    std::byte* local;
    std::byte* remote;
    std::uint32_t length;
  };
  using Packed = std::array<std::byte, std::size_t{capacity} * longest_copy>;

  /// Lists one side of the copies, each with the target's last word apart if `apart`. Otherwise
  /// neighbours are joined. Returns how many buffers that takes.
  std::size_t list(std::byte* Copy::*side, bool apart, std::span<iovec> buffers) const;
  bool run_by_owner(std::uint32_t version);
  std::uint32_t run_here();

  Direction direction_;
  std::array<Copy, capacity> copies_;
  std::uint32_t count_;
  /// Of the first copy.
  Extent remote_;
  AddressRange local_range_, remote_range_;
  Spaces* spaces_;
  std::span<iovec> here_;
  std::array<iovec, 1 + capacity> there_;
  /// The copies' bytes in one range, for their owner.
  std::unique_ptr<Packed> packed_;
};

}  // namespace softhca::memory
