// Reading send and receive WQEs.
#include <algorithm>

#include "model/efa/codec.hpp"
#include "model/efa/formats.hpp"

namespace softhca::model::efa {
namespace {

using Bookmark = ReceiveRecord::Bookmark;

void add_buffer(const std::byte* place, transport::SgeList& list) {
  const auto buffer = load<Buffer>(place);
  list.add({buffer.address, buffer.length, Lkey{buffer.key & key_mask}});
}

bool read_payload(const SendHeader& header, const std::byte* body, transport::SendWqe& wqe) {
  if (wqe.inlined) {
    if (header.length > max_inline_bytes) return false;
    wqe.sges.add({address_of(body), header.length, Lkey{}});
    return true;
  }
  if (header.length != 0) add_buffer(body, wqe.sges);
  if (header.length > 1) add_buffer(body + sizeof(Buffer), wqe.sges);
  return header.length <= max_send_segments;
}

bool read_rdma(const SendHeader& header, const std::byte* body, transport::SendWqe& wqe) {
  const auto remote = load<Buffer>(body);
  wqe.remote_address = RemoteAddress{remote.address};
  wqe.rkey = Rkey{remote.key};
  if (header.length != 0) add_buffer(body + sizeof(Buffer), wqe.sges);
  return !wqe.inlined && header.length <= 1 && wqe.sges.length == remote.length;
}

std::atomic_ref<Bookmark> bookmark_of(const RingView& ring) {
  return std::atomic_ref(reinterpret_cast<ReceiveRecord*>(ring.record)->bookmark);
}

/// The first descriptor of the receive that was read last, or of the one after it.
std::uint16_t start_of(const RingView& ring, std::uint32_t receive) {
  const Bookmark mark = bookmark_of(ring).load(std::memory_order_relaxed);
  const bool same = mark.receive == static_cast<std::uint16_t>(receive);
  return static_cast<std::uint16_t>(mark.start + (same ? 0 : mark.descriptors));
}

/// True if it is its receive's last.
bool add_descriptor(const RingView& ring, std::uint32_t position, transport::ReceiveWqe& wqe) {
  const auto descriptor = load<ReceiveDescriptor>(ring.entry(position));
  // libefa gives only the first an id.
  if (wqe.sges.count == 0) wqe.id = descriptor.id;
  wqe.sges.add({descriptor.address, descriptor.length, Lkey{descriptor.key & key_mask}});
  return (descriptor.key & ReceiveDescriptor::last) != 0;
}

}  // namespace

std::optional<Opcode> Codec::posted_opcode(const RingView& ring, std::uint32_t index) const {
  const auto posted = static_cast<std::uint16_t>(rung_count(ring) - index);
  if (posted == 0 || posted > ring.count) return std::nullopt;
  const auto control = load<std::uint8_t>(ring.entry(index) + offsetof(SendHeader, control));
  const bool immediate = (control & SendHeader::has_immediate) != 0;
  switch (static_cast<Operation>(control & SendHeader::operation_mask)) {
    [[likely]] case Operation::send : return immediate ? Opcode::send_with_immediate : Opcode::send;
    case Operation::write: return immediate ? Opcode::write_with_immediate : Opcode::write;
    case Operation::read: return Opcode::read;
  }
  return adapter::unknown_opcode;
}

[[gnu::flatten]] void Codec::read_send(const RingView& ring, std::uint32_t index, Opcode opcode,
                                       QpType /*type*/, transport::SendWqe& wqe) const {
  const std::byte* entry = ring.entry(index);
  const auto header = load<SendHeader>(entry);
  wqe.opcode = opcode;
  wqe.signaled = true;
  wqe.solicited = wqe.fenced = false;
  wqe.inlined = (header.control & SendHeader::inlined) != 0;
  wqe.checksums = {};
  wqe.span = 1;
  wqe.id = header.id;
  wqe.immediate = header.immediate;
  wqe.srq = {};
  wqe.address_number = transport::AddressNumber{header.address_handle};
  wqe.target.datagram = {.qp = Qpn{header.qp}, .qkey = Qkey{header.qkey}};
  wqe.sges.clear();
  const bool sends = opcode == Opcode::send || opcode == Opcode::send_with_immediate;
  const std::byte* body = entry + sizeof header;
  wqe.malformed = !(sends ? read_payload(header, body, wqe) : read_rdma(header, body, wqe)) ||
                  header.address_handle == 0;
}

std::uint32_t Codec::receives_posted(const RingView& ring, std::uint32_t consumed) const {
  const bool single = ring.detail == 1;
  const std::uint32_t start = single ? consumed : start_of(ring, consumed);
  const std::uint32_t descriptors =
      std::min<std::uint32_t>(static_cast<std::uint16_t>(rung_count(ring) - start), ring.count);
  if (single) return descriptors;
  std::uint32_t receives = 0;
  for (std::uint32_t i = 0; i < descriptors; ++i) {
    if ((load<ReceiveDescriptor>(ring.entry(start + i)).key & ReceiveDescriptor::last) != 0) {
      ++receives;
    }
  }
  return receives;
}

void Codec::fetch_receive(const RingView& ring, std::uint32_t position, bool /*shared*/,
                          transport::ReceiveWqe& wqe) const {
  wqe.sges.clear();
  if (ring.detail == 1) [[likely]] {
    add_descriptor(ring, position, wqe);
    return;
  }
  const std::uint16_t start = start_of(ring, position);
  while (!add_descriptor(ring, start + wqe.sges.count, wqe) &&
         wqe.sges.count < max_receive_segments) {
  }
  bookmark_of(ring).store(
      {static_cast<std::uint16_t>(position), start, static_cast<std::uint16_t>(wqe.sges.count)},
      std::memory_order_relaxed);
}

}  // namespace softhca::model::efa
