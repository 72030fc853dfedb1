#include "model/mlx5/wqe_extensions.hpp"

namespace softhca::model::mlx5 {
namespace {

static_assert(max_send_entry / unit <= transport::max_segments);

bool read_pattern(WqeReader& reader, std::uint32_t units, transport::SendWqe& wqe) {
  memory::KeyChange& change = wqe.target.key_change;
  RepeatSegment pattern;
  if (!reader.read(pattern) || pattern.count.get() >= units) return false;
  change.rounds = pattern.rounds.get();
  for (PatternSegment part; wqe.sges.count < pattern.count.get();) {
    if (!reader.read(part)) return false;
    change.strides[wqe.sges.count] = part.stride.get();
    wqe.sges.add({part.address.get(), part.length.get(), Lkey{part.lkey.get()}});
  }
  return true;
}

/// It is padded with empty entries.
bool read_list(WqeReader& reader, std::uint32_t units, transport::SendWqe& wqe) {
  for (DataSegment part; units != 0; --units) {
    if (!reader.read(part)) return false;
    if (part.length.get() != 0) {
      wqe.sges.add({part.address.get(), part.length.get(), Lkey{part.lkey.get()}});
    }
  }
  return true;
}

/// A comparison has its two values and then their masks. An addition has its value and its mask.
template <class Word>
bool read_operands(WqeReader& reader, transport::SendWqe& wqe) {
  const bool compares = wqe.opcode == Opcode::masked_compare_and_swap;
  std::array<BigEndian<Word>, 4> words{};
  if (compares || sizeof words == unit) {
    if (!reader.read(words)) return false;
  } else {
    std::array<Be64, 2> half;
    if (!reader.read(half)) return false;
    std::memcpy(static_cast<void*>(words.data()), half.data(), sizeof half);
  }
  wqe.atomic = {compares, compares ? words[1].get() : 0, words[0].get()};
  store(wqe.masks.data(),
        compares ? std::array{words[2], words[3]} : std::array{words[1], BigEndian<Word>(0)});
  return true;
}

}  // namespace

Access access_in(const KeyContext& key) {
  Access all = Access::none;
  for (const auto& [bit, access] : KeyContext::access_bits) {
    if ((key.access & bit) != 0) all = all | access;
  }
  return all;
}

[[gnu::cold, gnu::noinline]] bool read_key_change(WqeReader reader, transport::SendWqe& wqe) {
  UmrSegment umr;
  KeyContext key;
  if (!reader.read(umr) || !reader.read(key)) return false;
  const auto changes = [&](std::uint64_t bits) { return (umr.changes.get() & bits) != 0; };
  const std::uint32_t tag = changes(UmrSegment::changes_tag) ? key.qp_and_tag.get() : wqe.immediate;
  const std::uint32_t units = umr.list_units.get();
  wqe.target.key_change = {.key = Lkey{(wqe.immediate & ~0xffU) | (tag & 0xff)},
                           .sets_access = changes(UmrSegment::changes_access),
                           .sets_iova = changes(UmrSegment::changes_start),
                           .sets_length = changes(UmrSegment::changes_length),
                           .sets_parts = units != 0,
                           .access = access_in(key),
                           .rounds = 1,
                           .iova = key.start.get(),
                           .length = key.length.get()};
  if (units == 0) return true;
  RepeatSegment first;
  if ((umr.flags & UmrSegment::list_is_inline) == 0 || !reader.peek(first)) return false;
  const bool whole = first.operation.get() == RepeatSegment::marker
                         ? read_pattern(reader, units, wqe)
                         : read_list(reader, units, wqe);
  // It moves no bytes.
  wqe.sges.length = 0;
  return whole;
}

[[gnu::cold, gnu::noinline]] bool read_copy(WqeReader reader, std::uint8_t modifier,
                                            transport::SendWqe& wqe) {
  DataSegment source, target;
  // The first unit names a buffer for the results of other operations.
  if (modifier != ControlSegment::plain_copy || !reader.skip(unit) || !reader.read(source) ||
      !reader.read(target)) {
    return false;
  }
  const std::uint32_t length = source.length.get();
  wqe.sges.add({source.address.get(), length, Lkey{source.lkey.get()}});
  wqe.remote_address = RemoteAddress{target.address.get()};
  wqe.rkey = Rkey{target.lkey.get()};
  return length != 0 && length <= max_copy && length <= target.length.get();
}

[[gnu::noinline]] bool read_masked_atomic(WqeReader& reader, std::uint8_t modifier,
                                          transport::SendWqe& wqe) {
  if (modifier == ControlSegment::four_bytes) return read_operands<std::uint32_t>(reader, wqe);
  return modifier == ControlSegment::eight_bytes && read_operands<std::uint64_t>(reader, wqe);
}

}  // namespace softhca::model::mlx5
