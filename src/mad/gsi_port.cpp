// Posting and polling on QP1 and QP0.
#include "mad/gsi_port.hpp"

#include "base/bytes.hpp"
#include "base/result.hpp"

namespace softhca::mad {
namespace {

constexpr std::uint32_t slot_size = grh_bytes + wire::mad_size;
constexpr std::uint32_t slot_count = GsiPort::receive_depth + GsiPort::send_depth;

}  // namespace

Result<GsiPort> GsiPort::open(const Adapter& adapter, PortId id, QpType type,
                              std::function<void()> on_activity) {
  SOFTHCA_LET(domain, adapter.create_domain());
  SOFTHCA_LET(cq, adapter.create_cq({.entries = slot_count}));
  SOFTHCA_LET(buffers, domain.allocate(std::size_t{slot_count} * slot_size, Access::local_write));
  SOFTHCA_LET(qp, domain.create_qp({.type = type,
                                    .send_cq = cq,
                                    .capacity = {send_depth, receive_depth, 1, 1},
                                    .port = id.number}));
  SOFTHCA_TRY(qp.make_ready({.qkey = wire::gsi_qkey}));

  GsiPort port;
  port.id_ = id;
  port.type_ = type;
  port.cq_ = cq;
  port.buffers_ = buffers;
  port.qp_ = qp;
  for (std::uint32_t number = 0; number < receive_depth; ++number) {
    SOFTHCA_TRY(port.post_receive(number));
  }
  for (std::uint32_t number = receive_depth; number < slot_count; ++number) {
    port.free_send_slots_.push_back(number);
  }
  cq.on_notification(std::move(on_activity));
  cq.arm();
  return port;
}

std::uint32_t GsiPort::post_queued() {
  std::uint32_t posted = 0;
  for (; !unsent_.empty() && !free_send_slots_.empty(); unsent_.pop_front()) {
    const auto& [route, mad] = unsent_.front();
    const std::uint32_t number = free_send_slots_.back();
    std::ranges::copy(mad, slot(number).begin());
    // One that is refused, since its GID has gone for instance, is lost like any datagram.
    if (qp_.post_send(
            {.id = number,
             .segments = {buffers_.segment(std::size_t{number} * slot_size, wire::mad_size)},
             .to = {route.address, route.qp, route.qkey, route.pkey_index}})) {
      free_send_slots_.pop_back();
      ++posted;
    }
  }
  return posted;
}

std::optional<Datagram> GsiPort::poll() {
  while (const auto completion = cq_.poll()) {
    if (completion->id >= receive_depth) {
      free_send_slots_.push_back(static_cast<std::uint32_t>(completion->id));
      if (completion->status != Status::success && qp_.query().state == QpState::sqe) {
        (void)qp_.modify({.state = QpState::rts});
      }
    } else if (completion->status != Status::flushed) {
      auto datagram = read(*completion);
      (void)post_receive(completion->id);
      if (datagram) return datagram;
    }
  }
  return std::nullopt;
}

std::optional<Datagram> GsiPort::read(const Completion& completion) const {
  if (completion.status != Status::success || completion.length != slot_size) return std::nullopt;
  const ByteView bytes = slot(completion.id);
  const auto sender = qp_.sender_of(completion, bytes);
  if (!sender) return std::nullopt;
  return Datagram{{id_.adapter, sender->address, sender->pkey_index, sender->qp},
                  load<wire::Mad>(bytes.data() + grh_bytes)};
}

std::span<std::byte> GsiPort::slot(std::uint64_t number) const {
  return buffers_.bytes().subspan(number * slot_size, slot_size);
}

Result<> GsiPort::post_receive(std::uint64_t number) const {
  return qp_.post_receive({number, {buffers_.segment(number * slot_size, slot_size)}});
}

}  // namespace softhca::mad
