#include "subnet/membership_client.hpp"

#include "base/result.hpp"

namespace softhca::subnet {
namespace {

using wire::MemberRecord;

constexpr RetryPolicy join_retry_policy{std::chrono::milliseconds(750), 3};
constexpr std::size_t max_overheard = 1U << 16;

}  // namespace

void MembershipClient::join(PortId port, const MemberRecord& record, Answer answer) {
  const Result<> asked =
      ask(port, wire::MadMethod::set, MemberRecord::to_name | MemberRecord::to_create, record);
  if (asked) {
    waiting_[last_transaction_] = std::move(answer);
  } else {
    failed_.emplace_back(std::move(answer), asked.error());
  }
}

void MembershipClient::leave(PortId port, const MemberRecord& record) {
  (void)ask(port, wire::MadMethod::remove, MemberRecord::to_name, record);
}

void MembershipClient::report_failures() {
  for (const auto& [answer, reason] : std::exchange(failed_, {})) answer(refuse(reason));
}

void MembershipClient::overhear(PortAddress port, const wire::Mad& response) {
  const wire::MadHeader header = wire::header_of(response);
  if (header.attribute != raw(wire::RecordKind::member) || header.status != 0) return;
  const auto record =
      wire::unpack_from<MemberRecord>(ByteView(response).subspan(wire::record_offset));
  if (!network_.port({port.node, port.port}).find_gid(record.port)) return;
  if (header.method == wire::MadMethod::get_response && overheard_.size() < max_overheard) {
    overheard_[{port, record.group}] = record;
  }
  const auto known = overheard_.find({port, record.group});
  const bool left = raw(header.method) == (raw(wire::MadMethod::remove) | wire::response_bit);
  if (!left || known == overheard_.end()) return;
  known->second.join_state &= static_cast<std::uint8_t>(~record.join_state);
  if (known->second.join_state == 0) overheard_.erase(known);
}

void MembershipClient::leave_all(std::uint32_t adapter, std::uint32_t physical) {
  std::erase_if(overheard_, [&](const auto& entry) {
    const PortAddress port = entry.first.first;
    if (port.node != adapter) return false;
    // The physical function speaks for it, so that this works also if its own link is down.
    leave({physical, port.port}, entry.second);
    return true;
  });
}

Result<ClientId> MembershipClient::client_at(PortAddress port) {
  if (const auto known = client_ids_.find(port); known != client_ids_.end()) return known->second;
  SOFTHCA_LET(id, clients_.add({.port = port}, [this](const Delivery& news) { hear(news); }));
  return client_ids_[port] = id;
}

Result<> MembershipClient::ask(PortId port, wire::MadMethod method, std::uint64_t components,
                               const MemberRecord& record) {
  const mad::PortInfo& info = network_.port(port);
  if (!info.active) return refuse(reasons::PortDown{port.number});
  SOFTHCA_LET(client, client_at(PortAddress::of_adapter(port.adapter, port.number)));
  wire::Mad mad{};
  wire::set_header(mad, {.management_class = wire::MadClass::administration,
                         .class_version = wire::administration_version,
                         .method = method,
                         .transaction = ++last_transaction_,
                         .attribute = raw(wire::RecordKind::member)});
  wire::set_administration_header(mad, {.components = components});
  wire::pack_into(std::span(mad).subspan(wire::record_offset), record);
  return clients_.send(client,
                       {.address = {.lid = info.manager_lid},
                        .pkey_index = info.find_pkey(default_pkey).value_or(0),
                        .qp = wire::gsi_qpn},
                       to_bytes(mad), join_retry_policy, network_.now());
}

void MembershipClient::hear(const Delivery& delivery) {
  const auto mad = load_prefix<wire::Mad>(delivery.message);
  const wire::MadHeader header = wire::header_of(mad);
  const auto waiting = waiting_.extract(static_cast<std::uint32_t>(header.transaction));
  if (!waiting) return;
  if (delivery.timed_out || header.status != 0) {
    waiting.mapped()(refuse(reasons::SystemError{delivery.timed_out ? ETIMEDOUT : EINVAL}));
  } else {
    waiting.mapped()(wire::unpack_from<MemberRecord>(ByteView(mad).subspan(wire::record_offset)));
  }
}

}  // namespace softhca::subnet
