// From batches to checked bursts.
#include "link/udp/inbox.hpp"

#include "fabric/foreign.hpp"
#include "link/tap/udp_tap.hpp"
#include "link/udp/outbox.hpp"

namespace softhca::link {
namespace {

using adapter::Count;
using wire::Operation;

/// Bounds one reading. It is less than QP1 has receives for.
constexpr std::uint32_t packets_per_reading = 128;
constexpr std::uint32_t packets_per_acknowledgement = 8;
/// How long a packet waits for its QP's lock, and all that follow with it. On a busy machine a
/// sender often loses its core for several time slices just as its acknowledgement comes. It is
/// less than the least timeout.
constexpr Duration patience = std::chrono::milliseconds(50);

/// For how long, and how far back, a QP that has gone still acknowledges.
constexpr Duration linger_time = std::chrono::milliseconds(250);
constexpr std::int32_t most_repeated = 1024;

/// The middle packet of the message that `operation` begins or goes on with.
std::optional<Operation> middle_after(Operation operation) {
  using enum Operation;
  if (operation == send_first || operation == send_middle) return send_middle;
  if (operation == write_first || operation == write_middle) return write_middle;
  if (operation == read_response_first || operation == read_response_middle) {
    return read_response_middle;
  }
  return std::nullopt;
}

bool ends_message_of(Operation middle, Operation operation) {
  using enum Operation;
  if (middle == send_middle) {
    return operation == send_last || operation == send_last_with_immediate ||
           operation == send_last_with_invalidate;
  }
  if (middle == write_middle) {
    return operation == write_last || operation == write_last_with_immediate;
  }
  return operation == read_response_last;
}

bool continues(const Arrival& arrival, const wire::Packet& next) {
  const wire::Packet& last = arrival.packets == 1 ? arrival.head : arrival.tail;
  const std::optional<Operation> middle = middle_after(last.operation);
  if (!middle || next.psn != last.psn + 1 || next.destination_qp != last.destination_qp ||
      next.service != last.service || next.pkey != last.pkey || next.srq != last.srq ||
      next.payload_size == 0) {
    return false;
  }
  if (next.operation == *middle) return next.payload_size == last.payload_size;
  return ends_message_of(*middle, next.operation) && next.payload_size <= last.payload_size;
}

}  // namespace

Inbox::Reading Inbox::read(Instant now, Reader reader) {
  Reading reading;
  Outbox outbox(endpoint_);
  work_ = 0;
  for (;;) {
    if (!in_mid_batch()) {
      if (!take_batch(reader)) break;
      ++reading.batches;
    }
    reading.blocked = !finish_batch(outbox, now);
    if (owed_ && owed_->packets >= packets_per_acknowledgement) send_owed(outbox);
    static_cast<void>(outbox.flush());
    run_answered();
    reading.more = work_ >= packets_per_reading;
    // A program is waiting for what has come, but one acknowledgement can serve for more.
    if (reading.blocked || reading.more || (reader == Reader::program && !owed_)) break;
  }
  send_owed(outbox);
  return reading;
}

bool Inbox::offer(const fabric::Batch& batch, ByteView packet) {
  if (in_mid_batch() || offered_) return false;
  std::ranges::copy(packet, buffer_.begin());
  offered_ = batch;
  return true;
}

bool Inbox::take_batch(Reader reader) {
  const bool shown = reader == Reader::owner || tapped(endpoint_.environment()) ||
                     endpoint_.state().has_had_datagram_qp.load(std::memory_order_relaxed);
  const auto wanted = shown ? fabric::IpFields::all : fabric::IpFields::addresses;
  passed_tap_ = offered_.has_value();
  const std::optional<fabric::Batch> batch =
      passed_tap_ ? std::exchange(offered_, {}) : endpoint_.uplink().receive(buffer_, wanted);
  if (!batch) return false;
  const bool as_before = batch->path.source == batch_.path.source &&
                         batch->path.destination == batch_.path.destination &&
                         batch->source_port == batch_.source_port && entrance_.adapter != nullptr &&
                         entrance_topology_ == endpoint_.environment().topology();
  batch_ = *batch;
  if (!as_before) prepare_for_new_addresses();
  unread_ = std::span(buffer_).first(batch_.size);
  ++work_;
  if (entrance_.adapter == nullptr) {
    unread_ = {};
  } else if (unread_.empty()) {
    entrance_.count(Count::network_malformed);
  }
  return true;
}

[[gnu::noinline]] void Inbox::prepare_for_new_addresses() {
  const adapter::IpPath& path = batch_.path;
  icrc_ = wire::Icrc::over_udp(path.source, path.destination, batch_.source_port);
  envelope_size_ = wire::ethernet_header_size + wire::udp_header_size +
                   (path.source.ipv4() ? wire::ipv4_header_size : wire::grh_size);
  entrance_topology_ = endpoint_.environment().topology();
  entrance_ = find_entrance();
}

/// None if the batch is to be dropped, which is then counted.
Inbox::Addressee Inbox::find_entrance() const {
  const adapter::SharedFabric& shared = endpoint_.environment().fabric();
  Addressee witness;
  for (AdapterState& adapter : shared.adapters()) {
    for (PortNumber number = 1; number <= adapter.port_count; ++number) {
      const adapter::PortRecord& port = adapter.port(number);
      if (port.link_layer != LinkLayer::ethernet) continue;
      if (witness.adapter == nullptr) witness = {&adapter, number};
      if (port.up && fabric::has_address(port, batch_.path.destination) &&
          fabric::is_foreign(shared, batch_.path.source)) {
        return {&adapter, number};
      }
    }
  }
  if (witness.adapter != nullptr) witness.count(Count::network_wrong_address);
  return {};
}

bool Inbox::next_packet(Arrival& arrival) {
  while (!unread_.empty()) {
    const std::span bytes =
        unread_.first(std::min<std::size_t>(batch_.packet_size, unread_.size()));
    unread_ = unread_.subspan(bytes.size());
    const auto position = static_cast<std::uint16_t>(
        static_cast<std::uint32_t>(bytes.data() - buffer_.data()) / batch_.packet_size);
    if (position != 0) ++work_;
    if (tapped(endpoint_.environment()) && !passed_tap_ &&
        !tap_arrival(
            endpoint_.environment(),
            {batch_.path, entrance_.adapter->index, entrance_.port, batch_.source_port, position},
            bytes))
      continue;
    if (!wire::decode_packet(bytes, arrival.head)) {
      entrance_.count(Count::network_malformed);
    } else if (!icrc_.recover_id(bytes, position)) {
      entrance_.count(Count::network_bad_icrc);
      entrance_.count(Count::receive_errors);
    } else {
      arrival.packets = 1;
      arrival.wants_ack = arrival.head.wants_ack;
      arrival.payload = bytes.subspan(wire::headers_size(arrival.head), arrival.head.payload_size);
      arrival.size = static_cast<std::uint32_t>(bytes.size());
      return true;
    }
  }
  return false;
}

/// Makes it the current one.
bool Inbox::next_arrival() {
  if (lookahead_) {
    current_ = std::exchange(lookahead_, {});
  } else if (!next_packet(current_)) {
    return false;
  }
  if (middle_after(current_.head.operation)) join_rest_of_message();
  return true;
}

[[gnu::flatten, gnu::noinline]] void Inbox::join_rest_of_message() {
  std::span<std::byte>& payload = current_.payload;
  while (next_packet(lookahead_) && continues(current_, lookahead_.head)) {
    const std::span more = lookahead_.payload;
    std::memmove(payload.data() + payload.size(), more.data(), more.size());
    payload = {payload.data(), payload.size() + more.size()};
    current_.tail = lookahead_.head;
    current_.wants_ack = current_.wants_ack || lookahead_.wants_ack;
    current_.size += lookahead_.size;
    current_.packets += std::exchange(lookahead_.packets, 0);
  }
}

/// False if it has to wait for a lock.
bool Inbox::finish_batch(Outbox& outbox, Instant now) {
  while (current_ || next_arrival()) {
    const Addressee to = find_addressee(current_.head.destination_qp);
    if (to.adapter == nullptr) {
      count_stray(entrance_, current_, Count::network_no_qp);
      acknowledge_for_former_qp(outbox, current_, now);
    } else if (deliver(outbox, to, current_, now) == Delivery::done) {
      if (!stuck_.empty()) unstick(to.qp());
    } else if (give_up_on(to.qp(), now)) {
      count_stray(to, current_, Count::network_qp_busy);
    } else {
      return false;
    }
    current_.packets = 0;
    blocked_since_ = never;
  }
  return true;
}

/// A QP whose lock's holder has been stopped makes the others wait only once.
[[gnu::cold, gnu::noinline]] bool Inbox::give_up_on(const QpRecord& qp, Instant now) {
  blocked_since_ = std::min(blocked_since_, now);
  if (now - blocked_since_ >= patience) stuck_.insert(&qp);
  return stuck_.contains(&qp);
}

[[gnu::cold, gnu::noinline]] void Inbox::unstick(const QpRecord& qp) { stuck_.erase(&qp); }

/// If it repeats one of the last packets that a QP acknowledged before it failed or was destroyed.
[[gnu::cold, gnu::noinline]] void Inbox::acknowledge_for_former_qp(Outbox& outbox,
                                                                   const Arrival& arrival,
                                                                   Instant now) const {
  const wire::Packet& packet = arrival.head;
  const auto& [given_at, given] = endpoint_.state().latest_of(packet.destination_qp);
  const Instant at = given_at.load();
  const adapter::UdpRoute& route = given.route;
  if (at != Instant{} && now - at < linger_time &&
      route.addressing.source_qp == packet.destination_qp &&
      route.addressing.service == packet.service && !wire::is_response(packet.operation) &&
      route.path.destination == batch_.path.source && packet.psn <= given.psn &&
      given.psn - packet.psn < most_repeated && arrival.wants_ack) {
    outbox.add(given);
  }
}

[[gnu::noinline]] void Inbox::send_owed(Outbox& outbox) {
  if (!owed_) return;
  outbox.add(owed_->acknowledgement);
  static_cast<void>(outbox.flush());
  owed_->qp->udp.owes_acknowledgement.store(false);
  owed_.reset();
}

void Inbox::run_answered() {
  const Addressee answered = std::exchange(answered_, {});
  if (answered.adapter != nullptr && answered.lives()) {
    endpoint_.run(*answered.adapter, answered.qp());
  }
}

}  // namespace softhca::link
