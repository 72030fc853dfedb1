// Batches from other machines: each packet is checked, consecutive ones are joined into bursts
// (inbox.cpp), and those go to their QPs (delivery.cpp). Whatever comes is hostile.
#pragma once

#include <set>

#include "link/receiver.hpp"
#include "link/udp/endpoint.hpp"
#include "wire/icrc.hpp"

namespace softhca::link {

class Outbox;

/// Consecutive packets of one message, whose payloads have been moved together.
struct Arrival {
  wire::Packet head;
  /// 0: there is none.
  std::uint32_t packets = 0;
  bool wants_ack = false;
  std::span<std::byte> payload;
  /// From each BTH to its ICRC.
  std::uint32_t size = 0;
  /// The last packet, if there are several.
  wire::Packet tail;

  explicit operator bool() const { return packets != 0; }
};

/// For one reader at a time.
class Inbox {
 public:
  enum class Reader : std::uint8_t { owner, program };

  struct Reading {
    std::uint32_t batches = 0;
    /// It has stopped before the link was empty.
    bool more = false;
    /// It has stopped at a packet whose QP is locked. Read again soon.
    bool blocked = false;
    bool others_turn = false;
  };

  explicit Inbox(UdpEndpoint& endpoint) : endpoint_(endpoint) {}

  /// Takes a bounded amount off the link.
  Reading read(Instant now, Reader reader);
  /// The next reading begins with this packet, and does not tap it. False if there is no room yet.
  bool offer(const fabric::Batch& batch, ByteView packet);
  [[nodiscard]] bool has_offer() const { return offered_.has_value(); }
  [[nodiscard]] bool in_mid_batch() const { return static_cast<bool>(current_); }

 private:
  enum class Delivery : std::uint8_t { done, busy };

  /// A QP and the port through which a packet reaches it.
  struct Addressee {
    AdapterState* adapter = nullptr;
    PortNumber port = 0;
    std::uint32_t identity = 0;

    [[nodiscard]] QpRecord& qp() const { return adapter->qp(identity); }
    [[nodiscard]] bool lives() const { return qp().identity.load() == identity; }
    void count(adapter::Count what) const { adapter->port(port).count(what); }
  };

  bool take_batch(Reader reader);
  void prepare_for_new_addresses();
  [[nodiscard]] Addressee find_entrance() const;
  bool next_packet(Arrival& arrival);
  bool next_arrival();
  void join_rest_of_message();
  bool finish_batch(Outbox& outbox, Instant now);
  bool give_up_on(const QpRecord& qp, Instant now);
  void unstick(const QpRecord& qp);

  [[nodiscard]] Addressee find_addressee(Qpn number) const;
  Delivery deliver(Outbox& outbox, const Addressee& to, const Arrival& arrival, Instant now);
  [[nodiscard]] Source source_of(const Addressee& to, const wire::Packet& packet) const;
  Delivery deliver_answer(const Addressee& to, const Arrival& arrival, Instant now);
  Delivery deliver_request(Outbox& outbox, const Addressee& to, const Arrival& arrival,
                           Receiver& receiver, Instant now);
  Outcome receive_connected(Outbox& outbox, const Addressee& to, const Burst& burst,
                            Receiver& receiver, Answer& answer, Instant now);
  Outcome receive_datagram(const Arrival& arrival, const Burst& burst, Receiver& receiver) const;

  void owe_acknowledgement(Outbox& outbox, const Addressee& to, Psn psn, std::uint32_t packets,
                           Instant now);
  void note_arrival(const Addressee& to, queues::PortTraffic& traffic, const Arrival& arrival,
                    Instant now) const;
  void count_stray(const Addressee& at, const Arrival& arrival, adapter::Count why) const;
  [[nodiscard]] std::uint64_t bytes_on_link(const Arrival& arrival) const;
  void acknowledge_for_former_qp(Outbox& outbox, const Arrival& arrival, Instant now) const;
  void send_owed(Outbox& outbox);
  void run_answered();

  UdpEndpoint& endpoint_;
  std::array<std::byte, fabric::batch_buffer_size> buffer_;
  fabric::Batch batch_;
  std::optional<fabric::Batch> offered_;
  bool passed_tap_ = false;
  wire::Icrc icrc_;
  /// The port that counts what reaches no QP, and has QP1.
  Addressee entrance_;
  /// The entrance holds for the batch's addresses while the fabric has this topology.
  std::uint32_t entrance_topology_ = 0;
  /// What each of the batch's packets has on the link before its BTH.
  std::uint32_t envelope_size_ = 0;
  std::span<std::byte> unread_;
  /// What is being delivered, and the packet after it.
  Arrival current_, lookahead_;
  Instant blocked_since_ = never;
  /// QPs for whose lock the latest packet has waited in vain.
  std::set<const QpRecord*> stuck_;
  /// Packets taken and sent in this reading.
  std::uint32_t work_ = 0;

  /// One acknowledgement stands for all before it on the same QP.
  struct Owed {
    QpRecord* qp;
    adapter::Acknowledgement acknowledgement;
    std::uint32_t packets;
  };
  std::optional<Owed> owed_;
  /// A QP that has had answers, and may have more to send or to flush.
  Addressee answered_;
};

}  // namespace softhca::link
