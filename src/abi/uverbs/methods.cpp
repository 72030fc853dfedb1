#include "abi/uverbs/methods.hpp"

#include <rdma/rdma_user_ioctl_cmds.h>

namespace softhca::uverbs {
namespace {

using adapter::Attribute;
using adapter::Method;
using Role = Attribute::Role;

/// An ib_uverbs_ioctl_hdr, without the flexible array that C++ cannot hold.
struct MessageHeader {
  std::uint16_t length, object, method, count;
  std::uint64_t reserved;
  std::uint32_t driver, also_reserved;
};
static_assert(sizeof(MessageHeader) == sizeof(ib_uverbs_ioctl_hdr));

/// Its attributes follow, and then their long inputs.
struct Gathered {
  /// Where a `write` has its command.
  std::uint64_t request = RDMA_VERBS_IOCTL;
  MessageHeader header{};
};

/// As many as Linux lets a message have, which must fit a page.
constexpr std::size_t max_attributes = (4096 - sizeof(MessageHeader)) / sizeof(ib_uverbs_attr);

tl::unexpected<Reason> unknown() { return refuse(reasons::SystemError{EPROTONOSUPPORT}); }

const CoreMethod* find_core_method(const MessageHeader& header) {
  const auto found = std::ranges::find_if(core_methods(), [&](const CoreMethod& core) {
    return core.method.object == header.object && core.method.id == header.method;
  });
  return found != core_methods().end() ? &*found : nullptr;
}

const Method* find_method(const MessageHeader& header, const adapter::Model& model) {
  if (const CoreMethod* core = find_core_method(header)) return &core->method;
  const std::span<const Method> own = model.methods();
  const auto found = std::ranges::find_if(own, [&](const Method& method) {
    return method.object == header.object && method.id == header.method;
  });
  return found != own.end() ? &*found : nullptr;
}

const Attribute* find_attribute(const Method& method, std::uint16_t id) {
  const auto found = std::ranges::find(method.attributes, id, &Attribute::id);
  return found != method.attributes.end() ? &*found : nullptr;
}

std::span<ib_uverbs_attr> attributes_in(const void* message) {
  std::byte* start = pointer_to(address_of(message));
  return {reinterpret_cast<ib_uverbs_attr*>(start + sizeof(MessageHeader)),
          load<MessageHeader>(start).count};
}

bool is_input(Role role) { return role <= Role::provider_input; }
bool points_to_output(Role role) { return role == Role::output || role == Role::provider_output; }

bool fits(const Attribute& known, const ib_uverbs_attr& given, std::size_t inputs) {
  const bool lies_apart = given.len > sizeof given.data;
  switch (known.role) {
    case Role::number:
      return given.len != 0 && !lies_apart &&
             (given.len <= known.size || given.data >> 8 * known.size == 0);
    case Role::bytes:
    case Role::provider_input:
      return !lies_apart || (given.data <= inputs && given.len <= inputs - given.data);
    case Role::output: return given.len >= known.size;
    case Role::provider_output: return true;
    default: return given.len == 0;
  }
}

Result<> check_attributes(const Method& method, ByteView attributes, std::size_t inputs) {
  std::uint64_t seen = 0;
  const auto bit_of = [&](const Attribute& known) {
    return 1ULL << (&known - method.attributes.data());
  };
  for (std::size_t at = 0; at < attributes.size(); at += sizeof(ib_uverbs_attr)) {
    const auto given = load<ib_uverbs_attr>(&attributes[at]);
    const Attribute* known = find_attribute(method, given.attr_id);
    if (known == nullptr) continue;
    if ((seen & bit_of(*known)) != 0 || !fits(*known, given, inputs)) {
      return refuse(reasons::InvalidValue{Quantity::method_attribute, given.attr_id});
    }
    seen |= bit_of(*known);
  }
  for (const Attribute& known : method.attributes) {
    if (known.mandatory && (seen & bit_of(known)) == 0) {
      return refuse(reasons::InvalidValue{Quantity::method_attribute, known.id});
    }
  }
  return {};
}

Result<Request> request_of(const MessageHeader& header, const Method& method,
                           const adapter::Arguments& arguments) {
  if (const CoreMethod* core = find_core_method(header)) return core->parse(arguments);
  if (method.execute != nullptr) return CallModel{&method, arguments};
  if (!method.kind) return Nothing{};
  return Destroy{*method.kind, arguments.handle(method.attributes.front().id)};
}

}  // namespace

Result<Bytes> gather(const void* message, const adapter::Model& model) {
  if (message == nullptr) return refuse(reasons::BadMemory{0, false});
  const Gathered start{.header = load<MessageHeader>(static_cast<const std::byte*>(message))};
  const MessageHeader& header = start.header;
  if (header.count > max_attributes ||
      header.length != sizeof header + header.count * sizeof(ib_uverbs_attr)) {
    return refuse(reasons::InvalidValue{Quantity::command_size, header.length});
  }
  if (header.reserved != 0 || header.also_reserved != 0) return unknown();
  if (header.driver != model.identity().driver_id) {
    return refuse(reasons::InvalidValue{Quantity::model, header.driver});
  }
  const Method* method = find_method(header, model);
  if (method == nullptr) return unknown();

  Bytes gathered = to_bytes(start);
  const std::size_t inputs = sizeof start + header.count * sizeof(ib_uverbs_attr);
  gathered.resize(inputs);
  std::size_t at = sizeof start;
  for (ib_uverbs_attr given : attributes_in(message)) {
    const Attribute* known = find_attribute(*method, given.attr_id);
    if (known == nullptr && (given.flags & UVERBS_ATTR_F_MANDATORY) != 0) return unknown();
    const bool follows = known != nullptr && is_input(known->role) && given.len > sizeof given.data;
    const bool filled = known != nullptr && points_to_output(known->role) && given.len != 0;
    if ((follows || filled) && given.data == 0) return refuse(reasons::BadMemory{0, false});
    if (follows) {
      const std::size_t offset = gathered.size() - inputs;
      SOFTHCA_TRY(at_most(Quantity::command_size, offset + given.len, max_method_size));
      const std::byte* input = pointer_to(std::exchange(given.data, offset));
      gathered.insert(gathered.end(), input, input + given.len);
    }
    store(&gathered[std::exchange(at, at + sizeof given)], given);
  }
  return gathered;
}

void scatter(const Command& command, ByteView response, void* message) {
  for (ib_uverbs_attr& given : attributes_in(message)) {
    const Attribute* known = find_attribute(*command.method, given.attr_id);
    if (known == nullptr || known->role < Role::output) continue;
    const ByteView part = known->role == Role::provider_output
                              ? response.subspan(command.response.core_size)
                              : response.subspan(known->offset, known->size);
    if (points_to_output(known->role)) {
      std::ranges::copy(part, pointer_to(given.data));
      given.flags |= UVERBS_ATTR_F_VALID_OUTPUT;
    } else {
      given.data = load<std::uint32_t>(part.data());
    }
  }
}

int scatter_refusal(const Command& command, const Reason& reason, void* message) {
  const adapter::Firmware* firmware = command.method->firmware;
  for (const ib_uverbs_attr& given : attributes_in(message)) {
    const Attribute* known = find_attribute(*command.method, given.attr_id);
    if (firmware != nullptr && known != nullptr && known->role == Role::provider_output) {
      return firmware->report(reason, {pointer_to(given.data), given.len});
    }
  }
  return reason.error_number();
}

const Method* method_of(ByteView encoded, const adapter::Model& model) {
  if (load_prefix<std::uint64_t>(encoded) != Gathered{}.request) return nullptr;
  return find_method(load_prefix<Gathered>(encoded).header, model);
}

Result<Command> decode(ByteView encoded, const adapter::Model& model) {
  const Method* method = method_of(encoded, model);
  if (method == nullptr) return decode(encoded);
  const MessageHeader header = load_prefix<Gathered>(encoded).header;
  const std::size_t attributes_size = header.count * sizeof(ib_uverbs_attr);
  if (header.count > max_attributes || encoded.size() < sizeof(Gathered) + attributes_size) {
    return refuse(reasons::InvalidValue{Quantity::command_size, encoded.size()});
  }
  const ByteView attributes = encoded.subspan(sizeof(Gathered), attributes_size);
  const ByteView inputs = encoded.subspan(sizeof(Gathered) + attributes_size);
  SOFTHCA_TRY(check_attributes(*method, attributes, inputs.size()));
  const adapter::Arguments arguments(attributes, inputs);

  SOFTHCA_LET(request, request_of(header, *method, arguments));
  Command command{.request = request, .encoded = encoded, .method = method};
  ResponseBuffer& response = command.response;
  for (const Attribute& known : method->attributes) {
    if (known.role == Role::provider_input) {
      command.data = arguments.bytes(known.id);
    } else if (known.role == Role::event_file) {
      command.event_fd = arguments.descriptor(known.id);
    } else if (known.role == Role::provider_output) {
      response.provider_size = std::min<std::uint32_t>(arguments.length(known.id), max_method_size);
    } else if (known.role >= Role::output) {
      response.core_size = std::max<std::uint32_t>(response.core_size, known.offset + known.size);
    }
  }
  return command;
}

}  // namespace softhca::uverbs
