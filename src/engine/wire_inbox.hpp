// Trains from other machines: each packet is checked, consecutive ones are joined into bursts
// (wire_inbox.cpp), and those go to their QPs (wire_delivery.cpp). Whatever comes is hostile.
#pragma once

#include <set>

#include "engine/counting.hpp"
#include "engine/engine.hpp"
#include "fabric/uplink.hpp"
#include "wire/icrc.hpp"

namespace softhca::engine {

class Outbox;
class Wire;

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
    std::uint32_t trains = 0;
    /// It has stopped before the link was empty.
    bool more = false;
    /// It has stopped at a packet whose QP is locked. Read again soon.
    bool blocked = false;
    bool others_turn = false;
  };

  explicit Inbox(Wire& wire) : wire_(wire) {}

  /// Takes a bounded amount off the link.
  Reading read(Instant now, Reader reader);
  /// The next reading begins with this packet, and does not tap it. False if there is no room yet.
  bool offer(const fabric::Train& train, ByteView packet);
  [[nodiscard]] bool has_offer() const { return offered_.has_value(); }
  [[nodiscard]] bool in_mid_train() const { return static_cast<bool>(current_); }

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

  bool take_train(Reader reader);
  void prepare_for_new_addresses();
  [[nodiscard]] Addressee find_entrance() const;
  std::span<std::byte> next_bytes();
  bool next_packet(Arrival& arrival);
  bool next_arrival();
  void join_rest_of_message();
  bool finish_train(Outbox& outbox, Instant now);
  bool give_up_on(const QpRecord& qp, Instant now);
  void unstick(const QpRecord& qp);

  [[nodiscard]] Addressee find_addressee(Qpn number) const;
  Delivery deliver(Outbox& outbox, const Addressee& to, const Arrival& arrival, Instant now);
  [[nodiscard]] Result<> check_sender(const Addressee& to, const wire::Packet& packet,
                                      adapter::Route& route) const;
  Delivery deliver_answer(const Addressee& to, const Arrival& arrival, memory::Executor& executor,
                          Instant now);
  Delivery deliver_request(Outbox& outbox, const Addressee& to, const Arrival& arrival,
                           memory::Executor& executor, Instant now);
  // What the express path has left.
  void receive_answer(const Addressee& to, const Arrival& arrival, memory::Executor& executor,
                      Instant now);
  Delivery receive_request(Outbox& outbox, const Addressee& to, const Arrival& arrival,
                           memory::Executor& executor, Instant now);
  transport::Outcome receive_connected(Outbox& outbox, const Addressee& to, const Arrival& arrival,
                                       transport::Responder& responder, transport::Answer& answer,
                                       Instant now);
  transport::Outcome receive_datagram(const Addressee& to, const Arrival& arrival,
                                      transport::Responder& responder) const;

  void owe_acknowledgement(Outbox& outbox, const Addressee& to, Psn psn, std::uint32_t packets,
                           bool completes, Instant now);
  void note_arrival(const Addressee& to, PortTraffic& traffic, const Arrival& arrival,
                    Instant now) const;
  void count_stray(const Addressee& at, const Arrival& arrival, adapter::Count why) const;
  [[nodiscard]] std::uint64_t bytes_on_link(const Arrival& arrival) const;
  void acknowledge_for_the_departed(Outbox& outbox, const Arrival& arrival, Instant now) const;
  void send_owed(Outbox& outbox);
  void settle_owed();
  void run_answered();

  Wire& wire_;
  std::array<std::byte, fabric::train_buffer_size> buffer_;
  fabric::Train train_;
  std::optional<fabric::Train> offered_;
  bool passed_tap_ = false;
  wire::Icrc icrc_;
  /// The port that counts what reaches no QP, and has QP1.
  Addressee entrance_;
  /// The entrance holds for the train's addresses while the fabric has this topology.
  std::uint32_t entrance_topology_ = 0;
  /// What each of the train's packets has on the link before its BTH.
  std::uint32_t envelope_size_ = 0;
  std::span<std::byte> unread_;
  /// An acknowledgement that has come behind requests, and is to be taken before them.
  std::span<std::byte> passenger_;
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
    /// The QP has sent since it last received, so it will probably do so again.
    bool expects_reply;
  };
  std::optional<Owed> owed_;
  /// A QP that has had answers, and may have more to send or to flush.
  Addressee answered_;
  /// For messages that arrive, by their QP's number.
  std::array<Lane, 8> lanes_{};
};

}  // namespace softhca::engine
