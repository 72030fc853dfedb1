#include "programs/support/buffer.hpp"

#include <algorithm>
#include <array>
#include <cstring>

namespace programs {
namespace {

/// A prime, so that data which has slipped by pages or packets never matches.
constexpr std::size_t period = 65521;
using Table = std::array<std::uint8_t, period>;

const Table zeros{};
const Table noise = [] {
  Table table{};
  std::uint64_t state = 1;
  for (std::uint8_t& byte : table) {
    state = state * 6364136223846793005 + 1442695040888963407;
    byte = static_cast<std::uint8_t>((state >> 33) % 255 + 1);
  }
  return table;
}();

std::size_t phase_of(std::size_t seed, std::size_t start) { return (seed * 7919 + start) % period; }

testing::AssertionResult repeats(Bytes bytes, const Table& table, std::size_t phase) {
  for (std::size_t done = 0; done < bytes.size(); phase = 0) {
    const Bytes piece = bytes.subspan(done, std::min(period - phase, bytes.size() - done));
    if (std::memcmp(piece.data(), &table[phase], piece.size()) != 0) {
      const auto [found, wanted] = std::mismatch(piece.begin(), piece.end(), &table[phase]);
      auto failure = testing::AssertionFailure();
      if (found == piece.end()) return failure << "the bytes changed while they were checked";
      return failure << "byte " << done + (found - piece.begin()) << " of " << bytes.size()
                     << " is " << int{*found} << ", not " << int{*wanted};
    }
    done += piece.size();
  }
  return testing::AssertionSuccess();
}

}  // namespace

void fill(Bytes bytes, std::size_t seed, std::size_t start) {
  for (std::size_t phase = phase_of(seed, start); !bytes.empty(); phase = 0) {
    const std::size_t length = std::min(period - phase, bytes.size());
    std::memcpy(bytes.data(), &noise[phase], length);
    bytes = bytes.subspan(length);
  }
}

testing::AssertionResult holds(Bytes bytes, std::size_t seed, std::size_t start) {
  return repeats(bytes, noise, phase_of(seed, start));
}

testing::AssertionResult is_zero(Bytes bytes) { return repeats(bytes, zeros, 0); }

ibv_sge segment_of(const ibv_mr& region, std::size_t offset, std::size_t length) {
  return {remote_of(region).address + offset, static_cast<std::uint32_t>(length), region.lkey};
}

Remote remote_of(const ibv_mr& region) {
  return {reinterpret_cast<std::uintptr_t>(region.addr), region.rkey};
}

Mapping::Mapping(std::size_t size, int flags, int file) {
  void* const start = ::mmap(nullptr, size, PROT_READ | PROT_WRITE, flags, file, 0);
  must(start == MAP_FAILED ? -1 : 0);
  bytes_ = {static_cast<std::uint8_t*>(start), size};
}

Mapping::~Mapping() { ::munmap(data(), size()); }

testing::AssertionResult Buffer::holds_only(std::size_t offset, std::size_t length,
                                            std::size_t seed) const {
  if (auto before = is_zero(bytes(0, offset)); !before) return before << ", before the message";
  if (auto after = is_zero(bytes(offset + length)); !after) return after << ", after the message";
  return holds(bytes(offset, length), seed);
}

}  // namespace programs
