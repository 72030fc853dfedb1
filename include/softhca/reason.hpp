// Why something was refused, failed or dropped: typed values with the numbers involved.
#pragma once

#include <array>
#include <cerrno>
#include <cstddef>
#include <cstring>
#include <optional>
#include <string>
#include <tl/expected.hpp>
#include <type_traits>

#include "softhca/types.hpp"

namespace softhca {

enum class ObjectKind : std::uint8_t {
  protection_domain,
  xrc_domain,
  region,
  window,
  completion_channel,
  completion_queue,
  shared_receive_queue,
  queue_pair,
  multicast_group,
  multicast_member,
  flow,
  address_handle,
  work_queue,
  indirection_table,
  device_memory,
  indirect_key,
  /// What a firmware command has made, and memory that such commands can name.
  firmware_object,
  user_memory,
  mac_entry,
  vlan_entry,
  process,
  cm_id,
  cm_channel,
  mad_agent,
};

/// The argument or attribute that a refusal is about.
enum class Quantity : std::uint8_t {
  adapters,
  model,
  virtual_functions,
  port,
  send_requests,
  receive_requests,
  send_segments,
  receive_segments,
  inline_bytes,
  send_stride,
  cq_entries,
  completion_vector,
  srq_limit,
  qp_type,
  qp_state,
  qp_number,
  qp_flags,
  attribute_mask,
  pkey_index,
  gid_index,
  gid_family,
  mtu,
  migration_state,
  initiator_depth,
  responder_depth,
  access_flags,
  region_address,
  region_length,
  window_type,
  multicast_gid,
  multicast_lid,
  flow_rule,
  queue_address,
  opcode,
  command,
  flags,
  pkey,
  port_space,
  private_data,
  address_family,
  address_size,
  address_scope,
  option_size,
  command_size,
  reject_reason,
  timeout,
  event,
  unread_events,
  switches,
  switch_index,
  cable_index,
  management_class,
  message_size,
  hop_count,
  method_attribute,
  alignment,
  dmabuf,
  key_parts,
  key_mode,
  user_memory_end,
  subscriptions,
  firmware_feature,
};

/// A call on an rdma_cm id.
enum class CmCall : std::uint8_t {
  set_option,
  bind,
  resolve_address,
  resolve_route,
  join_multicast,
  listen,
  connect,
  accept,
  establish,
  reject,
  notify,
  disconnect,
  init_qp_attributes,
};

/// What a key was presented for. It decides the status at both ends.
enum class KeyUse : std::uint8_t { request, receive, remote };

enum class KeyFault : std::uint8_t {
  unknown,
  other_domain,
  other_qp,
  out_of_range,
  no_access,
  /// Of an indirect key.
  bad_layout,
};

enum class WindowFault : std::uint8_t {
  unknown_window,
  wrong_type,
  other_domain,
  other_qp,
  already_bound,
  unknown_region,
  region_forbids,
  out_of_range,
  too_many_parts,
};

/// Each reason is a plain struct. `error`, where present, is its errno; the rest give EINVAL.
namespace reasons {

struct None {};

// Verbs.
struct AboveLimit {
  Quantity what;
  std::uint64_t asked, limit;
};
struct InvalidValue {
  Quantity what;
  std::uint64_t value;
};
struct Unsupported {
  static constexpr int error = EOPNOTSUPP;
  Quantity what;
  std::uint64_t value;
};
struct PrivilegedOnly {
  Quantity what;
  std::uint64_t value;
};
struct Exhausted {
  static constexpr int error = ENOMEM;
  ObjectKind what;
  std::uint64_t limit;
};
struct NoSuchObject {
  ObjectKind what;
  std::uint32_t number;
};
struct UnknownHandle {
  static constexpr int error = ENOENT;
  ObjectKind what;
  std::uint32_t number;
};
struct InUse {
  static constexpr int error = EBUSY;
  ObjectKind what;
  std::uint32_t users;
};
struct BadTransition {
  QpType type;
  QpState from, to;
};
struct WrongAttributes {
  QpType type;
  QpState from, to;
  std::uint32_t missing, surplus;  ///< Bits of ibv_qp_attr_mask.
};
struct WrongCurrentState {
  QpState stated, actual;
};
struct StillDraining {};
struct PortsDiffer {
  PortNumber of_address, of_qp;
};
struct GrhRequired {
  PortNumber port;
};
struct EmptyGidEntry {
  PortNumber port;
  std::uint8_t index;
};
struct WrongLinkLayer {
  PortNumber port;
  LinkLayer needed;
};
struct BadMemory {
  static constexpr int error = EFAULT;
  std::uint64_t address;
  bool mapped;  ///< If so, it lacks the protection that the access needs.
};
/// Addresses that are mapped, and have no pages that an adapter could pin.
struct NoPages {
  static constexpr int error = EFAULT;
  enum class Cause : std::uint8_t {
    inaccessible,
    /// The same, in a process that uses a GPU.
    gpu,
    beyond_file,
    device,
  };
  std::uint64_t address;
  Cause cause;
};
struct NoXrcDomain {
  static constexpr int error = EAGAIN;
};
struct XrcDomainExists {};
struct QueueFull {
  static constexpr int error = ENOMEM;
  std::uint32_t depth;
};
struct ShortCommand {
  static constexpr int error = ENOSPC;
  std::uint32_t given, needed;
};
struct DeviceFailed {
  static constexpr int error = EIO;
};
struct FirmwareCommandsOff {
  static constexpr int error = EOPNOTSUPP;
};
struct TooManyFunctions {
  static constexpr int error = ERANGE;
  std::uint32_t asked, total;
};
struct FunctionsEnabled {
  static constexpr int error = EBUSY;
  std::uint32_t count;
};
struct SystemError {
  int number;
};
/// Somebody is using the object this instant. Nothing is lost by asking again.
struct Busy {
  static constexpr int error = EAGAIN;
};

/// A fault that the user asked for.
struct Injected {
  /// Its number in `softhca fault list`.
  std::uint32_t fault;
  /// The errno of a verb, or the status of a request.
  std::uint16_t number;
  Status status;
  /// The first word of its spec.
  std::array<char, 16> kind;
};

// Requests that complete with an error.
struct KeyRefused {
  KeyUse use;
  KeyFault fault;
  Access wanted;
  std::uint32_t key;
  std::uint64_t address, length;
};
struct MemoryUnreachable {
  KeyUse use;
  std::uint64_t address;
};
/// A key was used for pages that its program has discarded. The access succeeds.
struct StaleKey {
  enum class Cause : std::uint8_t { none, unmapped, mapped_over, advised_away };
  std::uint64_t address;
  Lkey key;
  std::uint32_t owner;
  Cause cause;
};
struct MalformedEntry {
  std::uint32_t index;
};
struct OpcodeNotAllowed {
  Opcode opcode;
  QpType type;
};
struct BadMessageLength {
  std::uint64_t length, limit;
};
struct WindowRefused {
  Opcode opcode;
  WindowFault fault;
  std::uint32_t key;
};
struct ReceiveTooSmall {
  std::uint64_t needed, posted;
};
struct OperationDisabled {
  Access needed, enabled;
};
struct OpcodeOutOfSequence {
  std::uint32_t psn;
};
struct MtuMismatch {
  std::uint32_t theirs, ours;
};
struct LengthMismatch {
  std::uint64_t announced, carried;
};
struct MisalignedAtomic {
  std::uint64_t address;
};
struct BadXrcSrq {
  Srqn srq;
};
struct RefusedByPeer {
  Status status;
};
struct BadResponse {
  std::uint32_t psn;
};
struct RetriesExceeded {
  std::uint8_t retries;
};
struct RnrRetriesExceeded {
  std::uint8_t retries;
};
/// An SRD request has been given up.
struct NoResponse {
  bool answered_before;
};
/// The target of an SRD read or write has no address handle for its sender.
struct UnknownPeer {};
struct CqOverrun {
  std::uint32_t capacity;
};

// Packets that go unanswered or are dropped.
struct PortDown {
  PortNumber port;
};
struct NoRoute {
  Lid lid;
  Gid gid;
};
/// The host of this adapter has crashed, or is frozen.
struct HostSilent {
  static constexpr int error = EHOSTUNREACH;
  std::uint8_t adapter;
  bool frozen;
};
/// The port is there, and the switches do not lead to it.
struct RouteBroken {
  Lid lid;
  /// Of the switch where the way ends; 0 if it ends elsewhere.
  Lid switch_lid;
  /// The port that it names and that is not active, or 255 if it names none.
  PortNumber port;
};
struct NoSuchQp {
  Qpn qp;
};
struct PeerNotReady {
  QpState state;
};
/// The physical function's QP1 cannot carry a virtual one's management datagram.
struct TunnelClosed {
  PortNumber port;
};
/// On an SR-IOV adapter, the top byte of a request's transaction id is the tunnel's.
struct TransactionMarked {};
struct PeerOnOtherPort {
  PortNumber arrived, expected;
};
struct ServiceMismatch {
  QpType sender, receiver;
};
struct PkeyMismatch {
  Pkey sent, expected;
};
struct QkeyMismatch {
  Qkey sent, expected;
};
struct DcKeyMismatch {
  std::uint64_t sent, expected;
};
struct DcLeavesFabric {};
struct OutOfSequence {
  std::uint32_t psn, expected;
};
struct NoReceive {};
struct AnswerMisdirected {
  Qpn sent_to;
};

// Other machines.
struct CannotListen {
  Gid address;  ///< Empty for all of the machine's.
  int number;
};
struct NoSuchInterface {
  static constexpr int error = ENODEV;
  std::array<char, 16> name;
};
struct NotListening {
  static constexpr int error = ENETUNREACH;
  Gid address;
};
struct NotRoceV2 {
  Gid address;
};
struct SendFailed {
  static constexpr int error = ENETUNREACH;
  Gid address;
  int number;
};
struct NoAnswer {
  static constexpr int error = ETIMEDOUT;
  Gid address;
};
struct WrongSender {
  Gid address;
};

// rdma_cm.
struct UnknownOption {
  static constexpr int error = ENOSYS;
  std::uint32_t level, name;
};
/// The id or its connection is in no state for the call.
struct OutOfTurn {
  CmCall call;
};
struct AlreadyConnected {
  static constexpr int error = EISCONN;
};
struct NoEvent {
  static constexpr int error = EAGAIN;
};
struct FamiliesDiffer {};
struct WrongPortSpace {
  static constexpr int error = EPROTONOSUPPORT;
  std::uint64_t service;
  std::uint16_t space;
};
struct PortInUse {
  static constexpr int error = EADDRINUSE;
  std::uint16_t port;
};
struct PortOverlapsWildcard {
  static constexpr int error = EADDRNOTAVAIL;
  std::uint16_t port;
};
struct NoFreePort {
  static constexpr int error = EADDRNOTAVAIL;
  std::uint32_t count;
};
struct ForeignAddress {
  static constexpr int error = EADDRNOTAVAIL;
  Gid address;
};
struct NoPortForAddress {
  static constexpr int error = ENODEV;
  Gid address;
};
struct AddressUnreachable {
  static constexpr int error = ENETUNREACH;
  Gid address;
};
struct NoListener {
  static constexpr int error = ECONNREFUSED;
  Gid address;
  std::uint16_t port;
};

template <class... Kinds>
struct List {};

using All =
    List<None, AboveLimit, InvalidValue, Unsupported, PrivilegedOnly, Exhausted, NoSuchObject,
         InUse, BadTransition, WrongAttributes, WrongCurrentState, StillDraining, PortsDiffer,
         GrhRequired, EmptyGidEntry, WrongLinkLayer, BadMemory, NoPages, StaleKey, NoXrcDomain,
         XrcDomainExists, QueueFull, ShortCommand, DeviceFailed, SystemError, Busy, Injected,
         KeyRefused, MemoryUnreachable, MalformedEntry, OpcodeNotAllowed, BadMessageLength,
         WindowRefused, ReceiveTooSmall, OperationDisabled, OpcodeOutOfSequence, MtuMismatch,
         LengthMismatch, MisalignedAtomic, BadXrcSrq, RefusedByPeer, BadResponse, RetriesExceeded,
         RnrRetriesExceeded, NoResponse, UnknownPeer, CqOverrun, PortDown, NoRoute, RouteBroken,
         NoSuchQp, PeerNotReady, TooManyFunctions, FunctionsEnabled, TunnelClosed,
         TransactionMarked, PeerOnOtherPort, ServiceMismatch, PkeyMismatch, QkeyMismatch,
         DcKeyMismatch, DcLeavesFabric, OutOfSequence, NoReceive, AnswerMisdirected, UnknownHandle,
         UnknownOption, OutOfTurn, AlreadyConnected, NoEvent, FamiliesDiffer, WrongPortSpace,
         PortInUse, PortOverlapsWildcard, NoFreePort, ForeignAddress, NoPortForAddress,
         AddressUnreachable, NoListener, CannotListen, NoSuchInterface, NotListening, NotRoceV2,
         SendFailed, NoAnswer, HostSilent, WrongSender, FirmwareCommandsOff>;

template <class Kind, class... Kinds>
constexpr int index_in(List<Kinds...> /*list*/) {
  int index = 0;
  const bool found = ((std::is_same_v<Kind, Kinds> || (++index, false)) || ...);
  return found ? index : -1;
}

template <class Kind>
concept Known = index_in<Kind>(All{})
>= 0;

}  // namespace reasons

/// Any one of `reasons`. Plain bytes, so that it can lie in shared memory; all zero is `None`.
class Reason {
 public:
  Reason() = default;

  template <reasons::Known Kind>
  Reason(const Kind& kind) : index_(index_of<Kind>) {  // NOLINT(google-explicit-constructor)
    static_assert(sizeof(Kind) <= sizeof(bytes_) && std::is_trivially_copyable_v<Kind>);
    if constexpr (!std::is_empty_v<Kind>) std::memcpy(bytes_.data(), &kind, sizeof(Kind));
  }

  template <reasons::Known Kind>
  [[nodiscard]] bool is() const {
    return index_ == index_of<Kind>;
  }

  template <reasons::Known Kind>
  [[nodiscard]] std::optional<Kind> as() const {
    if (!is<Kind>()) return std::nullopt;
    return get<Kind>();
  }

  /// Calls `visitor` with the struct inside.
  template <class Visitor>
  void visit(Visitor visitor) const {
    [&]<class... Kinds>(reasons::List<Kinds...>) {
      ((is<Kinds>() ? visitor(get<Kinds>()) : void()), ...);
    }(reasons::All{});
  }

  /// The errno that a verb gives for it.
  [[nodiscard]] int error_number() const;

 private:
  template <class Kind>
  static constexpr auto index_of =
      static_cast<std::uint8_t>(reasons::index_in<Kind>(reasons::All{}));

  template <class Kind>
  [[nodiscard]] Kind get() const {
    Kind kind{};
    std::memcpy(static_cast<void*>(&kind), bytes_.data(), sizeof(Kind));
    return kind;
  }

  alignas(8) std::array<std::byte, 24> bytes_{};
  std::uint8_t index_ = 0;
};

/// One line of English.
std::string describe(const Reason& reason);

template <class Value = void>
using Result = tl::expected<Value, Reason>;

inline tl::unexpected<Reason> refuse(const Reason& reason) { return tl::unexpected(reason); }

}  // namespace softhca
