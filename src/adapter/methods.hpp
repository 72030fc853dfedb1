// How a method of the ioctl ABI is described, and what a model needs to bring methods of its own.
#pragma once

#include <functional>
#include <span>
#include <string_view>

#include "adapter/queues.hpp"

namespace softhca::adapter {

/// A message does not say what its attributes are, so each method lists them.
struct Attribute {
  enum class Role : std::uint8_t {
    /// Of at most `size` bytes.
    number,
    bytes,
    /// The provider's part of the command.
    provider_input,
    // These have no length, and lie in the attribute itself.
    handle,
    descriptor,
    /// The descriptor that is to get an object's events.
    event_file,
    // These are `size` bytes of the response, from `offset` on.
    output,
    new_handle,
    new_descriptor,
    /// The provider's part of the response.
    provider_output,
  };

  std::uint16_t id;
  Role role;
  bool mandatory = true;
  std::uint8_t size = sizeof(std::uint32_t);
  std::uint8_t offset = 0;

  [[nodiscard]] constexpr Attribute optional() const { return {id, role, false, size, offset}; }
};

constexpr Attribute word_in(std::uint16_t id) { return {id, Attribute::Role::number}; }
constexpr Attribute long_word_in(std::uint16_t id) {
  return {id, Attribute::Role::number, true, 8};
}
constexpr Attribute handle_in(std::uint16_t id) { return {id, Attribute::Role::handle}; }
/// A response starts with it.
constexpr Attribute handle_out(std::uint16_t id) { return {id, Attribute::Role::new_handle}; }
constexpr Attribute bytes_out(std::uint16_t id, std::uint8_t offset, std::uint8_t size) {
  return {id, Attribute::Role::output, true, size, offset};
}

/// The attributes of one call, which have been checked against its method's list.
class Arguments {
 public:
  /// An ib_uverbs_attr's `data` is an offset in `inputs`, if it stands for more than 8 bytes.
  Arguments(ByteView attributes, ByteView inputs) : attributes_(attributes), inputs_(inputs) {}

  [[nodiscard]] bool has(std::uint16_t id) const { return !find(id).empty(); }
  /// Empty if it is absent.
  [[nodiscard]] ByteView bytes(std::uint16_t id) const;
  /// The room for an output.
  [[nodiscard]] std::uint16_t length(std::uint16_t id) const;
  // 0 if it is absent.
  [[nodiscard]] std::uint64_t long_word(std::uint16_t id) const;
  [[nodiscard]] std::uint32_t word(std::uint16_t id) const {
    return static_cast<std::uint32_t>(long_word(id));
  }
  [[nodiscard]] Handle handle(std::uint16_t id) const { return Handle{word(id)}; }
  /// -1 if it is absent.
  [[nodiscard]] int descriptor(std::uint16_t id) const {
    return has(id) ? static_cast<int>(word(id)) : -1;
  }

 private:
  [[nodiscard]] ByteView find(std::uint16_t id) const;

  ByteView attributes_, inputs_;
};

/// A descriptor from which a program reads events, one at a time.
class EventSink {
 public:
  virtual void post(const void* source, Bytes event) = 0;
  /// Takes back its unread events.
  virtual void withdraw(const void* source) = 0;

 protected:
  ~EventSink() = default;
};

/// A call of a model's own method, in the fabric's owner.
class MethodCall {
 public:
  MethodCall(Context& caller, const Arguments& given) : context(caller), arguments(given) {}

  /// For the method's `new_descriptor`. A read needs room for `event_size` bytes. If it `merges`,
  /// events are cut to that size, and a source has one unread event at most.
  virtual Result<> open_event_file(std::uint32_t event_size, bool merges) = 0;
  /// The one that the method's `event_file` names.
  virtual Result<std::weak_ptr<EventSink>> event_file() = 0;
  /// A copy of `MethodNeeds::descriptor`.
  virtual UniqueFd take_descriptor() = 0;
  /// For CQs whose events the model takes itself, when `on_event` tells it to.
  virtual std::shared_ptr<CompletionChannel> open_channel(std::function<void()> on_event) = 0;

  Context& context;
  const Arguments& arguments;

 protected:
  ~MethodCall() = default;
};

struct MethodResponse {
  /// What the method's outputs are cut from.
  Bytes fields;
  Bytes provider;
  /// It holds what `MethodNeeds` has asked for.
  const Object* made = nullptr;
};

/// What the program has to get ready before the fabric's owner can execute a method.
struct MethodNeeds {
  /// Memory that the new object stands for. It is checked, and `FindMemory` then gives it.
  std::optional<memory::AddressRange> memory;
  bool writable = false;
  /// They lie among the program's other data, for all that we know.
  std::vector<Ring> rings;
  int descriptor = -1;
};

using FindMemory = std::function<Result<memory::AddressRange>(Handle)>;

/// For methods whose provider parts are a command to the adapter's firmware, and its answer.
struct Firmware {
  std::uint16_t (*opcode_in)(ByteView command);
  /// Empty if it has none.
  std::string_view (*name_of)(std::uint16_t opcode);
  /// Puts a refusal into the answer, which may be short, and gives the call's errno.
  int (*report)(const Reason& reason, std::span<std::byte> answer);
};

inline Result<> check_firmware_commands(bool taken) {
  if (taken) return {};
  return refuse(reasons::FirmwareCommandsOff{});
}

struct Method {
  std::uint16_t object, id;
  /// What the program has called.
  std::string_view verb;
  std::span<const Attribute> attributes;

  // The rest is for a model's own methods.
  /// Of the object that gets its `needs`. Without `execute` it destroys the one that its first
  /// attribute names, and without either it has nothing to do.
  std::optional<ObjectKind> kind;
  Result<MethodResponse> (*execute)(MethodCall& call) = nullptr;
  Result<MethodNeeds> (*needs)(const Arguments& arguments, const FindMemory& find) = nullptr;
  const Firmware* firmware = nullptr;
};

}  // namespace softhca::adapter
