// The layout of a path record.
#include "wire/path_record.hpp"

#include "wire/bit_fields.hpp"

namespace softhca::wire {
namespace {

void layout(auto&& io, PathRecord& path) {
  bool reversible = true;
  std::uint8_t selector = select_exactly;
  io.field(path.service, 64);
  io.field(path.destination);
  io.field(path.source);
  io.field(path.destination_lid, 16);
  io.field(path.source_lid, 16);
  io.reserved(4);
  io.field(path.flow_label, 20);
  io.field(path.hop_limit, 8);
  io.field(path.traffic_class, 8);
  io.field(reversible, 1);
  io.reserved(7);  // The number of paths wanted, in a query.
  io.field(path.pkey, 16);
  io.reserved(12);  // The QoS class.
  io.field(path.service_level, 4);
  io.field(selector, 2);
  io.field(path.mtu, 6);
  io.field(selector, 2);
  io.field(path.rate, 6);
  io.field(selector, 2);
  io.field(path.packet_lifetime, 6);
}

}  // namespace

PackedPathRecord pack(PathRecord path) {
  PackedPathRecord packed{};
  layout(FieldWriter(packed), path);
  return packed;
}

PathRecord unpack(const PackedPathRecord& packed) {
  PathRecord path;
  layout(FieldReader(packed), path);
  return path;
}

}  // namespace softhca::wire
