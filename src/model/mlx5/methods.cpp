// The ioctl methods of mlx5's own driver: UARs, device memory, imports and DEVX.
#include <rdma/mlx5_user_ioctl_cmds.h>
#include <rdma/mlx5_user_ioctl_verbs.h>

#include "adapter/device_memory.hpp"
#include "model/mlx5/device.hpp"
#include "model/mlx5/devx/commands.hpp"
#include "model/mlx5/devx/events.hpp"

namespace softhca::model::mlx5 {
namespace own_methods {
namespace {

using namespace adapter;
using Role = Attribute::Role;

#define SOFTHCA_OUTPUT(id, Response, field) \
  bytes_out(id, offsetof(Response, field), sizeof(Response::field))

// Every UAR is the device file's first page, since a store to one is only a sign of life.

struct UarResponse {
  std::uint32_t handle = 0;
  /// Programs take 0 for a failure.
  std::uint32_t page = 1;
  std::uint64_t offset = 0;
  std::uint32_t length;
  std::uint32_t reserved = 0;
};

constexpr std::array allocate_uar_attributes{
    handle_out(MLX5_IB_ATTR_UAR_OBJ_ALLOC_HANDLE), word_in(MLX5_IB_ATTR_UAR_OBJ_ALLOC_TYPE),
    SOFTHCA_OUTPUT(MLX5_IB_ATTR_UAR_OBJ_ALLOC_MMAP_OFFSET, UarResponse, offset),
    SOFTHCA_OUTPUT(MLX5_IB_ATTR_UAR_OBJ_ALLOC_MMAP_LENGTH, UarResponse, length),
    SOFTHCA_OUTPUT(MLX5_IB_ATTR_UAR_OBJ_ALLOC_PAGE_ID, UarResponse, page)};
constexpr std::array free_uar_attributes{handle_in(MLX5_IB_ATTR_UAR_OBJ_DESTROY_HANDLE)};

Result<MethodResponse> allocate_uar(MethodCall& call) {
  const std::uint32_t type = call.arguments.word(MLX5_IB_ATTR_UAR_OBJ_ALLOC_TYPE);
  if (type > MLX5_IB_UAPI_UAR_ALLOC_TYPE_NC) {
    return refuse(reasons::Unsupported{Quantity::flags, type});
  }
  return MethodResponse{to_bytes(UarResponse{.length = static_cast<std::uint32_t>(page_size())})};
}

struct MemoryResponse {
  Handle handle;
  std::uint16_t page;
  std::uint16_t reserved;
  /// In that page.
  std::uint64_t offset;
  std::uint64_t length;
};

constexpr std::array allocate_memory_attributes{
    handle_out(UVERBS_ATTR_ALLOC_DM_HANDLE),
    long_word_in(UVERBS_ATTR_ALLOC_DM_LENGTH),
    word_in(UVERBS_ATTR_ALLOC_DM_ALIGNMENT),
    SOFTHCA_OUTPUT(MLX5_IB_ATTR_ALLOC_DM_RESP_START_OFFSET, MemoryResponse, offset),
    SOFTHCA_OUTPUT(MLX5_IB_ATTR_ALLOC_DM_RESP_PAGE_INDEX, MemoryResponse, page).optional(),
    word_in(MLX5_IB_ATTR_ALLOC_DM_REQ_TYPE).optional()};
constexpr std::array query_memory_attributes{
    handle_in(MLX5_IB_ATTR_QUERY_DM_REQ_HANDLE),
    SOFTHCA_OUTPUT(MLX5_IB_ATTR_QUERY_DM_RESP_START_OFFSET, MemoryResponse, offset),
    SOFTHCA_OUTPUT(MLX5_IB_ATTR_QUERY_DM_RESP_PAGE_INDEX, MemoryResponse, page),
    SOFTHCA_OUTPUT(MLX5_IB_ATTR_QUERY_DM_RESP_LENGTH, MemoryResponse, length)};

MethodResponse describe_memory(const DeviceMemory* memory) {
  return {to_bytes(MemoryResponse{.handle = memory->handle(),
                                  .page = static_cast<std::uint16_t>(memory->first_page()),
                                  .length = memory->length()})};
}

Result<MethodResponse> allocate_memory(MethodCall& call) {
  const Arguments& in = call.arguments;
  // The other types hold steering tables.
  if (const std::uint32_t type = in.word(MLX5_IB_ATTR_ALLOC_DM_REQ_TYPE);
      type != MLX5_IB_UAPI_DM_TYPE_MEMIC) {
    return refuse(reasons::Unsupported{Quantity::flags, type});
  }
  return call.context
      .create<DeviceMemory>(in.long_word(UVERBS_ATTR_ALLOC_DM_LENGTH),
                            in.word(UVERBS_ATTR_ALLOC_DM_ALIGNMENT))
      .map(describe_memory);
}

Result<MethodResponse> query_memory(MethodCall& call) {
  return call.context.find<DeviceMemory>(call.arguments.handle(MLX5_IB_ATTR_QUERY_DM_REQ_HANDLE))
      .map(describe_memory);
}

constexpr std::array query_domain_attributes{
    handle_in(MLX5_IB_ATTR_QUERY_PD_HANDLE),
    bytes_out(MLX5_IB_ATTR_QUERY_PD_RESP_PDN, 0, sizeof(std::uint32_t))};

Result<MethodResponse> query_domain(MethodCall& call) {
  SOFTHCA_LET(domain, call.context.find<ProtectionDomain>(
                          call.arguments.handle(MLX5_IB_ATTR_QUERY_PD_HANDLE)));
  return MethodResponse{to_bytes(domain->number())};
}

constexpr std::array query_port_attributes{
    word_in(MLX5_IB_ATTR_QUERY_PORT_PORT_NUM),
    Attribute{MLX5_IB_ATTR_QUERY_PORT, Role::provider_output}};

/// All of the answer is about an E-Switch, and says that there is none.
Result<MethodResponse> query_port(MethodCall& call) {
  SOFTHCA_TRY(call.context.adapter().port(call.arguments.word(MLX5_IB_ATTR_QUERY_PORT_PORT_NUM)));
  return MethodResponse{};
}

// DEVX.

/// Each of these methods needs it.
template <Result<MethodResponse> (*Execute)(MethodCall&)>
Result<MethodResponse> with_devx(MethodCall& call) {
  SOFTHCA_TRY(check_firmware_commands(call.context.adapter().takes_firmware_commands));
  SOFTHCA_TRY(call.context.adapter().check_alive());
  return Execute(call);
}

constexpr std::array general_command_attributes{
    Attribute{MLX5_IB_ATTR_DEVX_OTHER_CMD_IN, Role::provider_input},
    Attribute{MLX5_IB_ATTR_DEVX_OTHER_CMD_OUT, Role::provider_output}};
constexpr std::array create_object_attributes{
    handle_out(MLX5_IB_ATTR_DEVX_OBJ_CREATE_HANDLE),
    Attribute{MLX5_IB_ATTR_DEVX_OBJ_CREATE_CMD_IN, Role::provider_input},
    Attribute{MLX5_IB_ATTR_DEVX_OBJ_CREATE_CMD_OUT, Role::provider_output}};
constexpr std::array destroy_object_attributes{handle_in(MLX5_IB_ATTR_DEVX_OBJ_DESTROY_HANDLE)};
/// A query has the same ids.
constexpr std::array object_command_attributes{
    handle_in(MLX5_IB_ATTR_DEVX_OBJ_MODIFY_HANDLE),
    Attribute{MLX5_IB_ATTR_DEVX_OBJ_MODIFY_CMD_IN, Role::provider_input},
    Attribute{MLX5_IB_ATTR_DEVX_OBJ_MODIFY_CMD_OUT, Role::provider_output}};

Result<devx::Fields> firmware_command(const Arguments& in, std::uint16_t id) {
  const devx::Fields command(in.bytes(id));
  SOFTHCA_TRY(command.reaches(devx::head::end));
  return command;
}

Result<MethodResponse> general_command(MethodCall& call) {
  SOFTHCA_LET(command, firmware_command(call.arguments, MLX5_IB_ATTR_DEVX_OTHER_CMD_IN));
  MethodResponse response;
  SOFTHCA_TRY(devx::query(call.context.adapter(), command, devx::Answer(response.provider)));
  return response;
}

Result<MethodNeeds> needs_of_object(const Arguments& in, const FindMemory& find) {
  SOFTHCA_LET(rings,
              devx::rings_in(devx::Fields(in.bytes(MLX5_IB_ATTR_DEVX_OBJ_CREATE_CMD_IN)), find));
  return MethodNeeds{.rings = rings};
}

Result<MethodResponse> create_object(MethodCall& call) {
  SOFTHCA_LET(command, firmware_command(call.arguments, MLX5_IB_ATTR_DEVX_OBJ_CREATE_CMD_IN));
  Bytes answer;
  SOFTHCA_LET(object, call.context.create<devx::Object>(call, command, devx::Answer(answer)));
  return MethodResponse{to_bytes(object->handle()), answer, object};
}

/// The handle is a DEVX object's, or that of a QP which verbs have made.
Result<QueuePair*> qp_meant(const MethodCall& call, devx::Fields command) {
  const Handle handle = call.arguments.handle(MLX5_IB_ATTR_DEVX_OBJ_MODIFY_HANDLE);
  const auto wrapper = call.context.find<devx::Object>(handle);
  const std::uint32_t number = command.get(devx::head::number);
  for (Object* object : {wrapper ? (*wrapper)->inner(ObjectKind::queue_pair) : nullptr,
                         call.context.find(handle, ObjectKind::queue_pair).value_or(nullptr)}) {
    auto* qp = static_cast<QueuePair*>(object);
    if (qp != nullptr && raw(qp->core().number()) == number) return qp;
  }
  return refuse(reasons::NoSuchObject{ObjectKind::queue_pair, number});
}

Result<MethodResponse> modify_object(MethodCall& call) {
  SOFTHCA_LET(command, firmware_command(call.arguments, MLX5_IB_ATTR_DEVX_OBJ_MODIFY_CMD_IN));
  if (!devx::modifies_qp(command)) return devx::refuse_opcode(command);
  SOFTHCA_LET(qp, qp_meant(call, command));
  SOFTHCA_TRY(devx::modify_qp(*qp, command));
  return MethodResponse{};
}

Result<MethodResponse> query_object(MethodCall& call) {
  SOFTHCA_LET(command, firmware_command(call.arguments, MLX5_IB_ATTR_DEVX_OBJ_QUERY_CMD_IN));
  if (command.get<devx::Command>(devx::head::opcode) != devx::Command::query_qp) {
    return devx::refuse_opcode(command);
  }
  SOFTHCA_LET(qp, qp_meant(call, command));
  MethodResponse response;
  devx::query_qp(*qp, devx::Answer(response.provider));
  return response;
}

constexpr std::array register_memory_attributes{
    handle_out(MLX5_IB_ATTR_DEVX_UMEM_REG_HANDLE),
    long_word_in(MLX5_IB_ATTR_DEVX_UMEM_REG_ADDR),
    long_word_in(MLX5_IB_ATTR_DEVX_UMEM_REG_LEN),
    word_in(MLX5_IB_ATTR_DEVX_UMEM_REG_ACCESS).optional(),
    bytes_out(MLX5_IB_ATTR_DEVX_UMEM_REG_OUT_ID, 0, sizeof(Handle)),
    long_word_in(MLX5_IB_ATTR_DEVX_UMEM_REG_PGSZ_BITMAP).optional()};
constexpr std::array deregister_memory_attributes{handle_in(MLX5_IB_ATTR_DEVX_UMEM_DEREG_HANDLE)};

Result<memory::AddressRange> user_memory_in(const Arguments& in) {
  const std::uint64_t address = in.long_word(MLX5_IB_ATTR_DEVX_UMEM_REG_ADDR);
  const std::uint64_t length = in.long_word(MLX5_IB_ATTR_DEVX_UMEM_REG_LEN);
  if (length == 0 || address + length < address || page_ceil(address + length) < address) {
    return refuse(reasons::InvalidValue{Quantity::region_length, length});
  }
  return memory::AddressRange{address, address + length};
}

Result<MethodNeeds> needs_of_memory(const Arguments& in, const FindMemory& /*find*/) {
  SOFTHCA_LET(range, user_memory_in(in));
  const auto access = static_cast<Access>(in.word(MLX5_IB_ATTR_DEVX_UMEM_REG_ACCESS));
  return MethodNeeds{.memory = range, .writable = allows(access, Access::local_write)};
}

Result<MethodResponse> register_memory(MethodCall& call) {
  SOFTHCA_LET(range, user_memory_in(call.arguments));
  SOFTHCA_LET(memory, call.context.create<devx::UserMemory>(range));
  return MethodResponse{.fields = to_bytes(memory->handle()), .made = memory};
}

constexpr std::array query_event_queue_attributes{
    word_in(MLX5_IB_ATTR_DEVX_QUERY_EQN_USER_VEC),
    bytes_out(MLX5_IB_ATTR_DEVX_QUERY_EQN_DEV_EQN, 0, sizeof(std::uint32_t))};

Result<MethodResponse> query_event_queue(MethodCall& call) {
  // The lower ones are the driver's.
  constexpr std::uint32_t first = 4;
  const std::uint32_t vector = call.arguments.word(MLX5_IB_ATTR_DEVX_QUERY_EQN_USER_VEC);
  SOFTHCA_TRY(at_most(Quantity::completion_vector, vector, completion_vectors - 1));
  return MethodResponse{to_bytes(first + vector)};
}

constexpr std::array open_channel_attributes{
    Attribute{MLX5_IB_ATTR_DEVX_ASYNC_EVENT_FD_ALLOC_HANDLE, Role::new_descriptor},
    word_in(MLX5_IB_ATTR_DEVX_ASYNC_EVENT_FD_ALLOC_FLAGS)};

Result<MethodResponse> open_channel(MethodCall& call) {
  constexpr std::uint32_t cookie = 8, entry = 64;
  const std::uint32_t flags = call.arguments.word(MLX5_IB_ATTR_DEVX_ASYNC_EVENT_FD_ALLOC_FLAGS);
  if (flags > MLX5_IB_UAPI_DEVX_CR_EV_CH_FLAGS_OMIT_DATA) {
    return refuse(reasons::InvalidValue{Quantity::flags, flags});
  }
  SOFTHCA_TRY(call.open_event_file(flags != 0 ? cookie : cookie + entry, flags != 0));
  return MethodResponse{};
}

constexpr std::array subscribe_attributes{
    Attribute{MLX5_IB_ATTR_DEVX_SUBSCRIBE_EVENT_FD_HANDLE, Role::event_file},
    handle_in(MLX5_IB_ATTR_DEVX_SUBSCRIBE_EVENT_OBJ_HANDLE).optional(),
    Attribute{MLX5_IB_ATTR_DEVX_SUBSCRIBE_EVENT_TYPE_NUM_LIST, Role::bytes},
    word_in(MLX5_IB_ATTR_DEVX_SUBSCRIBE_EVENT_FD_NUM).optional(),
    long_word_in(MLX5_IB_ATTR_DEVX_SUBSCRIBE_EVENT_COOKIE).optional()};

Result<MethodNeeds> needs_of_subscription(const Arguments& in, const FindMemory& /*find*/) {
  return MethodNeeds{.descriptor = in.descriptor(MLX5_IB_ATTR_DEVX_SUBSCRIBE_EVENT_FD_NUM)};
}

Result<MethodResponse> subscribe(MethodCall& call) {
  const Arguments& in = call.arguments;
  SOFTHCA_LET(channel, call.event_file());
  const Object* source = nullptr;
  if (in.has(MLX5_IB_ATTR_DEVX_SUBSCRIBE_EVENT_OBJ_HANDLE)) {
    const Handle handle = in.handle(MLX5_IB_ATTR_DEVX_SUBSCRIBE_EVENT_OBJ_HANDLE);
    SOFTHCA_LET(object, call.context.find<devx::Object>(handle));
    source = object->source_of_events();
    if (source == nullptr) return refuse(reasons::NoSuchObject{object->kind(), raw(handle)});
  }
  const ByteView events = in.bytes(MLX5_IB_ATTR_DEVX_SUBSCRIBE_EVENT_TYPE_NUM_LIST);
  constexpr std::size_t size = sizeof(devx::Subscription::event);
  UniqueFd counter = call.take_descriptor();
  if (events.empty() || events.size() % size != 0 ||
      (in.has(MLX5_IB_ATTR_DEVX_SUBSCRIBE_EVENT_FD_NUM) && (!counter || events.size() != size))) {
    return refuse(reasons::InvalidValue{Quantity::subscriptions, events.size() / size});
  }
  std::vector<devx::Subscription> subscriptions;
  for (std::size_t at = 0; at < events.size(); at += size) {
    subscriptions.push_back({load<std::uint16_t>(&events[at]),
                             in.long_word(MLX5_IB_ATTR_DEVX_SUBSCRIBE_EVENT_COOKIE), channel});
  }
  subscriptions.front().counter = std::move(counter);
  SOFTHCA_TRY(devx::Events::of(call.context).subscribe(source, std::move(subscriptions)));
  return MethodResponse{};
}

#undef SOFTHCA_OUTPUT

constexpr std::array all{
    Method{MLX5_IB_OBJECT_UAR,
           MLX5_IB_METHOD_UAR_OBJ_ALLOC,
           "mlx5dv_devx_alloc_uar",
           allocate_uar_attributes,
           {},
           allocate_uar},
    Method{MLX5_IB_OBJECT_UAR, MLX5_IB_METHOD_UAR_OBJ_DESTROY, "mlx5dv_devx_free_uar",
           free_uar_attributes},
    Method{UVERBS_OBJECT_DM,
           UVERBS_METHOD_DM_ALLOC,
           "ibv_alloc_dm",
           allocate_memory_attributes,
           {},
           allocate_memory},
    Method{UVERBS_OBJECT_DM,
           MLX5_IB_METHOD_DM_QUERY,
           "ibv_import_dm",
           query_memory_attributes,
           {},
           query_memory},
    Method{UVERBS_OBJECT_PD,
           MLX5_IB_METHOD_PD_QUERY,
           "ibv_import_pd",
           query_domain_attributes,
           {},
           query_domain},
    Method{UVERBS_OBJECT_DEVICE,
           MLX5_IB_METHOD_QUERY_PORT,
           "mlx5dv_query_port",
           query_port_attributes,
           {},
           query_port},
    Method{MLX5_IB_OBJECT_DEVX,
           MLX5_IB_METHOD_DEVX_OTHER,
           "mlx5dv_devx_general_cmd",
           general_command_attributes,
           {},
           with_devx<general_command>,
           nullptr,
           &devx::firmware},
    Method{MLX5_IB_OBJECT_DEVX,
           MLX5_IB_METHOD_DEVX_QUERY_EQN,
           "mlx5dv_devx_query_eqn",
           query_event_queue_attributes,
           {},
           with_devx<query_event_queue>},
    Method{MLX5_IB_OBJECT_DEVX,
           MLX5_IB_METHOD_DEVX_SUBSCRIBE_EVENT,
           "mlx5dv_devx_subscribe_devx_event",
           subscribe_attributes,
           {},
           with_devx<subscribe>,
           needs_of_subscription},
    Method{MLX5_IB_OBJECT_DEVX_OBJ, MLX5_IB_METHOD_DEVX_OBJ_CREATE, "mlx5dv_devx_obj_create",
           create_object_attributes, ObjectKind::firmware_object, with_devx<create_object>,
           needs_of_object, &devx::firmware},
    Method{MLX5_IB_OBJECT_DEVX_OBJ, MLX5_IB_METHOD_DEVX_OBJ_DESTROY, "mlx5dv_devx_obj_destroy",
           destroy_object_attributes, ObjectKind::firmware_object},
    Method{MLX5_IB_OBJECT_DEVX_OBJ,
           MLX5_IB_METHOD_DEVX_OBJ_MODIFY,
           "mlx5dv_devx_obj_modify",
           object_command_attributes,
           {},
           with_devx<modify_object>,
           nullptr,
           &devx::firmware},
    Method{MLX5_IB_OBJECT_DEVX_OBJ,
           MLX5_IB_METHOD_DEVX_OBJ_QUERY,
           "mlx5dv_devx_obj_query",
           object_command_attributes,
           {},
           with_devx<query_object>,
           nullptr,
           &devx::firmware},
    Method{MLX5_IB_OBJECT_DEVX_UMEM, MLX5_IB_METHOD_DEVX_UMEM_REG, "mlx5dv_devx_umem_reg",
           register_memory_attributes, ObjectKind::user_memory, with_devx<register_memory>,
           needs_of_memory},
    Method{MLX5_IB_OBJECT_DEVX_UMEM, MLX5_IB_METHOD_DEVX_UMEM_DEREG, "mlx5dv_devx_umem_dereg",
           deregister_memory_attributes, ObjectKind::user_memory},
    Method{MLX5_IB_OBJECT_DEVX_ASYNC_EVENT_FD,
           MLX5_IB_METHOD_DEVX_ASYNC_EVENT_FD_ALLOC,
           "mlx5dv_devx_create_event_channel",
           open_channel_attributes,
           {},
           with_devx<open_channel>},
};

}  // namespace
}  // namespace own_methods

std::span<const adapter::Method> Device::methods() const { return own_methods::all; }

}  // namespace softhca::model::mlx5
