// Capture and faults on the link to other machines.
#include "link/tap/udp_tap.hpp"
#include "link/tap/notices.hpp"
#include "wire/frame.hpp"

namespace softhca::link {
namespace {

using fabric::Tap;

fabric::TrafficClass class_of(const wire::Packet& packet) {
  switch (packet.service) {
    case wire::Service::rc: return fabric::TrafficClass::rc;
    case wire::Service::uc: return fabric::TrafficClass::uc;
    case wire::Service::xrc: return fabric::TrafficClass::xrc;
    default:
      return raw(packet.destination_qp) <= raw(QpType::gsi) ? fabric::TrafficClass::mad
                                                            : fabric::TrafficClass::ud;
  }
}

class Crossing {
 public:
  Crossing(const queues::Environment& environment, const UdpCrossing& crossing,
           std::span<std::byte> packet, bool inbound)
      : environment_(environment),
        fabric_(environment.fabric()),
        crossing_(crossing),
        packet_(packet),
        icrc_(wire::Icrc::over_udp(crossing.path.source, crossing.path.destination,
                                   crossing.source_port)),
        now_(environment.surroundings().now()),
        occasion_{.tap = Tap::packets,
                  .place = {crossing.adapter, crossing.port},
                  .peer = {fabric::Place::network},
                  .inbound = inbound} {}

  bool pass() {
    if (occasion_.inbound) crossing_.ipv4_id = icrc_.recover_id(packet_).value_or(0);
    judge();
    if (fate_.corrupted != nullptr) corrupt();
    record();
    if (const fabric::Rule* cause = fate_.lost != nullptr ? fate_.lost : fate_.corrupted) {
      blame(*cause);
      return fate_.lost == nullptr;
    }
    if (fate_.waits() || fate_.duplicated != nullptr) hand_over();
    return !fate_.waits();
  }

 private:
  /// What is no packet is only recorded.
  void judge() {
    const auto packet = wire::decode_packet(packet_);
    if (!packet) return;
    occasion_.qp = raw(occasion_.inbound ? packet->destination_qp : crossing_.sender);
    occasion_.type = class_of(*packet);
    occasion_.opcode = fabric::class_of(*packet);
    is_answer_ = wire::is_response(packet->operation);
    const adapter::QpRecord& qp = fabric_.adapters()[crossing_.adapter].qp(*occasion_.qp);
    if (*occasion_.qp != 0 && qp.identity.load() == *occasion_.qp) occasion_.process = qp.owner;
    // Datagrams that arrive come from many senders, whose PSNs have nothing in common.
    if (!occasion_.inbound || packet->service != wire::Service::ud) {
      using enum fabric::Position::Sequence;
      occasion_.position = {crossing_.adapter, *occasion_.qp,
                            occasion_.inbound == is_answer_ ? sent_psn : received_psn,
                            packet->psn.value()};
    }
    const std::size_t size =
        wire::ethernet_header_size + wire::udp_header_size + packet_.size() +
        (crossing_.path.source.ipv4() ? wire::ipv4_header_size : wire::grh_size);
    fate_ = fabric::tap_state_of(fabric_).faults.judge(occasion_, static_cast<std::uint32_t>(size),
                                                       now_, fabric_.state().seed);
    trace_fate(environment_, occasion_, fate_, now_);
    using Way = fabric::Stream::Way;
    stream_ = {occasion_.inbound ? Way::arriving : Way::departing, packet->destination_qp};
    if (!is_answer_) fabric::tap_state_of(fabric_).keep_behind_answers(stream_, fate_, now_);
  }

  /// Without the IPv4 ID a receiver would miss one flip in 65,536.
  void corrupt() {
    do {
      flip_bit(packet_, fate_.chance);
    } while (icrc_.recover_id(packet_));
  }

  /// Only a diagnosis, so it does without the QP's lock.
  void blame(const fabric::Rule& cause) const {
    adapter::QpRecord& qp = fabric_.adapters()[crossing_.adapter].qp(*occasion_.qp);
    if (*occasion_.qp != 0 && qp.identity.load() == *occasion_.qp) {
      qp.sending.last_drop = cause.reason();
    }
  }

  void record() const {
    if (!is_tapped(fabric_, Tap::capture)) return;
    const adapter::IpPath& path = crossing_.path;
    // A socket shows neither MAC address.
    const Mac own = fabric_.adapters()[crossing_.adapter].port(crossing_.port).mac;
    const wire::Envelope envelope{
        .link_layer = LinkLayer::ethernet,
        .destination_mac = occasion_.inbound ? own : Mac{},
        .source = {path.source, GidType::roce_v2, no_vlan, occasion_.inbound ? Mac{} : own},
        .global = GlobalRoute{.destination = path.destination,
                              .hop_limit = path.hop_limit,
                              .traffic_class = path.traffic_class},
        .udp_source_port = crossing_.source_port,
        .ipv4_id = crossing_.ipv4_id};
    std::array<std::byte, wire::max_envelope_size + wire::max_packet_size> buffer;
    const std::span packet =
        std::span(buffer).last(std::min<std::size_t>(packet_.size(), wire::max_packet_size));
    std::copy_n(packet_.begin(), packet.size(), packet.begin());
    record_frame(environment_, occasion_, fate_, now_, wire::wrap_in_place(envelope, packet));
  }

  void hand_over() const {
    std::array<std::byte, wire::max_packet_size> buffer;
    const std::span copy = std::span(buffer).first(packet_.size());
    std::ranges::copy(packet_, copy.begin());
    // It will leave alone.
    if (!occasion_.inbound) icrc_.seal(copy, 0);
    hold_up(environment_, occasion_.inbound ? NoticeKind::arrival : NoticeKind::departure, stream_,
            is_answer_, fate_, now_, bytes_in(crossing_), copy);
  }

  const queues::Environment& environment_;
  const adapter::SharedFabric& fabric_;
  UdpCrossing crossing_;
  std::span<std::byte> packet_;
  wire::Icrc icrc_;
  Instant now_;
  fabric::Occasion occasion_;
  fabric::Fate fate_;
  fabric::Stream stream_{};
  bool is_answer_ = false;
};

}  // namespace

[[gnu::noinline]] bool tap_departure(const queues::Environment& environment,
                                     const UdpCrossing& crossing, std::span<std::byte> packet) {
  return Crossing(environment, crossing, packet, false).pass();
}

[[gnu::noinline]] bool tap_arrival(const queues::Environment& environment,
                                   const UdpCrossing& crossing, std::span<std::byte> packet) {
  return Crossing(environment, crossing, packet, true).pass();
}

}  // namespace softhca::link
