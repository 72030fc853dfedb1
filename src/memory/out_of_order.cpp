#include "memory/out_of_order.hpp"

#include <numeric>

namespace softhca::memory {

[[gnu::cold]] Copied copy_out_of_order(const Payload& to, const Payload& from, Chance chance) {
  constexpr std::uint32_t pieces = 8;
  constexpr timespec pause{.tv_nsec = 200'000};
  if (from.length == 0) return Copied::yes;
  const auto place = [&](std::uint32_t begin, std::uint32_t end) {
    return copy(to.slice(begin, end - begin), from.slice(begin, end - begin));
  };
  const auto head =
      static_cast<std::uint32_t>(from.length - tail_of(to.extents->address, from.length));
  Copied copied = place(head, from.length);
  if (head != 0) ::syscall(SYS_nanosleep, &pause, nullptr);

  std::array<std::uint64_t, pieces> order{};
  std::iota(order.begin(), order.end(), 0);
  for (std::uint32_t left = pieces; left != 0 && copied == Copied::yes; --left) {
    const std::uint64_t piece = std::exchange(order[chance.below(left)], order[left - 1]);
    copied = place(static_cast<std::uint32_t>(head * piece / pieces),
                   static_cast<std::uint32_t>(head * (piece + 1) / pieces));
  }
  return copied;
}

}  // namespace softhca::memory
