// Copies that span extents, or need a system call.
#include "memory/payload.hpp"

namespace softhca::memory {
namespace {

/// A run of bytes that are all reached in the same way.
struct Piece {
  std::byte* direct;
  Space* space;
  std::uint64_t address;
  std::size_t length;
  bool unpinned = false;

  [[nodiscard]] Reached read(std::size_t offset, LocalBytes to) const {
    to.unpinned = unpinned;
    return space->read(address + offset, to);
  }
  [[nodiscard]] Reached write(std::size_t offset, LocalBytes from) const {
    from.unpinned = unpinned;
    return space->write(address + offset, from);
  }
  [[nodiscard]] bool own_unshared() const { return direct == nullptr && space->is_own(); }
  [[nodiscard]] bool in_shared_file() const {
    return direct != nullptr && space != nullptr && direct != pointer_to(address);
  }
};

class Cursor {
 public:
  explicit Cursor(const Payload& payload) : extent_(payload.extents), offset_(payload.offset) {}

  Piece piece() {
    while (offset_ >= extent_->length) offset_ -= (extent_++)->length;
    Piece piece{nullptr, extent_->space, extent_->address + offset_, extent_->length - offset_};
    if (extent_->direct != nullptr) {
      piece.direct = extent_->direct + offset_;
    } else if (allows(extent_->region->access, Access::on_demand)) {
      piece.unpinned = true;
    } else if (extent_->region->shared.load(std::memory_order_relaxed)) {
      const auto [begin, end] = extent_->region->shared_pages;
      if (piece.address < begin) {
        piece.length = std::min(piece.length, begin - piece.address);
      } else if (piece.address < end) {
        piece.length = std::min({piece.length, end - piece.address, Space::contiguous_bytes});
        piece.direct = piece.space->shared(piece.address);
      }
    }
    return piece;
  }

  void advance(std::size_t length) { offset_ += length; }

 private:
  const Extent* extent_;
  std::size_t offset_;
};

Copied as_source(Reached reached) {
  if (reached == Reached::yes) return Copied::yes;
  return reached == Reached::fault ? Copied::bad_source : Copied::source_gone;
}

Copied as_target(Reached reached) {
  if (reached == Reached::yes) return Copied::yes;
  return reached == Reached::fault ? Copied::bad_target : Copied::target_gone;
}

/// The kernel checks this process's pointers for us, which saves a call. A failure does not say
/// which side was bad.
bool copy_in_one_call(const Piece& to, const Piece& from, std::size_t length, std::size_t tail) {
  if (from.own_unshared()) {
    const LocalBytes bytes{pointer_to(from.address), length, tail};
    if (to.in_shared_file()) return to.space->write_shared(to.address, bytes);
    if (to.direct == nullptr) return to.write(0, bytes) == Reached::yes;
  } else if (to.own_unshared()) {
    const LocalBytes bytes{pointer_to(to.address), length, tail};
    if (from.in_shared_file()) return from.space->read_shared(from.address, bytes);
    if (from.direct == nullptr) return from.read(0, bytes) == Reached::yes;
  }
  return false;
}

[[gnu::noinline]] Copied copy_by_bouncing(const Piece& to, const Piece& from, std::size_t length,
                                          std::size_t tail) {
  std::array<std::byte, 16384> buffer;
  for (std::size_t done = 0; done < length;) {
    const std::size_t size = std::min(buffer.size(), length - done);
    const Copied fetched = as_source(from.read(done, {buffer.data(), size}));
    if (fetched != Copied::yes) return fetched;
    const LocalBytes bytes{buffer.data(), size, done + size == length ? std::min(tail, size) : 0};
    const Copied placed = as_target(to.write(done, bytes));
    if (placed != Copied::yes) return placed;
    done += size;
  }
  return Copied::yes;
}

Copied copy_piece(const Piece& to, const Piece& from, std::size_t length, Order order) {
  if (to.direct != nullptr && from.direct != nullptr) {
    copy_with_tail_last(to.direct, from.direct, length);
    return Copied::yes;
  }
  const std::size_t tail = order == Order::any ? 0 : tail_of(to.address, length);
  if (copy_in_one_call(to, from, length, tail)) return Copied::yes;
  if (from.direct != nullptr) {
    return as_target(to.write(0, {from.direct, length, tail}));
  }
  if (to.direct != nullptr) {
    return as_source(from.read(0, {to.direct, length, tail}));
  }
  return copy_by_bouncing(to, from, length, tail);
}

}  // namespace

[[gnu::noinline]] Copied copy_piecewise(const Payload& to, const Payload& from, Order order) {
  Cursor target(to);
  Cursor source(from);
  for (std::size_t left = from.length; left != 0;) {
    const Piece into = target.piece();
    const Piece out_of = source.piece();
    const std::size_t length = std::min({left, into.length, out_of.length});
    left -= length;
    const Copied copied = copy_piece(into, out_of, length, left == 0 ? order : Order::any);
    if (copied != Copied::yes) return copied;
    target.advance(length);
    source.advance(length);
  }
  return Copied::yes;
}

}  // namespace softhca::memory
