#include "preload/strict/buffers.hpp"

#include "adapter/allowances.hpp"

#include <string_view>

namespace softhca::preload::strict {
namespace {

using memory::Reached;

/// Each byte of poison may need a copy of what it covers.
constexpr std::uint32_t most_poisoned = 1U << 20;
/// UCX posts receives that reach into their neighbour's header, further than any message does.
constexpr std::uint32_t spared_tail = 512;
/// Small enough for a coroutine's stack.
constexpr std::uint32_t chunk_size = 16 * 1024;
constexpr std::uint32_t word_size = 8;

/// de ad be ef ba ad f0 0d, from the start of a request; with a word to spare, for any phase.
constexpr auto poison_bytes = [] {
  constexpr std::uint64_t word = 0xdeadbeefbaadf00d;
  std::array<std::byte, chunk_size + word_size> bytes{};
  for (std::size_t i = 0; i < bytes.size(); ++i) {
    bytes[i] = static_cast<std::byte>(word >> (56 - i % word_size * 8));
  }
  return bytes;
}();

const std::byte* poison_at(std::uint64_t offset) { return &poison_bytes[offset % word_size]; }

/// Bytes of a request that lie together.
struct Chunk {
  std::uint64_t offset;
  std::uint64_t address;
  std::uint32_t size;
};

/// Visits the request's bytes from `begin` to `end`, until `visit` says false.
template <class Visitor>
bool for_each_chunk(const Request& request, std::uint64_t begin, std::uint64_t end, Visitor visit) {
  std::uint64_t start = 0;
  for (const Buffer& buffer : request.buffers) {
    const std::uint64_t stop = std::min(start + buffer.range.size(), end);
    for (std::uint64_t at = std::max(begin, start); at < stop; at += chunk_size) {
      const auto size = static_cast<std::uint32_t>(std::min<std::uint64_t>(stop - at, chunk_size));
      if (!visit(Chunk{at, buffer.range.begin + (at - start), size})) return false;
    }
    start += buffer.range.size();
  }
  return true;
}

std::uint64_t length_of(const Request& request) {
  std::uint64_t length = 0;
  for (const Buffer& buffer : request.buffers) length += buffer.range.size();
  return length;
}

bool is_zero(const Bytes& bytes) {
  return bytes.empty() || (bytes[0] == std::byte{} &&
                           std::memcmp(bytes.data(), bytes.data() + 1, bytes.size() - 1) == 0);
}

}  // namespace

void Buffers::add(Request& request) {
  for (Buffer& buffer : request.buffers) {
    if (!buffer.range.empty())
      buffer.place = by_role_[raw(request.role)].add(buffer.range, request);
  }
}

void Buffers::remove(const Request& request) {
  for (const Buffer& buffer : request.buffers) {
    if (!buffer.range.empty()) by_role_[raw(request.role)].remove(buffer.place);
  }
}

bool Buffers::overlaps(const Request& request, Role role) const {
  return std::ranges::any_of(request.buffers, [&](const Buffer& buffer) {
    return !buffer.range.empty() && of(role).find(buffer.range) != nullptr;
  });
}

std::optional<Fingerprint> Buffers::fingerprint(const Request& request) const {
  Bytes copy;
  Chance print;
  std::byte last{};
  const std::uint64_t length = length_of(request);
  const bool read = for_each_chunk(request, 0, UINT64_MAX, [&](const Chunk& chunk) {
    if (copy.size() < chunk.size) copy = Bytes(chunk.size);
    if (own_.read(chunk.address, {copy.data(), chunk.size}) != Reached::yes) return false;
    if (chunk.offset + chunk.size == length) std::swap(last, copy[chunk.size - 1]);
    const std::string_view text(reinterpret_cast<const char*>(copy.data()), chunk.size);
    print = print.about(std::hash<std::string_view>()(text));
    return true;
  });
  return read ? std::optional(Fingerprint{print.next(), last}) : std::nullopt;
}

void Buffers::poison(Request& request) const {
  for (const Buffer& buffer : request.buffers) {
    if (!allows(buffer.access, Access::local_write)) return;
  }
  std::uint64_t length = length_of(request);
  if (request.role == Role::receive_target && length > 2 * spared_tail) {
    // The library that needs it may be loaded at any time.
    spares_tails_ = spares_tails_ || adapter::allowances_of_this_process().has(
                                         adapter::Allowance::overlapping_receives);
    if (spares_tails_) length -= spared_tail;
  }
  Bytes covered(std::min<std::uint64_t>(length, most_poisoned));
  const auto save = [&](const Chunk& chunk) {
    return own_.read(chunk.address, {&covered[chunk.offset], chunk.size}) == Reached::yes;
  };
  if (!for_each_chunk(request, 0, covered.size(), save)) return;
  for_each_chunk(request, 0, covered.size(), [&](const Chunk& chunk) {
    auto* from = const_cast<std::byte*>(poison_at(chunk.offset));
    return own_.write(chunk.address, {from, chunk.size}) == Reached::yes;
  });
  request.poisoned = static_cast<std::uint32_t>(covered.size());
  if (!is_zero(covered)) request.covered = std::move(covered);
}

void Buffers::restore(const Request& request, std::optional<std::uint32_t> filled) const {
  // A byte of data may happen to equal its poison, so a word counts only between two others.
  bool after_poison = filled.has_value();
  for_each_chunk(request, filled.value_or(0), request.poisoned, [&](const Chunk& chunk) {
    Bytes now(chunk.size);
    if (own_.read(chunk.address, {now.data(), chunk.size}) != Reached::yes) return false;
    const auto is_poison = [&](std::uint32_t begin, std::uint32_t end) {
      return std::memcmp(&now[begin], poison_at(chunk.offset + begin),
                         std::min(end, chunk.size) - begin) == 0;
    };
    for (std::uint32_t at = 0; at < chunk.size; at += word_size) {
      if (!std::exchange(after_poison, is_poison(at, at + word_size))) continue;
      std::uint32_t end = is_poison(at, chunk.size) ? chunk.size : at;
      while (end < chunk.size && is_poison(end, end + 2 * word_size)) end += word_size;
      end = std::min(end, chunk.size);
      if (end == at) continue;
      if (request.covered.empty()) {
        std::memset(&now[at], 0, end - at);
      } else {
        std::memcpy(&now[at], &request.covered[chunk.offset + at], end - at);
      }
      own_.write(chunk.address + at, {&now[at], end - at});
      at = end;
    }
    return true;
  });
}

}  // namespace softhca::preload::strict
