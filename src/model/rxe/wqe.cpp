// Reading send and receive WQEs.
#include "base/big_endian.hpp"
#include "model/rxe/codec.hpp"
#include "model/rxe/formats.hpp"
#include "transport/burst.hpp"

namespace softhca::model::rxe {
namespace {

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
bool read_segments(const Data& data, transport::SgeList& list) {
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

bool read_payload(const Data& data, std::uint32_t flags, transport::SendWqe& wqe) {
  if (!is_inline(data, flags)) return read_segments(data, wqe.sges);
  if (data.header.length > data.room) return false;
  wqe.inlined = true;
  wqe.sges.add({address_of(data.bytes), data.header.length, Lkey{}});
  return true;
}

void read_remote(const std::byte* operands, transport::SendWqe& wqe) {
  const auto remote = load<RemoteOperands>(operands);
  wqe.remote_address = RemoteAddress{remote.address};
  wqe.rkey = Rkey{remote.rkey};
}

void read_atomic(const std::byte* operands, transport::SendWqe& wqe) {
  const auto atomic = load<AtomicOperands>(operands);
  const bool compares = wqe.opcode == Opcode::compare_and_swap;
  wqe.remote_address = RemoteAddress{atomic.address};
  wqe.rkey = Rkey{atomic.rkey};
  wqe.atomic = {compares, atomic.compare_or_add, compares ? atomic.swap : atomic.compare_or_add};
}

bool read_flush(const std::byte* operands, const Data& data, transport::SendWqe& wqe) {
  const auto flush = load<FlushOperands>(operands);
  const auto asked = [&](std::uint8_t bit, Access access) {
    return (flush.placement & bit) != 0 ? access : Access::none;
  };
  wqe.remote_address = RemoteAddress{flush.address};
  wqe.rkey = Rkey{flush.rkey};
  wqe.flush = {asked(FlushOperands::global, Access::flush_global) |
                   asked(FlushOperands::persistent, Access::flush_persistent),
               flush.level == FlushOperands::whole_region, data.header.length};
  return flush.placement != 0 &&
         flush.placement <= (FlushOperands::global | FlushOperands::persistent) &&
         flush.level <= FlushOperands::whole_region;
}

void read_bind(const std::byte* operands, transport::SendWqe& wqe) {
  constexpr std::uint32_t tag = 0xff;
  const auto bind = load<BindOperands>(operands);
  wqe.bind = {.type = memory::WindowBind::either_type,
              .window = Rkey{(bind.window & ~tag) | (bind.new_key & tag)},
              .region = Lkey{bind.region},
              .access = static_cast<Access>(bind.access),
              .address = bind.address,
              .length = bind.length};
}

void read_datagram(const std::byte* operands, transport::SendWqe& wqe) {
  const auto to = load<DatagramOperands>(operands);
  const GlobalRoute route{to.gid, to.flow_label & 0xfffff, to.gid_index, to.hop_limit,
                          to.traffic_class};
  wqe.address_number = transport::AddressNumber{to.address_number};
  wqe.target.datagram = {.address = {.port = to.port, .global = route},
                         .qp = Qpn{to.qp & raw(multicast_qpn)},
                         .qkey = Qkey{to.qkey}};
}

bool read_operation(const std::byte* operands, const Data& data, std::uint32_t flags, QpType type,
                    transport::SendWqe& wqe) {
  switch (wqe.opcode) {
    case Opcode::send:
    case Opcode::send_with_immediate:
    case Opcode::send_with_invalidate:
      if (is_datagram(type)) read_datagram(operands, wqe);
      return read_payload(data, flags, wqe);
    case Opcode::write:
    case Opcode::write_with_immediate:
      read_remote(operands, wqe);
      return read_payload(data, flags, wqe);
    case Opcode::read: read_remote(operands, wqe); return read_segments(data, wqe.sges);
    case Opcode::compare_and_swap:
    case Opcode::fetch_and_add: read_atomic(operands, wqe); return read_segments(data, wqe.sges);
    case Opcode::atomic_write:
      read_remote(operands, wqe);
      wqe.atomic = {.swap_or_add = load<std::uint64_t>(data.bytes)};
      return data.header.length == sizeof(std::uint64_t) && data.header.segments == 0;
    case Opcode::flush: return read_flush(operands, data, wqe);
    case Opcode::bind_window: read_bind(operands, wqe); return true;
    case Opcode::local_invalidate: return true;
    default: return false;
  }
}

}  // namespace

void Codec::report_progress(const RingView& ring, std::uint32_t index) const {
  Queue(ring).set_consumer(index);
}

std::optional<Opcode> Codec::posted_opcode(const RingView& ring, std::uint32_t index) const {
  if (Queue(ring).produced_from(index) == 0) return std::nullopt;
  const auto code = load<SendHeader>(ring.entry(index)).opcode;
  return code < opcodes_by_code.size() ? opcodes_by_code[code] : adapter::unknown_opcode;
}

[[gnu::flatten]] void Codec::read_send(const RingView& ring, std::uint32_t index, Opcode opcode,
                                       QpType type, transport::SendWqe& wqe) const {
  const std::byte* entry = ring.entry(index);
  const auto header = load<SendHeader>(entry);
  wqe.opcode = opcode;
  wqe.signaled = (header.flags & SendHeader::signaled) != 0;
  wqe.solicited = (header.flags & SendHeader::solicited) != 0;
  wqe.fenced = (header.flags & SendHeader::fence) != 0;
  wqe.inlined = false;
  wqe.span = 1;
  wqe.id = header.id;
  wqe.immediate = has_immediate(wqe.opcode) ? to_big_endian(header.immediate) : header.immediate;
  wqe.srq = {};
  wqe.address_number = transport::AddressNumber::none;
  wqe.sges.clear();
  wqe.malformed = !read_operation(
      entry + sizeof header, data_in(ring, entry, SendHeader::entry_size), header.flags, type, wqe);
}

std::uint32_t Codec::receives_posted(const RingView& ring, std::uint32_t consumed) const {
  return Queue(ring).produced_from(consumed);
}

/// An entry with an impossible count is a receive without room.
void Codec::fetch_receive(const RingView& ring, std::uint32_t position, bool /*shared*/,
                          transport::ReceiveWqe& wqe) const {
  const std::byte* entry = ring.entry(position);
  wqe.id = load<std::uint64_t>(entry);
  wqe.sges.clear();
  read_segments(data_in(ring, entry, sizeof(ReceiveEntry)), wqe.sges);
}

}  // namespace softhca::model::rxe
