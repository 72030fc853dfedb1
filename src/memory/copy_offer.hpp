// Offering a copy to the process whose memory it touches, while that process polls and has nothing
// else to do. It makes one system call, between a list of its own bytes and one range of ours.
// The kernel pins only the other process's side of a call. So a long list costs the owner little,
// and of a long message each end can copy half.
//
// Nothing depends on the owner. An offer that it has not taken is withdrawn, and if it is stopped
// before its call, that call is made to fail.
#pragma once

#include "memory/spaces.hpp"

namespace softhca::memory {

class CopyOffer {
 public:
  CopyOffer(Space& owner, Direction direction);

  /// False unless the owner has been polling, and has no other offer.
  explicit operator bool() const { return locked_.has_value(); }
  /// Fill in the owner's side first, in the order in which it is to be copied.
  [[nodiscard]] std::span<iovec> list() const {
    return std::span(box_.buffers).subspan(1, box_.buffers.size() - 2);
  }
  /// The list holds while `counter`, in the shared state, has `value`. `finish` must follow.
  void open(std::size_t count, std::span<std::byte> ours, const std::atomic<std::uint32_t>& counter,
            std::uint32_t value);
  /// Gives an owner that is polling the time to take it.
  void await_taker() const;
  /// True if all has been copied. Otherwise some may have been, and no more will be.
  bool finish();

 private:
  Space& owner_;
  OfferBox& box_;
  Direction direction_;
  std::optional<Locked> locked_;
};

/// For the owner, now and then while it finds nothing to do.
inline void welcome_offers(Space& own) {
  std::atomic<bool>& polling = own.offers().polling;
  if (!polling.load(std::memory_order_relaxed)) polling.store(true);
}
/// For the owner, each time that it finds nothing to do. True if it has taken an offer.
bool take_offer(Space& own);
inline bool look_for_offer(Space& own) {
  return own.offers().state.load(std::memory_order_relaxed) == OfferBox::State::open &&
         take_offer(own);
}

/// False while the owner is still at work on the offer of a process that has died.
bool settle_offer(Space& owner);

}  // namespace softhca::memory
