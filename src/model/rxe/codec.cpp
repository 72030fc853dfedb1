// Reading send and receive entries, and writing completions.
#include "base/big_endian.hpp"
#include "model/rxe/formats.hpp"
#include "model/rxe/model.hpp"
#include "transport/burst.hpp"

namespace softhca::model::rxe {
namespace {

/// The ibv_wc_opcode of each `Opcode`.
constexpr std::array<std::uint8_t, raw(Opcode::flush) + 1> completion_codes{1, 1, 0, 0, 2, 3, 4,
                                                                            6, 5, 0, 7, 0, 9, 8};

/// What follows an entry's fixed part.
struct Data {
  DataHeader header;
  const std::byte* bytes;
  std::uint32_t room;
};

Data data_in(const RingView& ring, const std::byte* entry, std::uint32_t fixed_size) {
  return {load<DataHeader>(entry + fixed_size - sizeof(DataHeader)), entry + fixed_size,
          (1U << ring.log_stride) - fixed_size};
}

/// The header's length is not used: older providers add it up wrongly.
bool read_segments(const Data& data, transport::SegmentList& list) {
  if (data.header.segments > data.room / sizeof(DataSegment)) return false;
  for (std::uint32_t i = 0; i < data.header.segments; ++i) {
    const auto segment = load<DataSegment>(data.bytes + i * sizeof(DataSegment));
    list.add({segment.address, segment.length, Lkey{segment.lkey}});
  }
  return true;
}

/// ibv_wr_set_inline_data sets no flag, and leaves a length without segments.
bool is_inline(const Data& data, std::uint32_t flags) {
  return (flags & SendHeader::inlined) != 0 || data.header.segments == 0;
}

bool read_payload(const Data& data, std::uint32_t flags, transport::SendRequest& request) {
  if (!is_inline(data, flags)) return read_segments(data, request.segments);
  if (data.header.length > data.room) return false;
  request.inlined = true;
  request.segments.add({address_of(data.bytes), data.header.length, Lkey{}});
  return true;
}

void read_remote(const std::byte* operands, transport::SendRequest& request) {
  const auto remote = load<RemoteOperands>(operands);
  request.remote_address = RemoteAddress{remote.address};
  request.rkey = Rkey{remote.rkey};
}

void read_atomic(const std::byte* operands, transport::SendRequest& request) {
  const auto atomic = load<AtomicOperands>(operands);
  const bool compares = request.opcode == Opcode::compare_and_swap;
  request.remote_address = RemoteAddress{atomic.address};
  request.rkey = Rkey{atomic.rkey};
  request.atomic = {compares, atomic.compare_or_add,
                    compares ? atomic.swap : atomic.compare_or_add};
}

bool read_flush(const std::byte* operands, const Data& data, transport::SendRequest& request) {
  const auto flush = load<FlushOperands>(operands);
  const auto asked = [&](std::uint8_t bit, Access access) {
    return (flush.placement & bit) != 0 ? access : Access::none;
  };
  request.remote_address = RemoteAddress{flush.address};
  request.rkey = Rkey{flush.rkey};
  request.flush = {asked(FlushOperands::global, Access::flush_global) |
                       asked(FlushOperands::persistent, Access::flush_persistent),
                   flush.level == FlushOperands::whole_region, data.header.length};
  return flush.placement != 0 &&
         flush.placement <= (FlushOperands::global | FlushOperands::persistent) &&
         flush.level <= FlushOperands::whole_region;
}

void read_bind(const std::byte* operands, transport::SendRequest& request) {
  constexpr std::uint32_t tag = 0xff;
  const auto bind = load<BindOperands>(operands);
  request.bind = {.type = memory::WindowBind::either_type,
                  .window = Rkey{(bind.window & ~tag) | (bind.new_key & tag)},
                  .region = Lkey{bind.region},
                  .access = static_cast<Access>(bind.access),
                  .address = bind.address,
                  .length = bind.length};
}

void read_datagram(const std::byte* operands, transport::SendRequest& request) {
  const auto to = load<DatagramOperands>(operands);
  const GlobalRoute route{to.gid, to.flow_label & 0xfffff, to.gid_index, to.hop_limit,
                          to.traffic_class};
  request.address_number = transport::AddressNumber{to.address_number};
  request.target.datagram = {.address = {.port = to.port, .global = route},
                             .qp = Qpn{to.qp & raw(multicast_qpn)},
                             .qkey = Qkey{to.qkey}};
}

bool read_operation(const std::byte* operands, const Data& data, std::uint32_t flags, QpType type,
                    transport::SendRequest& request) {
  switch (request.opcode) {
    case Opcode::send:
    case Opcode::send_with_immediate:
    case Opcode::send_with_invalidate:
      if (is_datagram(type)) read_datagram(operands, request);
      return read_payload(data, flags, request);
    case Opcode::write:
    case Opcode::write_with_immediate:
      read_remote(operands, request);
      return read_payload(data, flags, request);
    case Opcode::read: read_remote(operands, request); return read_segments(data, request.segments);
    case Opcode::compare_and_swap:
    case Opcode::fetch_and_add:
      read_atomic(operands, request);
      return read_segments(data, request.segments);
    case Opcode::atomic_write:
      read_remote(operands, request);
      request.atomic = {.swap_or_add = load<std::uint64_t>(data.bytes)};
      return data.header.length == sizeof(std::uint64_t) && data.header.segments == 0;
    case Opcode::flush: return read_flush(operands, data, request);
    case Opcode::bind_window: read_bind(operands, request); return true;
    case Opcode::local_invalidate: return true;
    default: return false;
  }
}

/// Entries keep their indices.
void move_entries(const RingView& from, const RingView& to, std::uint32_t first,
                  std::uint32_t count) {
  count = std::min(count, to.count - 1);
  Queue(to).start_at(first);
  for (std::uint32_t index = first; index != first + count; ++index) {
    std::memcpy(to.entry(index), from.entry(index), std::size_t{1} << to.log_stride);
  }
  Queue(to).set_producer(first + count);
}

}  // namespace

void Model::clear_requests(const RingView& ring) const { Queue(ring).start_at(0); }

void Model::report_progress(const RingView& ring, std::uint32_t index) const {
  Queue(ring).set_consumer(index);
}

void Model::move_receives(const RingView& from, const RingView& to, std::uint32_t consumed) const {
  move_entries(from, to, consumed, receives_posted(from, consumed));
}

[[gnu::flatten]] bool Model::fetch_send(const RingView& ring, std::uint32_t index, QpType type,
                                        transport::SendRequest& request) const {
  if (Queue(ring).produced_from(index) == 0) return false;
  const std::byte* entry = ring.entry(index);
  const auto header = load<SendHeader>(entry);
  request.opcode =
      header.opcode < opcodes_by_code.size() ? opcodes_by_code[header.opcode] : Opcode::no_op;
  request.signaled = (header.flags & SendHeader::signaled) != 0;
  request.solicited = (header.flags & SendHeader::solicited) != 0;
  request.fenced = (header.flags & SendHeader::fence) != 0;
  request.inlined = false;
  request.span = 1;
  request.id = header.id;
  request.immediate =
      has_immediate(request.opcode) ? to_big_endian(header.immediate) : header.immediate;
  request.srq = {};
  request.address_number = transport::AddressNumber::none;
  request.segments.clear();
  request.malformed =
      !read_operation(entry + sizeof header, data_in(ring, entry, SendHeader::entry_size),
                      header.flags, type, request);
  return true;
}

Model::Fetched Model::fetch_plain(const RingView& ring, std::uint32_t index,
                                  transport::PlainRequest& plain,
                                  transport::InlineRoom& /*room*/) const {
  const std::uint32_t posted = Queue(ring).produced_from(index);
  if (posted == 0) return Fetched::nothing;
  const std::byte* entry = ring.entry(index);
  const auto header = load<SendHeader>(entry);
  if (header.opcode >= opcodes_by_code.size()) return Fetched::other;
  plain.opcode = opcodes_by_code[header.opcode];
  if (!transport::is_plain(plain.opcode)) return Fetched::other;
  const Data data = data_in(ring, entry, SendHeader::entry_size);
  plain.inlined = is_inline(data, header.flags);
  if (plain.inlined) {
    if (data.header.length > data.room) return Fetched::other;
    plain.data = {address_of(data.bytes), data.header.length};
  } else {
    if (data.header.segments != 1 || data.room < sizeof(DataSegment)) return Fetched::other;
    const auto segment = load<DataSegment>(data.bytes);
    plain.data = {segment.address, segment.length, Lkey{segment.lkey}};
  }
  const auto remote = load<RemoteOperands>(entry + sizeof header);
  plain.remote_address = RemoteAddress{remote.address};
  plain.rkey = Rkey{remote.rkey};
  plain.signaled = (header.flags & SendHeader::signaled) != 0;
  plain.solicited = (header.flags & SendHeader::solicited) != 0;
  plain.span = 1;
  plain.id = header.id;
  plain.immediate = to_big_endian(header.immediate);
  return posted == 1 ? Fetched::last_plain : Fetched::plain;
}

std::uint32_t Model::receives_posted(const RingView& ring, std::uint32_t consumed) const {
  return Queue(ring).produced_from(consumed);
}

/// An entry with an impossible count is a receive without room.
void Model::fetch_receive(const RingView& ring, std::uint32_t position, bool /*shared*/,
                          transport::ReceiveRequest& request) const {
  const std::byte* entry = ring.entry(position);
  request.id = load<std::uint64_t>(entry);
  request.segments.clear();
  read_segments(data_in(ring, entry, sizeof(ReceiveEntry)), request.segments);
}

void Model::clear_completions(const RingView& ring, std::uint32_t index) const {
  Queue(ring).start_at(index);
}

std::uint32_t Model::completions_unread(const RingView& ring, std::uint32_t produced) const {
  return Queue(ring).unconsumed_before(produced);
}

void Model::write_completion(const RingView& ring, std::uint32_t index,
                             const transport::Completion& completion,
                             const adapter::CompletionContext& context) const {
  const Opcode opcode = completion.opcode;
  CompletionEntry entry{.wr_id = completion.id,
                        .status = raw(completion.status),
                        .opcode = completion_codes[raw(opcode)],
                        .byte_len = completion.length,
                        .qp_num = raw(context.qp),
                        .wc_flags = has_immediate(opcode) ? with_immediate : 0,
                        .port_num = 1,
                        .reserved = raw(opcode)};
  if (!context.is_send) {
    entry.opcode = opcode == Opcode::write_with_immediate ? receives_write : completes_receive;
    entry.src_qp = raw(completion.origin.qp);
    entry.sl = completion.origin.service_level;
    entry.wc_flags |= completion.origin.global ? with_grh : 0;
    if (has_immediate(opcode)) entry.ex.imm_data = to_big_endian(completion.immediate);
    if (opcode == Opcode::send_with_invalidate) {
      entry.wc_flags |= with_invalidate;
      entry.ex.invalidate_rkey = completion.immediate;
    }
  } else if (opcode == Opcode::atomic_write) {
    entry.byte_len = sizeof(std::uint64_t);
  }
  store(ring.entry(index), entry);
  Queue(ring).set_producer(index + 1);
}

const std::byte* Model::watched_for(const RingView& ring, std::uint32_t /*index*/) const {
  return ring.record + offsetof(QueueHeader, producer);
}

bool Model::completion_written(const RingView& ring, std::uint32_t index) const {
  return Queue(ring).produced_from(index) == 1;
}

/// The consumer does not poll meanwhile.
std::uint32_t Model::switch_completions(const RingView& from, const RingView& to,
                                        std::uint32_t produced) const {
  const std::uint32_t unread = std::min(completions_unread(from, produced), to.count - 1);
  move_entries(from, to, produced - unread, unread);
  return produced;
}

}  // namespace softhca::model::rxe
