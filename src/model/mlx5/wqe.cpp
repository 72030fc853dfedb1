// Reading send and receive WQEs.
#include "model/connectx/receives.hpp"
#include "model/mlx5/codec.hpp"
#include "model/mlx5/wqe_extensions.hpp"
#include "transport/burst.hpp"

namespace softhca::model::mlx5 {
namespace {

using transport::SendWqe;

bool read_address(WqeReader& reader, bool ethernet, SendWqe& wqe) {
  AddressSegment start;
  RouteSegment route{};
  if (!reader.read(start)) return false;
  const bool extended = (start.qp.get() & AddressSegment::extended) != 0;
  if (extended && !reader.read(route)) return false;
  const auto level = static_cast<std::uint8_t>(start.rate_and_level & 0xf);
  Address address{.port = 1, .service_level = static_cast<std::uint8_t>(level >> 1)};
  if (!ethernet) {
    address = {1, Lid{start.lid.get()}, level, static_cast<std::uint8_t>(start.path_bits & 0x7f)};
  }
  const std::uint32_t word = route.grh_index_flow.get();
  if (extended && (ethernet || (word & RouteSegment::has_grh) != 0)) {
    address.global = {.destination = route.gid,
                      .flow_label = word & 0xfffff,
                      .source_gid_index = static_cast<std::uint8_t>(word >> 20),
                      .hop_limit = route.hop_limit,
                      .traffic_class = route.traffic_class};
  }
  std::construct_at(&wqe.target.datagram,
                    transport::DatagramTarget{.address = address,
                                              .qp = Qpn{start.qp.get() & low_24_bits},
                                              .qkey = static_cast<Qkey>(start.key.get() >> 32),
                                              .dc_key = start.key.get()});
  return true;
}

bool read_ethernet(WqeReader& reader, SendWqe& wqe) {
  EthernetSegment segment;
  if (!reader.peek(segment)) return false;
  wqe.checksums = {(segment.checksums & EthernetSegment::ip_checksum) != 0,
                   (segment.checksums & EthernetSegment::transport_checksum) != 0};
  return reader.take_inline(offsetof(EthernetSegment, header), segment.header_size.get(), wqe);
}

bool read_xrc(WqeReader& reader, SendWqe& wqe) {
  XrcSegment segment;
  if (!reader.read(segment)) return false;
  wqe.srq = Srqn{segment.srq.get() & low_24_bits};
  return true;
}

bool read_remote(WqeReader& reader, SendWqe& wqe) {
  RemoteSegment segment;
  if (!reader.read(segment)) return false;
  wqe.remote_address = RemoteAddress{segment.address.get()};
  wqe.rkey = Rkey{segment.rkey.get()};
  return true;
}

bool read_atomic(WqeReader& reader, SendWqe& wqe) {
  AtomicSegment segment;
  if (!read_remote(reader, wqe) || !reader.read(segment)) return false;
  wqe.atomic = {wqe.opcode == Opcode::compare_and_swap, segment.compare.get(),
                segment.swap_or_add.get()};
  return true;
}

/// A UMR that frees a key is an invalidation, but for a window of type one it is an empty bind.
[[gnu::cold, gnu::noinline]] Opcode umr_meaning(const RingView& ring, std::uint32_t index) {
  WqeReader reader(ring, index, unit + sizeof(UmrSegment) + sizeof(KeyContext));
  UmrSegment umr{};
  KeyContext key{};
  if (!reader.read(umr) || !reader.read(key)) return Opcode::bind_window;
  const bool frees = (key.state & KeyContext::is_free) != 0;
  if ((umr.flags & UmrSegment::has_list_offset) == 0) {
    return frees ? Opcode::local_invalidate : Opcode::change_key;
  }
  return frees && (umr.changes.get() & UmrSegment::changes_qp) != 0 ? Opcode::local_invalidate
                                                                    : Opcode::bind_window;
}

[[gnu::cold, gnu::noinline]] bool read_bind(WqeReader reader, SendWqe& wqe) {
  UmrSegment umr;
  KeyContext key;
  if (!reader.read(umr) || !reader.read(key)) return false;
  wqe.bind = {
      .type = (umr.changes.get() & UmrSegment::changes_qp) != 0 ? WindowType::two : WindowType::one,
      .window = Rkey{(wqe.immediate & ~0xffU) | (key.qp_and_tag.get() & 0xff)}};
  if ((key.state & KeyContext::is_free) != 0) return true;
  DataSegment range;
  if ((umr.flags & UmrSegment::list_is_inline) == 0 || !reader.read(range)) return false;
  wqe.bind.access = access_in(key);
  wqe.bind.region = Lkey{range.lkey.get()};
  wqe.bind.address = range.address.get();
  wqe.bind.length = key.length.get();
  if (key.start.get() == wqe.bind.address) return true;
  wqe.bind.access = wqe.bind.access | Access::zero_based;
  return key.start.get() == 0;
}

/// Inline data may stand between the pointers, which is how UCX sends a header with a buffer.
bool read_data(WqeReader& reader, SendWqe& wqe) {
  std::optional<std::uint32_t> keyless;
  for (DataSegment segment; reader.peek(segment);) {
    const std::uint32_t length = segment.length.get();
    if ((length & DataSegment::inlined) != 0) {
      if (!reader.take_inline(sizeof(Be32), length & ~DataSegment::inlined, wqe)) return false;
      continue;
    }
    if (segment.lkey.get() == 0) [[unlikely]] {
      keyless = wqe.sges.count;
    }
    // To the hardware a length of 0 is 2 GiB.
    wqe.sges.add({segment.address.get(), length != 0 ? length : DataSegment::inlined,
                  Lkey{segment.lkey.get()}});
    reader.skip(unit);
  }
  if (!wqe.inlined) return true;
  // That pointer would pass for inline data. So it goes first, where it fails the WQE for its key.
  if (keyless) {
    wqe.inlined = false;
    std::swap(wqe.sges.entries[0], wqe.sges.entries[*keyless]);
  }
  return !transport::traits(wqe.opcode).fetches;
}

bool read_segments(WqeReader reader, QpType type, bool ethernet, std::uint8_t modifier,
                   SendWqe& wqe) {
  // The transport refuses the opcodes that a type lacks, whatever follows them.
  if (!transport::allowed_on(type, wqe.opcode)) return true;
  if (wqe.opcode == Opcode::bind_window) return read_bind(reader, wqe);
  if (wqe.opcode == Opcode::change_key) return read_key_change(reader, wqe);
  if (wqe.opcode == Opcode::copy) return read_copy(reader, modifier, wqe);
  if (transport::traits(wqe.opcode).local()) return true;
  if (wqe.opcode == Opcode::large_send) return false;
  if (type == QpType::raw_packet && !read_ethernet(reader, wqe)) return false;
  if (type == QpType::xrc_initiator && !read_xrc(reader, wqe)) return false;
  if ((is_datagram(type) || is_dc(type)) && !read_address(reader, ethernet, wqe)) return false;
  if (type == QpType::gsi) {
    wqe.target.datagram.pkey = static_cast<Pkey>(wqe.target.datagram.dc_key);
  }
  if (transport::is_masked(wqe.opcode)) {
    return read_remote(reader, wqe) && read_masked_atomic(reader, modifier, wqe) &&
           read_data(reader, wqe) &&
           wqe.sges.length == (modifier == ControlSegment::four_bytes ? 4U : 8U);
  }
  if (transport::is_atomic(wqe.opcode)) return read_atomic(reader, wqe) && read_data(reader, wqe);
  return (transport::traits(wqe.opcode).sends || read_remote(reader, wqe)) &&
         read_data(reader, wqe);
}

}  // namespace

std::optional<Opcode> Codec::posted_opcode(const RingView& ring, std::uint32_t index) const {
  // Entries have no owner bit: only the record tells.
  const auto posted = static_cast<std::uint16_t>(read_word(ring.record) - index);
  if (posted == 0 || posted > ring.count) return std::nullopt;
  const auto code = static_cast<std::uint8_t>(read_word(ring.entry(index)));
  if (code == umr_opcode) [[unlikely]] {
    return umr_meaning(ring, index);
  }
  return opcodes_by_code[code].value_or(adapter::unknown_opcode);
}

[[gnu::flatten]] void Codec::read_send(const RingView& ring, std::uint32_t index, Opcode opcode,
                                       QpType type, transport::SendWqe& wqe) const {
  const auto control = load<ControlSegment>(ring.entry(index));
  const std::uint32_t size = (control.qp_and_size.get() & 0xff) * unit;
  const std::uint32_t blocks = (size + block - 1) >> log_block;
  const bool fits = size != 0 && size <= max_send_entry && blocks <= ring.count;

  wqe.opcode = opcode;
  wqe.signaled = (control.flags & ControlSegment::signaled) != 0;
  wqe.solicited = (control.flags & ControlSegment::solicited) != 0;
  // The small fence waits only for a UMR, which is done before the next WQE starts anyway.
  wqe.fenced = (control.flags & ControlSegment::any_fence) > 1U << 5;
  wqe.checksums = {};
  wqe.inlined = false;
  wqe.span = fits ? blocks : 1;
  wqe.id = 0;
  wqe.immediate = control.immediate.get();
  wqe.srq = {};
  wqe.sges.clear();
  wqe.malformed =
      !fits || !read_segments({ring, index, size}, type, ring.ethernet, control.modifier, wqe);
}

std::uint32_t Codec::receives_posted(const RingView& ring, std::uint32_t consumed) const {
  return count_receives(ring, consumed);
}

void Codec::fetch_receive(const RingView& ring, std::uint32_t position, bool shared,
                          transport::ReceiveWqe& wqe) const {
  const bool has_header = shared || (ring.detail & receives::signed_entries) != 0;
  read_receive(ring, position, shared, has_header ? unit : 0, wqe);
}

std::uint32_t Codec::next_shared_slot(const RingView& ring, std::uint32_t slot) const {
  return (ring.detail & receives::cyclic) != 0 ? (slot + 1) & (ring.count - 1)
                                               : linked_slot(ring, slot);
}

}  // namespace softhca::model::mlx5
