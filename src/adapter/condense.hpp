// From a whole request to a plain one. It is inline, so that it melts into a model's own decoder.
#pragma once

#include "adapter/model.hpp"

namespace softhca::adapter {

/// `last`: nothing is posted behind it.
inline Model::Fetched condense(const transport::SendRequest& request, bool last,
                               transport::PlainRequest& plain) {
  const transport::SegmentList& segments = request.segments;
  const bool writes =
      request.opcode == Opcode::write || request.opcode == Opcode::write_with_immediate;
  if (request.malformed ||
      !(writes || request.opcode == Opcode::send ||
        request.opcode == Opcode::send_with_immediate) ||
      (request.inlined ? segments.length > plain.joined.size() : segments.count != 1)) {
    return Model::Fetched::other;
  }
  if (request.inlined) {
    std::byte* end = plain.joined.data();
    for (const memory::Segment& piece : segments.view()) {
      end = std::copy_n(pointer_to(piece.address), piece.length, end);
    }
    plain.data = {address_of(plain.joined.data()), static_cast<std::uint32_t>(segments.length)};
  } else {
    // Field by field, as they were just stored: one wide load would stall.
    plain.data.address = segments.entries[0].address;
    plain.data.length = static_cast<std::uint32_t>(segments.length);
    plain.data.key = segments.entries[0].key;
  }
  if (writes) {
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
  return last ? Model::Fetched::last_plain : Model::Fetched::plain;
}

}  // namespace softhca::adapter
