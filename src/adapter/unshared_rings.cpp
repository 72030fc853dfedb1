#include "adapter/unshared_rings.hpp"

#include <cstring>

namespace softhca::adapter {
namespace {

/// Calls `move(address, bytes)` for the entries before the ring's end, and for those after it.
template <class Move>
void for_each_run(const RingView& ring, std::uint32_t index, std::uint32_t count, Move move) {
  if (ring.unshared.entries == 0) return;
  for (count = std::min(count, ring.count); count != 0;) {
    const std::uint32_t run = std::min(count, ring.count - (index & (ring.count - 1)));
    move(ring.unshared.entries + (ring.entry(index) - ring.entries),
         memory::LocalBytes{ring.entry(index), std::size_t{run} << ring.log_stride});
    index += run;
    count -= run;
  }
}

}  // namespace

FreshRecord::FreshRecord(const RingView& ring) : view_(ring) {
  if (ring.unshared.record == 0) return;
  view_.record = reinterpret_cast<std::byte*>(words_.data());
  view_.unshared.record_size = std::min<std::uint8_t>(ring.unshared.record_size, sizeof words_);
  read_ =
      ring.unshared.owner->read(ring.unshared.record, {view_.record, view_.unshared.record_size}) ==
      memory::Reached::yes;
  original_ = words_;
  record_ = std::exchange(view_.unshared.record, 0);
}

/// Word by word, since the consumer may be writing the others.
FreshRecord::~FreshRecord() {
  for (std::size_t word = 0; word < words_.size(); ++word) {
    if (words_[word] == original_[word]) continue;
    const std::size_t offset = word * sizeof words_[word];
    view_.unshared.owner->write(record_ + offset, {view_.record + offset, sizeof words_[word]});
  }
}

void read_entries(const RingView& ring, std::uint32_t index, std::uint32_t count) {
  for_each_run(ring, index, count, [&](std::uint64_t address, memory::LocalBytes copy) {
    if (ring.unshared.owner->read(address, copy) != memory::Reached::yes) {
      std::memset(copy.data, 0, copy.size);
    }
  });
}

void write_entries(const RingView& ring, std::uint32_t index, std::uint32_t count) {
  for_each_run(ring, index, count, [&](std::uint64_t address, memory::LocalBytes copy) {
    copy.tail = 1;
    ring.unshared.owner->write(address, copy);
  });
}

}  // namespace softhca::adapter
