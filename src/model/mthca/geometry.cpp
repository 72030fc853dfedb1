#include "model/mthca/geometry.hpp"

#include "base/result.hpp"
#include "model/mthca/formats.hpp"
#include "wire/headers.hpp"

namespace softhca::model::mthca {
namespace {

constexpr std::uint32_t header_size = sizeof(Header);

std::uint8_t log_stride_for(std::uint32_t size) { return log_of(std::max(size, least_stride)); }

/// A queue that nobody asked for stays empty.
std::uint32_t count_for(std::uint32_t requests) {
  return requests == 0 ? 0 : std::bit_ceil(requests);
}

/// The bytes before a send's gather list. An atomic's one segment fits in the least stride.
std::uint32_t fixed_part(QpType type) {
  constexpr std::uint32_t longest_headers =
      wire::lrh_size + wire::grh_size + wire::bth_size + wire::deth_size + wire::immediate_size;
  if (is_special(type)) return header_size + in_whole_units(inline_header + longest_headers);
  return header_size + (type == QpType::ud ? sizeof(DatagramSegment) : sizeof(RemoteSegment));
}

std::uint32_t room_in(const adapter::Ring& ring, std::uint32_t fixed) {
  return std::min(1U << ring.log_stride, largest_entry) - fixed;
}

}  // namespace

Result<adapter::CqLayout> size_cq(const adapter::Limits& limits, std::uint32_t entries) {
  if (entries == 0) return refuse(reasons::InvalidValue{Quantity::cq_entries, 0});
  SOFTHCA_TRY(at_most(Quantity::cq_entries, entries, limits.cq_entries));
  // One entry always stays the hardware's, which is where a reader stops.
  const std::uint32_t count = std::bit_ceil(entries + 1);
  return adapter::CqLayout{.ring = {.count = count, .log_stride = log_completion_stride},
                           .capacity = count - 1};
}

Result<adapter::SrqLayout> size_srq(const adapter::Limits& limits, std::uint32_t requests,
                                    std::uint32_t segments) {
  SOFTHCA_TRY(at_most(Quantity::receive_requests, requests, limits.srq_requests));
  SOFTHCA_TRY(at_most(Quantity::receive_segments, segments, limits.srq_segments));
  // The list of free entries is never empty.
  const std::uint32_t count = std::bit_ceil(requests + 1);
  return adapter::SrqLayout{
      .ring = {.count = count, .log_stride = log_stride_for(header_size + segments * unit)},
      .requests = count - 1,
      .segments = segments};
}

Result<adapter::QpLayout> size_qp(const adapter::Limits& limits, const adapter::QpShape& shape) {
  if (!limits.has(shape.type)) {
    return refuse(reasons::Unsupported{Quantity::qp_type, raw(shape.type)});
  }
  const QpCapacity& asked = shape.capacity;
  const std::uint32_t fixed = fixed_part(shape.type);
  SOFTHCA_TRY(at_most(Quantity::send_requests, asked.send_requests, limits.qp_requests));
  SOFTHCA_TRY(at_most(Quantity::receive_requests, asked.receive_requests, limits.qp_requests));
  SOFTHCA_TRY(at_most(Quantity::send_segments, asked.send_segments,
                      std::min(limits.segments, (largest_entry - fixed) / unit)));
  SOFTHCA_TRY(at_most(Quantity::receive_segments, asked.receive_segments, limits.segments));
  SOFTHCA_TRY(
      at_most(Quantity::inline_bytes, asked.inline_bytes, largest_entry - fixed - inline_header));

  adapter::Ring receive{.count = count_for(asked.receive_requests),
                        .log_stride = log_stride_for(header_size + asked.receive_segments * unit)};
  const std::uint32_t data =
      std::max(asked.send_segments * unit, asked.inline_bytes + inline_header);
  adapter::Ring send{.count = count_for(asked.send_requests),
                     .log_stride = log_stride_for(fixed + data)};
  if (receive.count != 0) {
    send.entries = std::max<std::uint64_t>(receive.entry_range().end, 1U << send.log_stride);
  }
  send.detail = static_cast<std::uint8_t>(std::bit_width(send.entries));

  const QpCapacity granted{
      .send_requests = send.count,
      .receive_requests = receive.count,
      .send_segments = std::min(room_in(send, fixed) / unit, limits.segments),
      .receive_segments = std::min(room_in(receive, header_size) / unit, limits.segments),
      .inline_bytes = room_in(send, fixed) - inline_header};
  // The provider makes room for the receives that were asked for, even where an SRQ serves instead.
  if (shape.shared_receives) receive = {};
  return adapter::QpLayout{.send = send, .receive = receive, .granted = granted};
}

}  // namespace softhca::model::mthca
