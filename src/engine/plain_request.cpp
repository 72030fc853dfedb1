#include "engine/plain_request.hpp"

#include <algorithm>

#include "transport/burst.hpp"

namespace softhca::engine {

[[gnu::noinline]] adapter::Model::Fetched fetch_and_condense(const adapter::Model& model,
                                                             const adapter::RingView& ring,
                                                             std::uint32_t index,
                                                             transport::PlainRequest& plain,
                                                             transport::InlineRoom& room) {
  using Fetched = adapter::Model::Fetched;
  transport::SendRequest request;
  if (!model.fetch_send(ring, index, QpType::rc, request)) return Fetched::nothing;
  const transport::SegmentList& segments = request.segments;
  if (request.malformed || !transport::is_plain(request.opcode) ||
      (request.inlined ? segments.length > room.size() : segments.count != 1)) {
    return Fetched::other;
  }
  if (request.inlined) {
    std::byte* end = room.data();
    for (const memory::Segment& piece : segments.view()) {
      end = std::copy_n(pointer_to(piece.address), piece.length, end);
    }
    plain.data = {address_of(room.data()), static_cast<std::uint32_t>(segments.length)};
  } else {
    // Field by field, as they were just stored: one wide load would stall.
    plain.data.address = segments.entries[0].address;
    plain.data.length = static_cast<std::uint32_t>(segments.length);
    plain.data.key = segments.entries[0].key;
  }
  if (!transport::traits(request.opcode).sends) {
    plain.remote_address = request.remote_address;
    plain.rkey = request.rkey;
  }
  plain.opcode = request.opcode;
  plain.signaled = request.signaled;
  plain.solicited = request.solicited;
  plain.inlined = request.inlined;
  plain.span = request.span;
  plain.id = request.id;
  plain.immediate = request.immediate;
  return Fetched::plain;
}

}  // namespace softhca::engine
