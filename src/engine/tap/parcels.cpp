#include "engine/tap/parcels.hpp"

namespace softhca::engine {

bool post_parcel(const Engine& engine, ParcelKind kind, Instant when, ByteView header,
                 ByteView bytes) {
  fabric::ParcelBox& box = fabric::tap_state_of(engine.site().fabric).parcels;
  const bool posted = box.post(kind, when, {header, bytes});
  if (box.needs_waking()) engine.surroundings().wake_owner();
  return posted;
}

void record_frame(const Engine& engine, const fabric::Occasion& occasion, const fabric::Fate& fate,
                  Instant now, ByteView frame) {
  const auto id_of = [](const fabric::Rule* rule) {
    return rule != nullptr ? rule->id.load() : FaultId::none;
  };
  const Record record{
      occasion.place,         occasion.inbound, id_of(fate.lost), id_of(fate.corrupted),
      id_of(fate.duplicated), id_of(fate.held), fate.hold};
  if (!post_parcel(engine, ParcelKind::record, now, bytes_in(record), frame)) {
    ++fabric::tap_state_of(engine.site().fabric).unrecorded;
  }
}

void flip_bit(std::span<std::byte> packet, Chance& chance) {
  const std::span rest = packet.subspan(wire::bth_size);
  const std::uint64_t bit = chance.below(rest.size() * 8);
  rest[bit / 8] ^= static_cast<std::byte>(1U << bit % 8);
}

}  // namespace softhca::engine
