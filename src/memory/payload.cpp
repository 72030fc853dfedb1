// Copies that span extents, or need a system call.
#include "memory/payload.hpp"

#include <memory>

#include "memory/bus_errors.hpp"
#include "memory/coming_lines.hpp"
#include "memory/piece.hpp"

namespace softhca::memory {
namespace {

class Cursor {
 public:
  explicit Cursor(const Payload& payload) : extent_(payload.extents), offset_(payload.offset) {}

  Piece piece() {
    while (offset_ >= extent_->length) offset_ -= (extent_++)->length;
    return piece_of(*extent_, offset_);
  }
  void advance(std::size_t length) { offset_ += length; }

 private:
  const Extent* extent_;
  std::size_t offset_;
};

/// On the heap, since verbs may be called on a small stack.
class Staging {
 public:
  static constexpr std::uint32_t size = 32'000;
  [[nodiscard]] std::byte* data() const { return bytes_.get(); }

 private:
  // NOLINTNEXTLINE(modernize-avoid-c-arrays)
  std::unique_ptr<std::byte[]> bytes_ = std::make_unique_for_overwrite<std::byte[]>(size);
};

Copied as_source(Reached reached) {
  constexpr std::array results{Copied::yes, Copied::bad_source, Copied::source_gone, Copied::busy};
  return results[raw(reached)];
}

Copied as_target(Reached reached) {
  constexpr std::array results{Copied::yes, Copied::bad_target, Copied::target_gone, Copied::busy};
  return results[raw(reached)];
}

/// What the kernel can take as this process's side of a call. It checks the pointer for us.
std::byte* as_local_buffer(const Piece& piece) {
  if (piece.pointer != nullptr) return piece.pointer;
  return piece.space->is_own() ? pointer_to(piece.address) : nullptr;
}

Reached fetch(const Piece& from, std::size_t start, LocalBytes to) {
  const Transfer reading(from, start + to.size, Transfer::Kind::read);
  return reading ? from.move(Direction::read, start, to, reading) : Reached::busy;
}

/// Each side by itself, which passes over a page's protection and tells which side is bad.
[[gnu::noinline]] Copied copy_by_bouncing(const Piece& to, const Piece& from, std::size_t length,
                                          std::size_t tail, const Transfer& writing) {
  const Staging buffer;
  for (std::size_t done = 0; done < length;) {
    const std::size_t size = std::min<std::size_t>(Staging::size, length - done);
    if (!from.exposed && from.pointer != nullptr) {
      std::memcpy(buffer.data(), from.pointer + done, size);
    } else if (const Reached read = fetch(from, done, {buffer.data(), size});
               read != Reached::yes) {
      return as_source(read);
    }
    const LocalBytes bytes{buffer.data(), size, done + size == length ? std::min(tail, size) : 0};
    if (!to.exposed && to.pointer != nullptr) {
      copy_with_tail_last(to.pointer + done, buffer.data(), size);
    } else if (const Reached written = to.move(Direction::write, done, bytes, writing);
               written != Reached::yes) {
      return as_target(written);
    }
    done += size;
  }
  return Copied::yes;
}

Copied copy_piece(const Piece& to, const Piece& from, std::size_t length, Order order) {
  const Transfer writing(to, length, Transfer::Kind::write);
  if (!writing) return Copied::busy;
  if (to.pointer != nullptr && from.pointer != nullptr &&
      touch(to.may_fault || from.may_fault,
            [&] { copy_in_order(to.pointer, from.pointer, length, order); })) {
    if (order == Order::last_byte_last && to.may_fault) {
      coming_lines = {to.pointer, to.pointer + length - 1};
    }
    return Copied::yes;
  }
  const std::size_t tail =
      order == Order::any ? 0 : tail_of(to.pointer ? address_of(to.pointer) : to.address, length);
  std::byte* const source = as_local_buffer(from);
  std::byte* const target = as_local_buffer(to);
  Reached reached = Reached::fault;
  if (source != nullptr && (to.pointer == nullptr || (to.exposed && from.pointer != nullptr))) {
    reached = to.move(Direction::write, 0, {source, length, tail}, writing);
  } else if (std::array<std::byte, 512> bytes; tail != 0 && length <= bytes.size() &&
                                               to.pointer != nullptr && !to.may_fault &&
                                               from.region != nullptr) {
    // The system call is far cheaper if it need not keep the tail back.
    reached = fetch(from, 0, {bytes.data(), length});
    if (reached == Reached::yes) copy_with_tail_last(to.pointer, bytes.data(), length);
  } else if (target != nullptr && from.region != nullptr) {
    reached = fetch(from, 0, {target, length, tail});
  }
  if (reached == Reached::yes || reached == Reached::busy) return as_target(reached);
  return copy_by_bouncing(to, from, length, tail, writing);
}

[[gnu::noinline, gnu::flatten]] Copied copy_pieces(const Payload& to, const Payload& from,
                                                   Order order) {
  Cursor target(to);
  Cursor source(from);
  for (std::size_t left = from.length; left != 0;) {
    const Piece out_of = source.piece();
    if (out_of.state != Reached::yes) return as_source(out_of.state);
    const Piece into = target.piece();
    if (into.state != Reached::yes) return as_target(into.state);
    const std::size_t length = std::min({left, into.length, out_of.length});
    left -= length;
    const Copied copied = copy_piece(into, out_of, length, left == 0 ? order : Order::any);
    if (copied != Copied::yes) return copied;
    target.advance(length);
    source.advance(length);
  }
  return Copied::yes;
}

/// Whether `length` bytes lie in several extents, the first of which has a pointer, and so short
/// that a system call for each would cost more than copying them twice.
bool is_scattered_here(const Payload& payload, std::uint32_t length) {
  constexpr std::uint64_t worth_a_call = Staging::size / 2;
  if (payload.extents->direct == nullptr) return false;
  std::uint64_t count = 0;
  for (std::uint64_t end = 0; end < std::uint64_t{payload.offset} + length;) {
    end += payload.extents[count++].length;
  }
  return count > 1 && length <= count * worth_a_call;
}

}  // namespace

/// Short SGEs are put together first, so that many share a system call.
Copied copy_piecewise(const Payload& to, const Payload& from, Order order) {
  const bool gathers = to.extents->direct == nullptr && is_scattered_here(from, from.length);
  const bool scatters = from.extents->direct == nullptr && is_scattered_here(to, from.length);
  if (!gathers && !scatters) [[likely]] {
    return copy_pieces(to, from, order);
  }
  const Staging buffer;
  // The short part goes first, so that the last word is never split.
  std::uint32_t size = (from.length - 1) % Staging::size + 1;
  for (std::uint32_t done = 0; done < from.length; done += std::exchange(size, Staging::size)) {
    const Extent part = extent_of(buffer.data(), size);
    Copied copied = copy_pieces(payload_of(part), from.slice(done, size), Order::any);
    if (copied == Copied::yes) {
      copied = copy_pieces(to.slice(done, size), payload_of(part),
                           done + size == from.length ? order : Order::any);
    }
    if (copied != Copied::yes) return copied;
  }
  return Copied::yes;
}

}  // namespace softhca::memory
