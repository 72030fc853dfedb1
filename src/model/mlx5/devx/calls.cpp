#include "model/mlx5/devx/calls.hpp"

#include <rdma/mlx5_user_ioctl_cmds.h>
#include <rdma/mlx5_user_ioctl_verbs.h>

#include "model/mlx5/devx/commands.hpp"
#include "model/mlx5/devx/events.hpp"

namespace softhca::model::mlx5::devx {
namespace {

using adapter::completion_vectors;
using adapter::Handle;
using adapter::QueuePair;

constexpr std::uint32_t longest_later_answer = 1024;

Result<Fields> firmware_command(const Arguments& in, std::uint16_t id) {
  const Fields command(in.bytes(id));
  SOFTHCA_TRY(command.reaches(head::end));
  return command;
}

/// The handle is a DEVX object's, or that of a QP which verbs have made.
Result<QueuePair*> qp_meant(const MethodCall& call, Fields command) {
  const Handle handle = call.arguments.handle(MLX5_IB_ATTR_DEVX_OBJ_MODIFY_HANDLE);
  const auto wrapper = call.context.find<Object>(handle);
  const std::uint32_t number = command.get(head::number);
  for (adapter::Object* object :
       {wrapper ? (*wrapper)->inner(ObjectKind::queue_pair) : nullptr,
        call.context.find(handle, ObjectKind::queue_pair).value_or(nullptr)}) {
    auto* qp = static_cast<QueuePair*>(object);
    if (qp != nullptr && raw(qp->core().number()) == number) return qp;
  }
  return refuse(reasons::NoSuchObject{ObjectKind::queue_pair, number});
}

Result<memory::AddressRange> user_memory_in(const Arguments& in) {
  const std::uint64_t address = in.long_word(MLX5_IB_ATTR_DEVX_UMEM_REG_ADDR);
  const std::uint64_t length = in.long_word(MLX5_IB_ATTR_DEVX_UMEM_REG_LEN);
  if (length == 0 || address + length < address || page_ceil(address + length) < address) {
    return refuse(reasons::InvalidValue{Quantity::region_length, length});
  }
  return memory::AddressRange{address, address + length};
}

}  // namespace

Result<MethodResponse> general_command(MethodCall& call) {
  SOFTHCA_LET(command, firmware_command(call.arguments, MLX5_IB_ATTR_DEVX_OTHER_CMD_IN));
  MethodResponse response;
  SOFTHCA_TRY(query(call.context.adapter(), command, Answer(response.provider)));
  return response;
}

Result<MethodNeeds> needs_of_object(const Arguments& in, const FindMemory& find) {
  SOFTHCA_LET(rings, rings_in(Fields(in.bytes(MLX5_IB_ATTR_DEVX_OBJ_CREATE_CMD_IN)), find));
  return MethodNeeds{.rings = rings};
}

Result<MethodResponse> create_object(MethodCall& call) {
  SOFTHCA_LET(command, firmware_command(call.arguments, MLX5_IB_ATTR_DEVX_OBJ_CREATE_CMD_IN));
  Bytes answer;
  SOFTHCA_LET(object, call.context.create<Object>(call, command, Answer(answer)));
  return MethodResponse{to_bytes(object->handle()), answer, object};
}

Result<MethodResponse> modify_object(MethodCall& call) {
  SOFTHCA_LET(command, firmware_command(call.arguments, MLX5_IB_ATTR_DEVX_OBJ_MODIFY_CMD_IN));
  if (!modifies_qp(command)) return refuse_opcode(command);
  SOFTHCA_LET(qp, qp_meant(call, command));
  SOFTHCA_TRY(modify_qp(*qp, command));
  return MethodResponse{};
}

Result<MethodResponse> query_object(MethodCall& call) {
  SOFTHCA_LET(command, firmware_command(call.arguments, MLX5_IB_ATTR_DEVX_OBJ_QUERY_CMD_IN));
  if (command.get<Command>(head::opcode) != Command::query_qp) {
    return refuse_opcode(command);
  }
  SOFTHCA_LET(qp, qp_meant(call, command));
  MethodResponse response;
  query_qp(*qp, Answer(response.provider));
  return response;
}

Result<MethodResponse> open_answers(MethodCall& call) {
  SOFTHCA_TRY(call.open_event_file(sizeof(std::uint64_t), false));
  return MethodResponse{};
}

Result<MethodResponse> query_later(MethodCall& call) {
  const std::uint32_t length = call.arguments.word(MLX5_IB_ATTR_DEVX_OBJ_QUERY_ASYNC_OUT_LEN);
  SOFTHCA_TRY(at_most(Quantity::command_size, length, longest_later_answer));
  SOFTHCA_LET(answers, call.event_file());
  SOFTHCA_LET(response, query_object(call));
  Bytes answer = to_bytes(call.arguments.long_word(MLX5_IB_ATTR_DEVX_OBJ_QUERY_ASYNC_WR_ID));
  response.provider.resize(length);
  answer.insert(answer.end(), response.provider.begin(), response.provider.end());
  answers.lock()->post(nullptr, std::move(answer));
  return MethodResponse{};
}

Result<MethodNeeds> needs_of_memory(const Arguments& in, const FindMemory& /*find*/) {
  SOFTHCA_LET(range, user_memory_in(in));
  const auto access = static_cast<Access>(in.word(MLX5_IB_ATTR_DEVX_UMEM_REG_ACCESS));
  return MethodNeeds{.memory = range, .writable = allows(access, Access::local_write)};
}

Result<MethodResponse> register_memory(MethodCall& call) {
  SOFTHCA_LET(range, user_memory_in(call.arguments));
  SOFTHCA_LET(memory, call.context.create<UserMemory>(range));
  return MethodResponse{.fields = to_bytes(memory->handle()), .made = memory};
}

Result<MethodResponse> query_event_queue(MethodCall& call) {
  // The lower ones are the driver's.
  constexpr std::uint32_t first = 4;
  const std::uint32_t vector = call.arguments.word(MLX5_IB_ATTR_DEVX_QUERY_EQN_USER_VEC);
  SOFTHCA_TRY(at_most(Quantity::completion_vector, vector, completion_vectors - 1));
  return MethodResponse{to_bytes(first + vector)};
}

Result<MethodResponse> open_channel(MethodCall& call) {
  constexpr std::uint32_t cookie = 8, entry = 64;
  const std::uint32_t flags = call.arguments.word(MLX5_IB_ATTR_DEVX_ASYNC_EVENT_FD_ALLOC_FLAGS);
  if (flags > MLX5_IB_UAPI_DEVX_CR_EV_CH_FLAGS_OMIT_DATA) {
    return refuse(reasons::InvalidValue{Quantity::flags, flags});
  }
  SOFTHCA_TRY(call.open_event_file(flags != 0 ? cookie : cookie + entry, flags != 0));
  return MethodResponse{};
}

Result<MethodNeeds> needs_of_subscription(const Arguments& in, const FindMemory& /*find*/) {
  return MethodNeeds{.descriptor = in.descriptor(MLX5_IB_ATTR_DEVX_SUBSCRIBE_EVENT_FD_NUM)};
}

Result<MethodResponse> subscribe(MethodCall& call) {
  const Arguments& in = call.arguments;
  SOFTHCA_LET(channel, call.event_file());
  const adapter::Object* source = nullptr;
  if (in.has(MLX5_IB_ATTR_DEVX_SUBSCRIBE_EVENT_OBJ_HANDLE)) {
    const Handle handle = in.handle(MLX5_IB_ATTR_DEVX_SUBSCRIBE_EVENT_OBJ_HANDLE);
    SOFTHCA_LET(object, call.context.find<Object>(handle));
    source = object->source_of_events();
    if (source == nullptr) return refuse(reasons::NoSuchObject{object->kind(), raw(handle)});
  }
  const ByteView events = in.bytes(MLX5_IB_ATTR_DEVX_SUBSCRIBE_EVENT_TYPE_NUM_LIST);
  constexpr std::size_t size = sizeof(Subscription::event);
  UniqueFd counter = call.take_descriptor();
  if (events.empty() || events.size() % size != 0 ||
      (in.has(MLX5_IB_ATTR_DEVX_SUBSCRIBE_EVENT_FD_NUM) && (!counter || events.size() != size))) {
    return refuse(reasons::InvalidValue{Quantity::subscriptions, events.size() / size});
  }
  std::vector<Subscription> subscriptions;
  for (std::size_t at = 0; at < events.size(); at += size) {
    subscriptions.push_back({load<std::uint16_t>(&events[at]),
                             in.long_word(MLX5_IB_ATTR_DEVX_SUBSCRIBE_EVENT_COOKIE), channel});
  }
  subscriptions.front().counter = std::move(counter);
  SOFTHCA_TRY(Events::of(call.context).subscribe(source, std::move(subscriptions)));
  return MethodResponse{};
}

}  // namespace softhca::model::mlx5::devx
