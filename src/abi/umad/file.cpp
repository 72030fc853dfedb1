#include "abi/umad/file.hpp"

namespace softhca::umad {

static_assert(max_transfer == subnet::Rmpp::max_message_size + sizeof(ib_user_mad_hdr));

File::~File() { remove_agents(); }

void File::remove_agents() {
  for (const auto& client : std::exchange(agents_, {})) {
    if (client) services_.clients().remove(*client);
  }
}

void File::adapter_removed(std::uint32_t index) {
  if (index != port_.node) return;
  removed_ = true;
  remove_agents();
  readiness_.keep_a_token();
}

Result<> File::write(control::Message& request, control::Message& reply) {
  const auto call = load_prefix<Call>(request.body);
  SOFTHCA_LET(in, call.operation == Operation::read ? Bytes{} : bytes_of<Call>(request));
  Bytes out;
  const Result<> done = execute(call, in, out);
  // A read has used up a token, whether or not it has taken a message.
  if (call.operation == Operation::read) readiness_.removed(unread_.size());
  if (removed_) readiness_.keep_a_token();
  return put(
      reply,
      Outcome{done ? 0 : done.error().error_number(), static_cast<std::uint32_t>(out.size())}, out);
}

Result<> File::execute(const Call& call, ByteView in, Bytes& out) {
  if (removed_) return refuse(reasons::DeviceFailed{});
  switch (call.operation) {
    case Operation::enable_pkey:
      if (used_) return refuse(reasons::InvalidValue{Quantity::command, raw(call.operation)});
      has_pkey_index_ = true;
      return {};
    case Operation::register_agent:
      return add_agent(widened(load_prefix<ib_user_mad_reg_req>(in))).map([&](std::uint32_t id) {
        out = to_bytes(id);
      });
    case Operation::register_agent2: {
      auto request = load_prefix<ib_user_mad_reg_req2>(in);
      const bool first = !used_;
      const Result<std::uint32_t> id = add_agent(request);
      // A caller with flags that we do not know is told those that we do.
      if (request.flags > IB_USER_MAD_REG_FLAGS_CAP) request.flags = IB_USER_MAD_REG_FLAGS_CAP;
      request.id = id.value_or(request.id);
      out = to_bytes(request);
      return id.map([&](std::uint32_t /*id*/) { has_pkey_index_ = has_pkey_index_ || first; });
    }
    case Operation::unregister_agent: {
      const auto id = load_prefix<std::uint32_t>(in);
      SOFTHCA_LET(client, agent(id));
      services_.clients().remove(client);
      agents_[id].reset();
      return {};
    }
    case Operation::write: return send(in);
    case Operation::read: return take(call.size, out);
  }
  return refuse(reasons::InvalidValue{Quantity::command, raw(call.operation)});
}

Result<std::uint32_t> File::add_agent(const ib_user_mad_reg_req2& request) {
  SOFTHCA_LET(registration, registration_of(request, port_));
  const auto id = static_cast<std::uint32_t>(
      std::ranges::find_if(agents_, [](const auto& client) { return !client; }) - agents_.begin());
  if (id == max_agents) return refuse(reasons::Exhausted{ObjectKind::mad_agent, max_agents});
  SOFTHCA_LET(client, services_.clients().add(registration, [this, id](subnet::Delivery news) {
    queue(id, std::move(news));
  }));
  agents_[id] = client;
  used_ = true;
  return id;
}

Result<subnet::ClientId> File::agent(std::uint32_t id) const {
  const std::optional<subnet::ClientId> client = id < max_agents ? agents_[id] : std::nullopt;
  if (!client) return refuse(reasons::NoSuchObject{ObjectKind::mad_agent, id});
  return *client;
}

Result<> File::send(ByteView written) {
  if (written.size() < header_size() + wire::RmppHeader::end) {
    return refuse(reasons::InvalidValue{Quantity::message_size, written.size()});
  }
  const auto header = load_prefix<ib_user_mad_hdr>(written.first(header_size()));
  if (header.id < max_agents && !agents_[header.id]) return refuse(reasons::SystemError{EIO});
  SOFTHCA_LET(client, agent(header.id));
  const subnet::MadAddress mad_address = mad_address_of(header, port_);
  adapter::Adapter& adapter = services_.core().adapters()[port_.node];
  SOFTHCA_TRY(adapter.check_alive());
  SOFTHCA_TRY(adapter.check(mad_address.address));
  SOFTHCA_TRY(at_most(Quantity::pkey_index, mad_address.pkey_index,
                      adapter.ports()[port_.port - 1].pkeys().size() - 1));
  return services_.clients().send(
      client, mad_address, {written.begin() + header_size(), written.end()},
      {std::chrono::milliseconds(header.timeout_ms), header.retries}, services_.core().now());
}

void File::queue(std::uint32_t agent, subnet::Delivery delivery) {
  // A program waits for the end of each request, so that is never dropped.
  if (!delivery.timed_out && (unread_.size() >= max_unread || unread_bytes_ >= max_unread_bytes))
    return;
  if (delivery.timed_out) {
    delivery.message =
        Bytes(delivery.message.begin(), delivery.message.begin() + wire::mad_header_size);
  }
  ib_user_mad_hdr header = header_of(delivery.mad_address);
  header.id = agent;
  header.status = delivery.timed_out ? ETIMEDOUT : 0;
  header.length = static_cast<std::uint32_t>(header_size() + delivery.message.size());
  unread_bytes_ += delivery.message.size();
  unread_.push_back({header, std::move(delivery.message)});
  readiness_.added();
}

/// A message that does not fit stays, and the reader gets its first segment to learn its size.
Result<> File::take(std::size_t room, Bytes& out) {
  if (unread_.empty()) return refuse(reasons::NoEvent{});
  const auto& [header, message] = unread_.front();
  const std::size_t first_segment = std::min(message.size(), wire::mad_size);
  if (room < header_size() + first_segment) {
    return refuse(reasons::InvalidValue{Quantity::message_size, room});
  }
  const bool fits = room >= header.length;
  const ByteView head = bytes_in(header).first(header_size());
  out.assign(head.begin(), head.end());
  out.insert(out.end(), message.begin(), fits ? message.end() : message.begin() + first_segment);
  if (!fits) return refuse(reasons::ShortCommand{static_cast<std::uint32_t>(room), header.length});
  unread_bytes_ -= message.size();
  unread_.pop_front();
  return {};
}

}  // namespace softhca::umad
