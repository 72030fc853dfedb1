#include "transport/burst.hpp"

namespace softhca::transport {
namespace {

template <class Packets>
Packets slice_of(const Packets& whole, std::uint32_t skipped, std::uint32_t count) {
  Packets part = whole;
  const bool reaches_end = skipped + count == whole.packets;
  const std::uint32_t offset = skipped * whole.mtu;
  part.first = whole.first && skipped == 0;
  part.last = whole.last && reaches_end;
  part.psn = whole.psn + skipped;
  part.packets = count;
  part.payload =
      whole.payload.slice(offset, reaches_end ? whole.payload.length - offset : count * whole.mtu);
  return part;
}

}  // namespace

[[gnu::noinline]] Burst Burst::slice(std::uint32_t skipped, std::uint32_t count) const {
  Burst part = slice_of(*this, skipped, count);
  part.wants_ack = wants_ack && skipped + count == packets;
  if (!part.last) part.opcode = traits(opcode).writes ? Opcode::write : Opcode::send;
  return part;
}

[[gnu::noinline]] Answer Answer::slice(std::uint32_t skipped, std::uint32_t count) const {
  Answer part = slice_of(*this, skipped, count);
  part.cut_short = cut_short && skipped + count == packets;
  return part;
}

}  // namespace softhca::transport
