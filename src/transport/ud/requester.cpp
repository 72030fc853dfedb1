#include "transport/ud/requester.hpp"

#include <algorithm>

#include "wire/headers.hpp"

namespace softhca::transport::ud {

std::uint32_t Requester::count_psns() const {
  if (wqe_.opcode != Opcode::large_send) return 1;
  const std::uint32_t size = std::max(wqe_.large_send_size, 1U);
  return static_cast<std::uint32_t>(
      std::max<std::uint64_t>((wqe_.sges.length + size - 1) / size, 1));
}

[[gnu::flatten]] Result<> Requester::build(Burst& burst, std::uint32_t /*max_packets*/) {
  fill_headers(connection_, wqe_, state_.next_psn, burst);
  if (parameters_.type != QpType::raw_packet) {
    burst.qkey = qkey_for(parameters_, target());
  } else if (burst.total_length < wire::ethernet_header_size) {
    return refuse(reasons::BadMessageLength{burst.total_length, wire::ethernet_header_size});
  }
  if (wqe_.opcode == Opcode::large_send) return build_large_send(burst);
  burst.payload = {extents_.data(), 0, burst.total_length};
  SOFTHCA_TRY(gather(parameters_, wqe_, reach_, 0, burst.total_length, extents_.data()));
  return wqe_.checksums.ip || wqe_.checksums.transport ? add_checksums(burst) : Result<>{};
}

/// The program's buffer stays as it is.
[[gnu::cold]] Result<> Requester::add_checksums(const Burst& burst) {
  const bool frame = parameters_.type == QpType::raw_packet;
  memory::Copied copied =
      start_.emplace().read(burst.payload, frame ? LinkLayer::ethernet : LinkLayer::infiniband);
  if (copied == memory::Copied::yes) copied = start_->write_checksums(wqe_.checksums);
  if (copied == memory::Copied::busy) return refuse(reasons::Busy{});
  if (copied != memory::Copied::yes) {
    return refuse(reasons::MemoryUnreachable{KeyUse::request, wqe_.sges.entries[0].address});
  }
  extents_[0] = memory::extent_of(start_->bytes().data(), start_->bytes().size());
  const std::uint32_t copy = extents_[0].length;
  return gather(parameters_, wqe_, reach_, copy, burst.total_length - copy, &extents_[1]);
}

[[gnu::cold, gnu::noinline]] Result<> Requester::build_large_send(Burst& burst) {
  const std::uint32_t header = wqe_.large_send_header_size;
  const std::uint32_t size = wqe_.large_send_size;
  if (size == 0 || header + size > parameters_.mtu) {
    return refuse(reasons::BadMessageLength{header + size, parameters_.mtu});
  }
  if (psns_ > max_outstanding_packets) {
    return refuse(reasons::BadMessageLength{burst.total_length,
                                            std::uint64_t{size} * max_outstanding_packets});
  }
  const std::uint32_t offset = state_.next_packet * size;
  const std::uint32_t length = std::min(size, burst.total_length - offset);
  extents_[0] = memory::extent_of(wqe_.large_send_header, header);
  burst.opcode = Opcode::send;
  burst.payload = {extents_.data(), 0, header + length};
  return gather(parameters_, wqe_, reach_, offset, length, &extents_[1]);
}

[[gnu::flatten]] void Requester::sent(const Burst& /*burst*/) {
  advance(1);
  state_.unacknowledged_psn = state_.next_psn;
  retire();
}

}  // namespace softhca::transport::ud
