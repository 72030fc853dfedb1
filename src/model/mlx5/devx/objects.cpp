// The commands that make objects.
#include "adapter/regions.hpp"
#include "model/mlx5/devx/commands.hpp"
#include "model/mlx5/devx/events.hpp"
#include "model/mlx5/rings.hpp"

namespace softhca::model::mlx5::devx {
namespace {

using adapter::CompletionQueue;
using adapter::FindMemory;
using adapter::ProtectionDomain;
using adapter::SharedReceiveQueue;

/// The address of `size` bytes in a umem.
Result<std::uint64_t> place_of(const FindMemory& find, Fields fields, Field umem, Field offset,
                               std::uint64_t size) {
  const auto range = find(fields.get<adapter::Handle>(umem));
  if (!range) return refuse(reasons::NoSuchObject{ObjectKind::user_memory, fields.get(umem)});
  const std::uint64_t start = fields.long_word(offset);
  SOFTHCA_TRY(at_most(Quantity::user_memory_end, start, range->size()));
  SOFTHCA_TRY(at_most(Quantity::user_memory_end, start + size, range->size()));
  return range->begin + start;
}

Result<> check_unset(Fields fields, Field field, Quantity what) {
  if (!fields.is(field)) return {};
  return refuse(reasons::Unsupported{what, fields.long_word(field)});
}

Result<adapter::CqLayout> cq_layout_in(Fields command, const FindMemory& find) {
  SOFTHCA_TRY(command.reaches(context_command_end));
  const Fields cq = command.from(cqc::start);
  SOFTHCA_TRY(check_unset(cq, cqc::collapsed, Quantity::flags));
  const std::uint32_t count = 1U << cq.get(cqc::log_size);
  const std::uint32_t entry_size = block << cq.get(cqc::log_entry_blocks);
  SOFTHCA_LET(entries, place_of(find, command, cqc::umem, cqc::umem_offset,
                                std::uint64_t{count} * entry_size));
  SOFTHCA_LET(record,
              place_of(find, cq, cqc::record_umem, cqc::record_offset, sizeof(CqDoorbells)));
  SOFTHCA_LET(layout, cq_ring(entries, record, std::max(count - 1, 1U), entry_size));
  // It is never resized, so every entry can be used.
  layout.capacity = layout.ring.count = count;
  return layout;
}

Result<adapter::SrqLayout> srq_layout_in(Fields command, const FindMemory& find) {
  SOFTHCA_TRY(command.reaches(context_command_end));
  SOFTHCA_TRY(check_unset(command, rmpc::without_links, Quantity::flags));
  const Fields queue = command.from(rmpc::start);
  const auto kind = queue.get<rmpc::Kind>(rmpc::kind);
  if (kind > rmpc::Kind::cyclic) return refuse(reasons::Unsupported{Quantity::flags, raw(kind)});
  const std::uint64_t count = 1ULL << queue.get(rmpc::log_size);
  const std::uint32_t log_stride = queue.get(rmpc::log_stride);
  if (log_stride <= log_of(unit)) {
    return refuse(reasons::InvalidValue{Quantity::receive_segments, 0});
  }
  SOFTHCA_LET(entries, place_of(find, queue, rmpc::umem, rmpc::umem_offset, count << log_stride));
  SOFTHCA_LET(record, place_of(find, queue, rmpc::record_umem, rmpc::record_offset, sizeof(Be32)));
  SOFTHCA_LET(ring, receive_ring(entries, record, count, log_stride,
                                 kind == rmpc::Kind::cyclic ? receives::cyclic : 0));
  return adapter::SrqLayout{
      .ring = ring, .requests = ring.count, .segments = (1U << log_stride) / unit - 1};
}

Result<adapter::QpLayout> qp_layout_in(Fields command, const FindMemory& find) {
  SOFTHCA_TRY(command.reaches(context_command_end));
  const Fields qp = command.from(qpc::start);
  SOFTHCA_TRY(check_unset(qp, qpc::signed_entries, Quantity::qp_flags));
  SOFTHCA_TRY(check_unset(qp, qpc::without_record, Quantity::qp_flags));
  const bool receives = qp.get<qpc::Receives>(qpc::receive_kind) == qpc::Receives::own;
  const std::uint64_t receive_count = receives ? 1U << qp.get(qpc::log_receives) : 0;
  const std::uint32_t log_stride = log_of(unit) + qp.get(qpc::log_receive_units);
  const std::uint64_t blocks = qp.is(qpc::no_send_queue) ? 0 : 1U << qp.get(qpc::log_send_blocks);
  SOFTHCA_LET(buffer, place_of(find, command, qpc::umem, qpc::umem_offset,
                               (receive_count << log_stride) + blocks * block));
  SOFTHCA_LET(record,
              place_of(find, qp, qpc::record_umem, qpc::record_offset, sizeof(QpDoorbells)));
  SOFTHCA_LET(layout,
              qp_rings(buffer, record, blocks, receive_count, log_stride, qp.get(qpc::user_index)));
  layout.granted.send_requests = layout.send.count;
  return layout;
}

template <class Kind>
Result<Kind*> find_numbered(const adapter::Context& context, std::uint32_t number) {
  Kind* found = nullptr;
  const auto consider = [&](Kind& object) {
    if (raw(object.number()) == number) found = &object;
  };
  context.for_each<Kind>(consider);
  for (adapter::Object* object : context.imported(Kind::object_kind)) {
    consider(static_cast<Kind&>(*object));
  }
  if (found == nullptr) return refuse(reasons::NoSuchObject{Kind::object_kind, number});
  return found;
}

}  // namespace

Result<std::vector<adapter::Ring>> rings_in(Fields command, const FindMemory& find) {
  const auto ring_of = [](const auto& layout) { return std::vector{layout.ring}; };
  switch (command.get<Command>(head::opcode)) {
    case Command::create_cq: return cq_layout_in(command, find).map(ring_of);
    case Command::create_rmp: return srq_layout_in(command, find).map(ring_of);
    case Command::create_qp:
      return qp_layout_in(command, find).map([](const adapter::QpLayout& layout) {
        return std::vector{layout.receive, layout.send};
      });
    default: return std::vector<adapter::Ring>{};
  }
}

Object::~Object() { adapter().qp_numbers.release(first_reserved_, reserved_); }

adapter::Object* Object::inner(ObjectKind kind) const {
  return kind == inner_kind_ ? context().find(inner_handle_, kind).value_or(nullptr) : nullptr;
}

Result<> Object::retire() {
  if (adapter::Object* object = inner(inner_kind_)) SOFTHCA_TRY(context().destroy(*object));
  Events::of(context()).forget(inner_kind_, inner_handle_);
  return {};
}

template <class Kind, class... Arguments>
Result<Kind*> Object::make(Arguments&&... arguments) {
  context().event_queue = Events::of(context()).queue();
  SOFTHCA_LET(object, context().create<Kind>(std::forward<Arguments>(arguments)...));
  inner_kind_ = Kind::object_kind;
  inner_handle_ = object->handle();
  return object;
}

FindMemory Object::user_memory() {
  return [this](adapter::Handle handle) {
    return context().find<UserMemory>(handle).map(
        [&](UserMemory* found) { return memory_.emplace_back(found)->range; });
  };
}

Result<> Object::create(adapter::MethodCall& call, Fields command, const Answer& answer) {
  const Result<std::uint32_t> number = create_by_opcode(call, command);
  if (!number) {
    static_cast<void>(retire());
    return refuse(number.error());
  }
  answer.set(head::number, *number);
  return {};
}

Result<std::uint32_t> Object::create_by_opcode(adapter::MethodCall& call, Fields command) {
  switch (command.get<Command>(head::opcode)) {
    case Command::alloc_pd:
      return make<ProtectionDomain>().map([](auto* domain) { return raw(domain->number()); });
    case Command::create_cq: return create_cq(call, command);
    case Command::create_rmp: return create_srq(command);
    case Command::create_qp: return create_qp(command);
    case Command::create_dct: return create_dc_target(command);
    case Command::create_mkey: return create_key(command);
    case Command::create_general_object: return reserve_qp_numbers(command);
    // Signatures and steering start with these. Programs give them without asking for the
    // capability, and go on without the feature only after EOPNOTSUPP.
    case Command::create_psv:
    case Command::create_tir:
    case Command::alloc_flow_counter:
      return refuse(reasons::Unsupported{Quantity::firmware_feature, command.get(head::opcode)});
    default: return refuse_opcode(command);
  }
}

Result<std::uint32_t> Object::create_cq(adapter::MethodCall& call, Fields command) {
  SOFTHCA_LET(layout, cq_layout_in(command, user_memory()));
  const Fields fields = command.from(cqc::start);
  const auto announce = [this] {
    if (auto* cq = static_cast<CompletionQueue*>(inner(ObjectKind::completion_queue))) {
      Events::of(context()).announce_completions(*cq);
    }
  };
  SOFTHCA_LET(cq, make<CompletionQueue>(
                      adapter::CqOptions{.layout = layout,
                                         .channel = call.open_channel(announce),
                                         .timestamps = fields.is(cqc::timestamp_format),
                                         .ignore_overrun = fields.is(cqc::ignores_overrun)}));
  cq->record().moderation.store(
      {fields.get<std::uint16_t>(cqc::most_held), fields.get<std::uint16_t>(cqc::period)});
  return raw(cq->number());
}

Result<std::uint32_t> Object::create_srq(Fields command) {
  SOFTHCA_LET(layout, srq_layout_in(command, user_memory()));
  const Fields queue = command.from(rmpc::start);
  SOFTHCA_LET(domain, find_numbered<ProtectionDomain>(context(), queue.get(rmpc::domain)));
  SOFTHCA_LET(srq,
              make<SharedReceiveQueue>(adapter::SrqOptions{.domain = domain, .layout = layout}));
  SOFTHCA_TRY(srq->set_limit(queue.get(rmpc::limit)));
  return raw(srq->number());
}

Result<std::uint32_t> Object::create_qp(Fields command) {
  SOFTHCA_LET(layout, qp_layout_in(command, user_memory()));
  const Fields fields = command.from(qpc::start);
  const auto service = fields.get<std::uint8_t>(qpc::service);
  const auto* known =
      std::ranges::find(qpc::services, service, &std::pair<std::uint8_t, QpType>::first);
  if (known == qpc::services.end() || known->second == QpType::xrc_initiator) {
    return refuse(reasons::Unsupported{Quantity::flags, service});
  }
  SOFTHCA_LET(domain, find_numbered<ProtectionDomain>(context(), fields.get(qpc::domain)));
  SOFTHCA_LET(send_cq, find_numbered<CompletionQueue>(context(), fields.get(qpc::send_cq)));
  adapter::QpOptions options{.type = known->second,
                             .domain = domain,
                             .send_cq = send_cq,
                             .receive_cq = send_cq,
                             .layout = layout,
                             .block_own_multicast = fields.is(qpc::blocks_own_multicast)};
  const auto receives = fields.get<qpc::Receives>(qpc::receive_kind);
  // A DC initiator receives nothing, whatever it names.
  if (receives != qpc::Receives::none && options.type != QpType::dc_initiator) {
    SOFTHCA_LET(cq, find_numbered<CompletionQueue>(context(), fields.get(qpc::receive_cq)));
    options.receive_cq = cq;
    if (receives != qpc::Receives::own) {
      SOFTHCA_LET(srq, find_numbered<SharedReceiveQueue>(context(), fields.get(qpc::srq)));
      options.srq = srq;
    }
  }
  SOFTHCA_LET(qp, make<adapter::QueuePair>(options));
  return raw(qp->core().number());
}

Result<std::uint32_t> Object::create_dc_target(Fields command) {
  SOFTHCA_TRY(command.reaches(dctc::end));
  const Fields fields = command.from(dctc::start);
  SOFTHCA_LET(domain, find_numbered<ProtectionDomain>(context(), fields.get(dctc::domain)));
  SOFTHCA_LET(cq, find_numbered<CompletionQueue>(context(), fields.get(dctc::cq)));
  SOFTHCA_LET(srq, find_numbered<SharedReceiveQueue>(context(), fields.get(dctc::srq)));
  SOFTHCA_LET(qp, make<adapter::QueuePair>(adapter::QpOptions{
                      .type = QpType::dc_target,
                      .domain = domain,
                      .send_cq = cq,
                      .receive_cq = cq,
                      .srq = srq,
                      .layout = {.completion_handle = fields.get(dctc::user_index),
                                 .access_key = fields.long_word(dctc::key)}}));
  SOFTHCA_TRY(start_dc_target(*qp, fields));
  return raw(qp->core().number());
}

Result<std::uint32_t> Object::create_key(Fields command) {
  SOFTHCA_TRY(command.reaches(context_command_end));
  const Fields fields = command.from(mkc::start);
  const auto mode =
      static_cast<mkc::Mode>(fields.get(mkc::high_mode) << 2 | fields.get(mkc::low_mode));
  if (mode != mkc::Mode::list && mode != mkc::Mode::even_list) {
    return refuse(reasons::Unsupported{Quantity::key_mode, raw(mode)});
  }
  SOFTHCA_TRY(check_unset(fields, mkc::has_signature, Quantity::firmware_feature));
  const std::uint32_t count = command.get(mkc::part_count);
  SOFTHCA_TRY(at_most(Quantity::key_parts, count, memory::max_key_parts));
  SOFTHCA_TRY(command.reaches(context_command_end + count * unit * 8));
  std::vector<memory::KeyPart> parts;
  for (std::size_t at = 0; at < count; ++at) {
    const auto part = load<DataSegment>(&command.bytes(context_command_end)[at * unit]);
    parts.push_back({.address = part.address.get(),
                     .length = mode == mkc::Mode::list ? part.length.get()
                                                       : 1U << fields.get(mkc::log_part_length),
                     .key = Lkey{part.lkey.get()}});
  }
  SOFTHCA_LET(domain, find_numbered<ProtectionDomain>(context(), fields.get(mkc::domain)));
  const adapter::IndirectKeyOptions options{
      .capacity = fields.get(mkc::capacity),
      .tag = fields.get<std::uint8_t>(mkc::tag),
      .valid = !fields.is(mkc::is_free),
      .changeable = fields.is(mkc::changeable),
      .peers_invalidate = fields.is(mkc::peers_invalidate),
      .access = remote_access_in(fields, mkc::remote_read, mkc::remote_write, mkc::remote_atomic) |
                (fields.is(mkc::local_write) ? Access::local_write : Access::none),
      .iova = fields.long_word(mkc::iova),
      .length = fields.long_word(mkc::length),
      .parts = parts};
  SOFTHCA_LET(key, make<adapter::IndirectKey>(*domain, options));
  return key->key() >> 8;
}

/// They stand for QPs in rdma_cm's connections, where a DC target has to have many.
Result<std::uint32_t> Object::reserve_qp_numbers(Fields command) {
  const std::uint32_t type = command.get(head::modifier);
  if (type != general_object::reserved_qp_numbers) {
    return refuse(reasons::Unsupported{Quantity::firmware_feature, type});
  }
  const std::uint32_t count = 1U << command.get(general_object::log_count);
  SOFTHCA_TRY(at_most(Quantity::qp_number, count, 1U << general_object::log_reserved_qp_numbers));
  SOFTHCA_LET(first, adapter().qp_numbers.reserve(count, count));
  first_reserved_ = first;
  reserved_ = count;
  return adapter().state().qp_number_base() | first;
}

}  // namespace softhca::model::mlx5::devx
