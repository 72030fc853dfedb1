// The uverbs commands, apart from how they were encoded.
#pragma once

#include <variant>

#include "abi/control/protocol.hpp"
#include "adapter/context.hpp"
#include "adapter/methods.hpp"
#include "adapter/regions.hpp"
#include "adapter/work_queues.hpp"

namespace softhca::uverbs {

using adapter::Handle;

struct GetContext {
  /// If not, OpenEvents follows.
  bool with_events = true;
};
/// For one that is imported.
struct QueryContext {};
struct OpenEvents {};
struct QueryDevice {};
struct QueryPort {
  PortNumber port;
};
struct CreateChannel {};
struct AllocateDomain {};
struct OpenXrcDomain {
  int fd;
  int open_flags;
};
struct RegisterRegion {
  Handle domain;
  adapter::Translation translation;
  Access access;
};
struct RegisterDeviceMemory {
  Handle domain, memory;
  std::uint64_t offset, length;
  Access access;
};
struct RegisterDmabuf {
  int fd;
};
struct QueryRegion {
  Handle region;
};
/// As enum ibv_advise_mr_advice.
enum class Advice : std::uint8_t { prefetch, prefetch_to_write, prefetch_present };
struct AdviseRegions {
  Handle domain;
  Advice advice;
  /// It is more than a hint.
  bool waits;
  /// Each is a memory::Segment.
  ByteView segments;
};
struct ChangeRegion {
  Handle region;
  std::optional<adapter::Translation> translation;
  std::optional<Handle> domain;
  std::optional<Access> access;
};
struct AllocateWindow {
  Handle domain;
  WindowType type;
};
struct CreateAddress {
  Handle domain;
  Address address;
};
struct CreateCq {
  std::uint64_t user_handle;
  std::uint32_t entries;
  std::uint32_t vector;
  /// Negative for none.
  int channel_fd;
  bool timestamps;
  bool ignore_overrun = false;
};
struct ResizeCq {
  Handle cq;
  std::uint32_t entries;
};
struct ModerateCq {
  Handle cq;
  adapter::Moderation moderation;
};
struct CreateSrq {
  struct Xrc {
    Handle domain, cq;
  };
  std::uint64_t user_handle;
  Handle domain;
  std::uint32_t requests, segments, limit;
  std::optional<Xrc> xrc;
};
struct ModifySrq {
  Handle srq;
  std::optional<std::uint32_t> limit;
  /// A new size.
  std::optional<std::uint32_t> requests;
};
struct QuerySrq {
  Handle srq;
};
struct CreateQp {
  std::uint64_t user_handle;
  adapter::QpShape shape;
  /// An XRC domain, for an XRC target.
  Handle domain;
  Handle send_cq, receive_cq, srq;
  bool signal_all;
  bool block_own_multicast;
};
struct CreateWq {
  Handle domain, cq;
  QpCapacity capacity;
};
struct ModifyWq {
  Handle wq;
  std::optional<adapter::WqState> current, wanted;
};
struct CreateIndirectionTable {
  /// The work queues' handles.
  ByteView entries;
};
struct CreateRssQp {
  std::uint64_t user_handle;
  Handle domain, table;
};
struct OpenQp {
  std::uint64_t user_handle;
  Handle xrc_domain;
  Qpn number;
};
struct ModifyQp {
  Handle qp;
  QpChange change;
};
struct QueryQp {
  Handle qp;
};
struct ChangeMembership {
  Handle qp;
  Gid group;
  Lid lid;
  bool attach;
};
struct CreateFlow {
  Handle qp;
  FlowRule rule;
};
struct Destroy {
  ObjectKind kind;
  Handle handle;
};
// The doorbells of a provider that rings by command. The preload library serves them itself.
struct RingSendQueue {
  Handle qp;
};
struct ArmCq {
  Handle cq;
  bool solicited_only;
};
/// One of the methods that the model brings.
struct CallModel {
  const adapter::Method* method;
  adapter::Arguments arguments;
};
/// One of those that has nothing to do, and so succeeds even without a daemon.
struct Nothing {};

using Request =
    std::variant<GetContext, QueryDevice, QueryPort, CreateChannel, AllocateDomain, OpenXrcDomain,
                 RegisterRegion, ChangeRegion, AllocateWindow, CreateCq, ResizeCq, CreateSrq,
                 ModifySrq, QuerySrq, CreateQp, OpenQp, ModifyQp, QueryQp, ChangeMembership,
                 CreateFlow, CreateAddress, Destroy, RingSendQueue, ArmCq, ModerateCq, CreateWq,
                 ModifyWq, CreateIndirectionTable, CreateRssQp, QueryContext, OpenEvents,
                 RegisterDeviceMemory, RegisterDmabuf, QueryRegion, AdviseRegions, CallModel,
                 Nothing>;

// The responses that `write` has no struct for.

/// It starts as an ib_uverbs_get_context_resp.
struct ContextResponse {
  std::uint32_t event_fd;
  std::uint32_t vectors;
  std::uint64_t support;
};
struct RegionResponse {
  std::uint32_t lkey, rkey;
  std::uint64_t length, iova;
};

/// Where the answer goes, in the program's memory: the core's part, then the provider's.
struct ResponseBuffer {
  std::uint64_t address = 0;
  std::uint32_t core_size = 0;
  std::uint32_t provider_size = 0;
};

struct Command {
  Request request;
  /// The provider's part.
  ByteView data;
  ResponseBuffer response;
  /// All of it, as it travels to the daemon.
  ByteView encoded;
  /// Null for a `write`.
  const adapter::Method* method = nullptr;
  /// Where the events of what it makes are to go; negative if it does not say.
  int event_fd = -1;
};

/// The largest command, and the largest response buffer that is filled.
inline constexpr std::size_t max_command_size = 4096;

/// From the bytes of a `write`.
Result<Command> decode(ByteView written);

/// What the preload library puts before a command, having prepared its memory.
struct CommandPrefix {
  /// For a command whose rings have doorbells as their records.
  std::uint64_t doorbell_pages = 0;
  /// Of the queues that a device allocates.
  std::uint64_t queue_address = 0;
  /// Where the program has all of the device's memory, for a region in it.
  std::uint64_t device_memory = 0;
  /// That of `Command::event_fd`.
  control::FileId event_file{};
  adapter::Unshared unshared{};
  /// For a new protection domain.
  adapter::Allowances allowances{};
};

/// What the daemon puts before a response.
struct ResponsePrefix {
  /// Of a new CQ or completion channel; or the size of the events in a model's new descriptor.
  std::uint32_t number = 0;
};

}  // namespace softhca::uverbs
