// The ioctl methods of mlx5's own driver: UARs, device memory, imports and DEVX.
#include <rdma/mlx5_user_ioctl_cmds.h>
#include <rdma/mlx5_user_ioctl_verbs.h>

#include "adapter/device_memory.hpp"
#include "model/mlx5/device.hpp"
#include "model/mlx5/devx/calls.hpp"
#include "model/mlx5/devx/commands.hpp"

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
  return call.context.import <DeviceMemory>(call.arguments.handle(MLX5_IB_ATTR_QUERY_DM_REQ_HANDLE))
      .map(describe_memory);
}

constexpr std::array query_domain_attributes{
    handle_in(MLX5_IB_ATTR_QUERY_PD_HANDLE),
    bytes_out(MLX5_IB_ATTR_QUERY_PD_RESP_PDN, 0, sizeof(std::uint32_t))};

Result<MethodResponse> query_domain(MethodCall& call) {
  SOFTHCA_LET(domain, call.context.import <ProtectionDomain>(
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

constexpr std::array open_answers_attributes{
    Attribute{MLX5_IB_ATTR_DEVX_ASYNC_CMD_FD_ALLOC_HANDLE, Role::new_descriptor}};
/// It starts with a query's ids.
constexpr std::array query_later_attributes{
    handle_in(MLX5_IB_ATTR_DEVX_OBJ_QUERY_ASYNC_HANDLE),
    Attribute{MLX5_IB_ATTR_DEVX_OBJ_QUERY_ASYNC_CMD_IN, Role::provider_input},
    Attribute{MLX5_IB_ATTR_DEVX_OBJ_QUERY_ASYNC_FD, Role::event_file},
    long_word_in(MLX5_IB_ATTR_DEVX_OBJ_QUERY_ASYNC_WR_ID),
    word_in(MLX5_IB_ATTR_DEVX_OBJ_QUERY_ASYNC_OUT_LEN)};

constexpr std::array register_memory_attributes{
    handle_out(MLX5_IB_ATTR_DEVX_UMEM_REG_HANDLE),
    long_word_in(MLX5_IB_ATTR_DEVX_UMEM_REG_ADDR),
    long_word_in(MLX5_IB_ATTR_DEVX_UMEM_REG_LEN),
    word_in(MLX5_IB_ATTR_DEVX_UMEM_REG_ACCESS).optional(),
    bytes_out(MLX5_IB_ATTR_DEVX_UMEM_REG_OUT_ID, 0, sizeof(Handle)),
    long_word_in(MLX5_IB_ATTR_DEVX_UMEM_REG_PGSZ_BITMAP).optional()};
constexpr std::array deregister_memory_attributes{handle_in(MLX5_IB_ATTR_DEVX_UMEM_DEREG_HANDLE)};

constexpr std::array query_event_queue_attributes{
    word_in(MLX5_IB_ATTR_DEVX_QUERY_EQN_USER_VEC),
    bytes_out(MLX5_IB_ATTR_DEVX_QUERY_EQN_DEV_EQN, 0, sizeof(std::uint32_t))};

constexpr std::array open_channel_attributes{
    Attribute{MLX5_IB_ATTR_DEVX_ASYNC_EVENT_FD_ALLOC_HANDLE, Role::new_descriptor},
    word_in(MLX5_IB_ATTR_DEVX_ASYNC_EVENT_FD_ALLOC_FLAGS)};

constexpr std::array subscribe_attributes{
    Attribute{MLX5_IB_ATTR_DEVX_SUBSCRIBE_EVENT_FD_HANDLE, Role::event_file},
    handle_in(MLX5_IB_ATTR_DEVX_SUBSCRIBE_EVENT_OBJ_HANDLE).optional(),
    Attribute{MLX5_IB_ATTR_DEVX_SUBSCRIBE_EVENT_TYPE_NUM_LIST, Role::bytes},
    word_in(MLX5_IB_ATTR_DEVX_SUBSCRIBE_EVENT_FD_NUM).optional(),
    long_word_in(MLX5_IB_ATTR_DEVX_SUBSCRIBE_EVENT_COOKIE).optional()};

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
           with_devx<devx::general_command>,
           nullptr,
           &devx::firmware},
    Method{MLX5_IB_OBJECT_DEVX,
           MLX5_IB_METHOD_DEVX_QUERY_EQN,
           "mlx5dv_devx_query_eqn",
           query_event_queue_attributes,
           {},
           with_devx<devx::query_event_queue>},
    Method{MLX5_IB_OBJECT_DEVX,
           MLX5_IB_METHOD_DEVX_SUBSCRIBE_EVENT,
           "mlx5dv_devx_subscribe_devx_event",
           subscribe_attributes,
           {},
           with_devx<devx::subscribe>,
           devx::needs_of_subscription},
    Method{MLX5_IB_OBJECT_DEVX_OBJ, MLX5_IB_METHOD_DEVX_OBJ_CREATE, "mlx5dv_devx_obj_create",
           create_object_attributes, ObjectKind::firmware_object, with_devx<devx::create_object>,
           devx::needs_of_object, &devx::firmware},
    Method{MLX5_IB_OBJECT_DEVX_OBJ, MLX5_IB_METHOD_DEVX_OBJ_DESTROY, "mlx5dv_devx_obj_destroy",
           destroy_object_attributes, ObjectKind::firmware_object},
    Method{MLX5_IB_OBJECT_DEVX_OBJ,
           MLX5_IB_METHOD_DEVX_OBJ_MODIFY,
           "mlx5dv_devx_obj_modify",
           object_command_attributes,
           {},
           with_devx<devx::modify_object>,
           nullptr,
           &devx::firmware},
    Method{MLX5_IB_OBJECT_DEVX_OBJ,
           MLX5_IB_METHOD_DEVX_OBJ_QUERY,
           "mlx5dv_devx_obj_query",
           object_command_attributes,
           {},
           with_devx<devx::query_object>,
           nullptr,
           &devx::firmware},
    Method{MLX5_IB_OBJECT_DEVX_OBJ,
           MLX5_IB_METHOD_DEVX_OBJ_ASYNC_QUERY,
           "mlx5dv_devx_obj_query_async",
           query_later_attributes,
           {},
           with_devx<devx::query_later>,
           nullptr,
           &devx::firmware},
    Method{MLX5_IB_OBJECT_DEVX_ASYNC_CMD_FD,
           MLX5_IB_METHOD_DEVX_ASYNC_CMD_FD_ALLOC,
           "mlx5dv_devx_create_cmd_comp",
           open_answers_attributes,
           {},
           with_devx<devx::open_answers>},
    Method{MLX5_IB_OBJECT_DEVX_UMEM, MLX5_IB_METHOD_DEVX_UMEM_REG, "mlx5dv_devx_umem_reg",
           register_memory_attributes, ObjectKind::user_memory, with_devx<devx::register_memory>,
           devx::needs_of_memory},
    Method{MLX5_IB_OBJECT_DEVX_UMEM, MLX5_IB_METHOD_DEVX_UMEM_DEREG, "mlx5dv_devx_umem_dereg",
           deregister_memory_attributes, ObjectKind::user_memory},
    Method{MLX5_IB_OBJECT_DEVX_ASYNC_EVENT_FD,
           MLX5_IB_METHOD_DEVX_ASYNC_EVENT_FD_ALLOC,
           "mlx5dv_devx_create_event_channel",
           open_channel_attributes,
           {},
           with_devx<devx::open_channel>},
};

}  // namespace
}  // namespace own_methods

std::span<const adapter::Method> Device::methods() const { return own_methods::all; }

}  // namespace softhca::model::mlx5
