// Walking one send WQE, which may wrap at its ring's end.
#pragma once

#include <algorithm>

#include "adapter/codec.hpp"
#include "model/mlx5/formats.hpp"

namespace softhca::model::mlx5 {

/// It never leaves the WQE.
class WqeReader {
 public:
  /// The WQE at `index` has `size` bytes. Reading starts after its control segment.
  WqeReader(const adapter::RingView& ring, std::uint32_t index, std::uint32_t size)
      : ring_(ring.entries),
        mask_((ring.count << log_block) - 1),
        at_((index << log_block) + unit),
        left_(size - unit) {}

  [[nodiscard]] std::uint32_t left() const { return left_; }

  template <class Segment>
  bool peek(Segment& segment) const {
    static_assert(sizeof segment % unit == 0);
    if (sizeof segment > left_) return false;
    for (std::uint32_t done = 0; done < sizeof segment; done += unit) {
      std::memcpy(reinterpret_cast<std::byte*>(&segment) + done, ring_ + ((at_ + done) & mask_),
                  unit);
    }
    return true;
  }

  template <class Segment>
  bool read(Segment& segment) {
    return peek(segment) && skip(sizeof segment);
  }

  bool skip(std::size_t size) {
    if (size > left_) return false;
    at_ += static_cast<std::uint32_t>(size);
    left_ -= static_cast<std::uint32_t>(size);
    return true;
  }

  /// Adds the bytes that start `offset` into this unit to the payload, and goes on after them.
  bool take_inline(std::uint32_t offset, std::uint32_t length, transport::SendWqe& wqe) {
    const std::uint32_t start = (at_ + offset) & mask_;
    if (!skip(in_whole_units(std::size_t{offset} + length))) return false;
    if (length == 0) return true;
    const std::uint32_t first = std::min(length, mask_ + 1 - start);
    wqe.inlined = true;
    wqe.sges.add({address_of(ring_ + start), first, Lkey{}});
    if (first != length) wqe.sges.add({address_of(ring_), length - first, Lkey{}});
    return true;
  }

 private:
  const std::byte* ring_;
  std::uint32_t mask_;
  std::uint32_t at_;
  std::uint32_t left_;
};

}  // namespace softhca::model::mlx5
