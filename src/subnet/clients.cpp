#include "subnet/clients.hpp"

#include "base/big_endian.hpp"
#include "base/result.hpp"

namespace softhca::subnet {
namespace {

using wire::MadClass;

constexpr std::size_t transaction_offset = 8;

bool serves(const Registration& client, PortAddress port, MadClass kind, std::uint8_t version,
            std::uint32_t oui) {
  return client.port == port && client.management_class == kind &&
         client.class_version == version && (!wire::has_oui(kind) || client.oui == oui);
}

}  // namespace

Result<> Clients::check(const Registration& wanted) const {
  constexpr std::uint8_t last_class = 0x4f, last_version = 0x82;
  const MadClass kind = wanted.management_class;
  const fabric::SubnetPort* port = subnet_.find(wanted.port);
  // Ethernet has no QP0. A virtual function's can be opened, as most tools do, and not used.
  const LinkLayer link_layer = fabric::adapter_port_at(subnet_.shared(), wanted.port).link_layer;
  if (wanted.on_qp0 && port == nullptr &&
      (link_layer == LinkLayer::ethernet || wanted.methods.any())) {
    return refuse(reasons::SystemError{EPROTONOSUPPORT});
  }
  if (kind == MadClass{}) return {};
  if ((raw(kind) > last_class && kind != MadClass::directed) ||
      wire::is_smp(kind) != wanted.on_qp0 || wanted.class_version > last_version ||
      (wire::has_oui(kind) && wanted.oui == 0) ||
      (wanted.whole_messages && wire::rmpp_data_offset(kind) == 0)) {
    return refuse(reasons::InvalidValue{Quantity::management_class, raw(kind)});
  }
  const bool built_in = kind == MadClass::connection_management
                            ? wanted.methods[raw(wire::MadMethod::send)]
                            : kind == MadClass::administration &&
                                  wanted.methods[raw(wire::MadMethod::get)] && port != nullptr &&
                                  subnet_.hosts_manager(*port);
  const auto rival = [&](const auto& entry) {
    const Registration& other = entry.second.registration;
    return serves(other, wanted.port, kind, wanted.class_version, wanted.oui) &&
           (other.methods & wanted.methods).any();
  };
  if (built_in || std::ranges::any_of(clients_, rival)) {
    return refuse(reasons::InvalidValue{Quantity::management_class, raw(kind)});
  }
  return {};
}

Result<ClientId> Clients::add(const Registration& registration, Listener listener) {
  SOFTHCA_TRY(check(registration));
  // As on Linux, the top byte of a transaction id is left to the tunnel of virtual functions.
  constexpr std::uint32_t highest_id = (1U << 24) - 1;
  do {
    last_id_ = last_id_ % highest_id + 1;
  } while (clients_.contains(ClientId{last_id_}));
  clients_.emplace(ClientId{last_id_}, Client{registration, std::move(listener)});
  return ClientId{last_id_};
}

void Clients::remove(ClientId id) {
  auto request = requests_.lower_bound({id, 0, {}});
  while (request != requests_.end() && std::get<ClientId>(request->first) == id) take(request++);
  clients_.erase(id);
}

Clients::Request Clients::take(Requests::iterator request) {
  deadlines_.erase({request->second.deadline, request->first});
  request_bytes_ -= request->second.message.size();
  return std::move(requests_.extract(request).mapped());
}

Result<> Clients::transmit(ClientId id, const MadAddress& mad_address, const Bytes& message,
                           Instant now) {
  const Registration& client = clients_.at(id).registration;
  const auto mad = load_prefix<wire::Mad>(message);
  const MadClass kind = wire::header_of(mad).management_class;
  if (client.on_qp0 && subnet_.find(client.port) == nullptr)
    return refuse(reasons::SystemError{EPERM});
  if (client.whole_messages && wire::rmpp_header_of(mad).active) {
    if (message.size() < wire::rmpp_data_offset(kind)) {
      return refuse(reasons::InvalidValue{Quantity::message_size, message.size()});
    }
    return rmpp_.send(mad_address, message, now);
  }
  SOFTHCA_TRY(at_most(Quantity::message_size, message.size(), wire::mad_size));
  // The receiver drops what comes on the wrong QP for its class.
  return wire::is_smp(kind) == client.on_qp0 ? forwarder_.send(mad_address, mad) : Result<>{};
}

Result<> Clients::send(ClientId id, MadAddress mad_address, Bytes message, RetryPolicy retry_policy,
                       Instant now) {
  mad_address.local = clients_.at(id).registration.port;
  mad_address.address.port = mad_address.local.port;
  if (!wire::is_response(wire::header_of(load_prefix<wire::Mad>(message)))) {
    store(&message[transaction_offset], Be32(raw(id)));
  }
  if (retry_policy.timeout == Duration{}) return transmit(id, mad_address, message, now);

  const wire::MadHeader header = wire::header_of(load_prefix<wire::Mad>(message));
  const RequestKey key{id, header.transaction, header.management_class};
  if (const auto known = requests_.find(key); known != requests_.end()) {
    // One who does RMPP alone sends each segment under the same id.
    if (clients_.at(id).registration.whole_messages ||
        !wire::rmpp_header_of(load_prefix<wire::Mad>(message)).active) {
      return refuse(reasons::InvalidValue{Quantity::command, header.transaction});
    }
    take(known);
  }
  if (requests_.size() == max_requests || request_bytes_ + message.size() > Rmpp::max_bytes) {
    return refuse(reasons::QueueFull{max_requests});
  }
  SOFTHCA_TRY(transmit(id, mad_address, message, now));
  request_bytes_ += message.size();
  requests_.emplace(
      key, Request{mad_address, std::move(message), retry_policy, now + retry_policy.timeout});
  deadlines_.emplace(now + retry_policy.timeout, key);
  return {};
}

std::optional<ClientId> Clients::addressee_of(const MadAddress& back, const wire::Mad& mad) const {
  const wire::MadHeader header = wire::header_of(mad);
  if (wire::is_response(header)) {
    const auto asker = clients_.find(static_cast<ClientId>(header.transaction >> 32));
    const bool here = asker != clients_.end() && asker->second.registration.port == back.local;
    return here ? std::optional(asker->first) : std::nullopt;
  }
  for (const auto& [id, client] : clients_) {
    if (client.registration.methods[raw(header.method)] &&
        serves(client.registration, back.local, header.management_class, header.class_version,
               wire::oui_of(mad))) {
      return id;
    }
  }
  return std::nullopt;
}

bool Clients::deliver(const MadAddress& back, const wire::Mad& mad, Instant now) {
  const std::optional<ClientId> id = addressee_of(back, mad);
  if (!id) return false;
  const Client& client = clients_.at(*id);
  const bool segment = wire::rmpp_header_of(mad).active;
  const bool assembled = segment && client.registration.whole_messages;
  std::optional<Bytes> message = assembled ? rmpp_.receive(back, mad, now) : to_bytes(mad);
  if (!message) return true;

  if (const wire::MadHeader header = wire::header_of(mad); wire::is_response(header)) {
    const auto request = requests_.find({*id, header.transaction, header.management_class});
    if (request != requests_.end()) {
      take(request);
    } else if (!segment || assembled) {
      return true;
    }
  }
  client.listener({back, std::move(*message)});
  return true;
}

Instant Clients::step(Instant now) {
  while (!deadlines_.empty() && deadlines_.begin()->first <= now) {
    const RequestKey key = deadlines_.begin()->second;
    const ClientId id = std::get<ClientId>(key);
    Request& request = requests_.at(key);
    if (request.retry_policy.retries == 0) {
      Request over = take(requests_.find(key));
      clients_.at(id).listener({over.mad_address, std::move(over.message), true});
      continue;
    }
    --request.retry_policy.retries;
    deadlines_.erase(deadlines_.begin());
    request.deadline = now + request.retry_policy.timeout;
    deadlines_.emplace(request.deadline, key);
    (void)transmit(id, request.mad_address, request.message, now);
  }
  return deadlines_.empty() ? never : deadlines_.begin()->first;
}

}  // namespace softhca::subnet
