// One port's QP1 or QP0, with its buffers.
#pragma once

#include <deque>

#include "mad/network.hpp"
#include "softhca/fabric.hpp"

namespace softhca::mad {

struct Datagram {
  /// To the peer: the addressee, or the sender.
  MadRoute route;
  wire::Mad mad;
};

class GsiPort {
 public:
  static constexpr std::uint32_t send_depth = 32;
  static constexpr std::uint32_t receive_depth = 256;

  /// `on_activity` runs from a step of the fabric after `arm`, once something has completed.
  static Result<GsiPort> open(const Adapter& adapter, PortId id, QpType type,
                              std::function<void()> on_activity);

  [[nodiscard]] PortId id() const { return id_; }
  [[nodiscard]] QpType type() const { return type_; }

  void queue(const Datagram& datagram) { unsent_.push_back(datagram); }
  /// Posts what the send queue has room for, and returns how many that were.
  std::uint32_t post_queued();
  /// The next MAD that has arrived. It also takes back the buffers of finished sends.
  std::optional<Datagram> poll();
  void arm() const { cq_.arm(); }

 private:
  [[nodiscard]] std::span<std::byte> slot(std::uint64_t number) const;
  Result<> post_receive(std::uint64_t number) const;
  [[nodiscard]] std::optional<Datagram> read(const Completion& completion) const;

  PortId id_;
  QpType type_{};
  CompletionQueue cq_;
  /// The slots for receives, and then those for sends.
  Region buffers_;
  QueuePair qp_;
  std::vector<std::uint32_t> free_send_slots_;
  std::deque<Datagram> unsent_;
};

}  // namespace softhca::mad
