// The layout of the common MAD header.
#include "wire/mad.hpp"

#include "wire/bit_fields.hpp"

namespace softhca::wire {
namespace {

void layout(auto&& io, MadHeader& header) {
  io.field(header.base_version, 8);
  io.field(header.management_class, 8);
  io.field(header.class_version, 8);
  io.field(header.method, 8);
  io.field(header.status, 16);
  io.field(header.class_specific, 16);
  io.field(header.transaction, 64);
  io.field(header.attribute, 16);
  io.reserved(16);
  io.field(header.modifier, 32);
}

}  // namespace

MadHeader header_of(const Mad& mad) {
  MadHeader header;
  layout(FieldReader(mad), header);
  return header;
}

void set_header(Mad& mad, MadHeader header) {
  std::fill_n(mad.begin(), mad_header_size, std::byte{0});
  layout(FieldWriter(mad), header);
}

}  // namespace softhca::wire
