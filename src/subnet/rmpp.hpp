// The reliable multi-packet protocol: a long message goes as numbered MADs, a window at a time.
#pragma once

#include <map>

#include "subnet/mad_forwarder.hpp"
#include "wire/mad_classes.hpp"

namespace softhca::subnet {

/// A message is one set of headers, followed by the data of all its segments.
class Rmpp {
 public:
  static constexpr std::size_t max_message_size = 16U << 20;
  /// Of each direction. Together, their messages hold no more than `max_bytes`.
  static constexpr std::size_t max_transfers = 4096;
  static constexpr std::size_t max_bytes = 4 * max_message_size;

  explicit Rmpp(MadForwarder& forwarder) : forwarder_(forwarder) {}

  /// `message` has at least the headers of a class that has RMPP.
  Result<> send(const MadAddress& mad_address, Bytes message, Instant now);
  /// True if `mad` has acknowledged or ended a transfer that `send` began.
  bool hear(const MadAddress& back, const wire::Mad& mad, Instant now);
  /// Takes a segment, and after the last gives the message.
  std::optional<Bytes> receive(const MadAddress& back, const wire::Mad& mad, Instant now);
  /// Returns the next deadline.
  Instant step(Instant now);

 private:
  struct Key {
    PortAddress port;
    wire::MadClass management_class;
    std::uint64_t transaction;
    bool response;

    auto operator<=>(const Key&) const = default;
  };
  struct Sending {
    MadAddress mad_address;
    Bytes message;
    std::uint32_t segments = 0, sent = 0, acknowledged = 0, window_end = 1;
    int retries_left = 3;
    Instant deadline;
  };
  struct Receiving {
    Bytes message;
    std::uint32_t received = 0, window_end = 1;
    Instant deadline;
  };

  static Key key_of(const MadAddress& mad_address, const wire::Mad& mad);
  void fill_window(Sending& transfer, Instant now);
  void answer(const MadAddress& back, wire::Mad segment, const wire::RmppHeader& header);

  MadForwarder& forwarder_;
  std::map<Key, Sending> sending_;
  std::map<Key, Receiving> receiving_;
};

}  // namespace softhca::subnet
