#include "fabric/tap_state.hpp"

namespace softhca::fabric {

bool NoticeBox::post(NoticeLabel label, std::initializer_list<ByteView> parts) {
  std::size_t size = 0;
  for (const ByteView part : parts) size += part.size();
  if (size > max_size) return false;
  // While the owner keeps up, the same few pages serve again and again.
  const std::uint32_t start = waiting_.load();
  for (std::uint32_t step = 0; step < capacity && start < capacity; ++step) {
    const std::uint32_t index = (start + step) % capacity;
    Slot& slot = slots_[index];
    if (slot.taken.load() || slot.taken.exchange(true)) continue;
    label.size = static_cast<std::uint32_t>(size);
    label.ticket = ++tickets_;
    slot.label = label;
    std::byte* to = slot.bytes.data();
    for (const ByteView part : parts) to = std::ranges::copy(part, to).out;
    ++waiting_;
    filled_.add(index);
    return true;
  }
  return false;
}

}  // namespace softhca::fabric
