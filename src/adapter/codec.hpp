// The half of an adapter model that the data path sees: the formats of its WQEs and CQEs.
#pragma once

#include <optional>

#include "adapter/ring.hpp"
#include "transport/work.hpp"

namespace softhca::adapter {

enum class QpEnd : std::uint8_t { reset, destroyed };

/// What a completion entry says besides the transport's part.
struct CompletionContext {
  Qpn qp{};
  bool is_send = false;
  /// For a receive on an XRC target.
  std::optional<Srqn> srq;
  std::optional<std::uint64_t> timestamp;
  /// The QP's `completion_handle`, or its XRC SRQ's.
  std::uint64_t handle = 0;
  bool from_srq = false;
};

inline constexpr Opcode unknown_opcode{0xff};

/// Stateless. Every ring is hostile: read each field once, and stay inside the ring.
class Codec {
 public:
  /// The type of QP for which the fast path is compiled.
  static constexpr QpType fast_type = QpType::rc;

  /// See unshared_rings.hpp.
  [[nodiscard]] virtual bool reaches_unshared_rings() const { return false; }

  // WQEs.

  /// The opcode of the send WQE at `index`, which may be `unknown_opcode`. Empty if none is posted.
  [[nodiscard]] virtual std::optional<Opcode> posted_opcode(const RingView& ring,
                                                            std::uint32_t index) const = 0;
  /// Reads the rest of that WQE. A caller that passes constants gets it compiled for their case.
  virtual void read_send(const RingView& ring, std::uint32_t index, Opcode opcode, QpType type,
                         transport::SendWqe& wqe) const = 0;
  /// Both steps. False if nothing is posted.
  bool fetch_send(const RingView& ring, std::uint32_t index, QpType type,
                  transport::SendWqe& wqe) const {
    const std::optional<Opcode> opcode = posted_opcode(ring, index);
    if (!opcode) return false;
    read_send(ring, index, *opcode == unknown_opcode ? Opcode::no_op : *opcode, type, wqe);
    if (*opcode == unknown_opcode) wqe.malformed = true;
    return true;
  }
  /// How many receives lie posted beyond the first `consumed`.
  [[nodiscard]] virtual std::uint32_t receives_posted(const RingView& ring,
                                                      std::uint32_t consumed) const = 0;
  virtual void fetch_receive(const RingView& ring, std::uint32_t position, bool shared,
                             transport::ReceiveWqe& wqe) const = 0;
  /// Called once as a QP takes the entry, which a codec may now copy into the notes.
  [[nodiscard]] virtual std::uint32_t next_shared_slot(const RingView& ring,
                                                       std::uint32_t slot) const = 0;
  /// The consumer may reuse the WQEs before `index`. Most consumers learn that from CQEs alone.
  virtual void report_progress(const RingView& /*ring*/, std::uint32_t /*index*/) const {}

  // CQEs.

  /// Makes a CQ look empty to a consumer that reads from `index` on.
  virtual void clear_completions(const RingView& ring, std::uint32_t index) const = 0;
  /// How many of the `produced` entries the consumer has not taken.
  [[nodiscard]] virtual std::uint32_t completions_unread(const RingView& ring,
                                                         std::uint32_t produced) const = 0;
  /// The same by the index in its last request for notification, if that has one.
  [[nodiscard]] virtual std::uint32_t completions_unread_when_armed(const RingView& ring,
                                                                    std::uint32_t produced) const {
    return completions_unread(ring, produced);
  }
  /// The last store hands the entry over.
  virtual void write_completion(const RingView& ring, std::uint32_t index,
                                const transport::Cqe& cqe,
                                const CompletionContext& context) const = 0;
  [[nodiscard]] virtual bool completion_written(const RingView& ring,
                                                std::uint32_t index) const = 0;
  /// For a provider that does not remove a QP's unread entries before it resets or frees the QP.
  /// Only for QPs with a completion handle. Returns how many of those were of an SRQ.
  [[nodiscard]] virtual std::uint32_t void_completions(const RingView& /*ring*/,
                                                       std::uint32_t /*produced*/,
                                                       std::uint64_t /*handle*/,
                                                       QpEnd /*end*/) const {
    return 0;
  }
  /// Gives that provider's SRQ, whose struct is at `srq`, the places of such receives back.
  virtual void free_srq_places(memory::Space& /*owner*/, std::uint64_t /*srq*/,
                               const Ring& /*ring*/, std::uint32_t /*count*/) const {}
  /// For a doorbell that has no sequence number, and so is cleared when it is read.
  [[nodiscard]] virtual Notify take_arm_request(const RingView& /*cq*/) const {
    return Notify::none;
  }
  /// Ends `from` and prepares `to`. Returns the index of the next completion.
  [[nodiscard]] virtual std::uint32_t switch_completions(const RingView& from, const RingView& to,
                                                         std::uint32_t produced) const = 0;
  /// The notification that the consumer has asked for since its CQ's last event. The view's
  /// record is the layout's `arm_record`, if it has one.
  [[nodiscard]] virtual Notify armed_for(const RingView& cq, std::uint32_t events) const = 0;

 protected:
  ~Codec() = default;
};

}  // namespace softhca::adapter
