#include "memory/indirect_keys.hpp"

#include "memory/reach.hpp"

namespace softhca::memory {
namespace {

/// Keys that share parts could otherwise make one request cost billions of checks.
constexpr std::uint32_t most_parts_checked = 8 * max_key_parts;

const KeyTable& table_of(const KeyEntry& indirect) {
  return *reinterpret_cast<const KeyTable*>(&indirect - indirect.address);
}

const KeyLayout& layout_of(const KeyEntry& indirect) {
  return table_of(indirect).layouts[indirect.address];
}

std::span<const KeyPart> parts_of(const KeyEntry& indirect) {
  const KeyLayout& layout = layout_of(indirect);
  return std::span(table_of(indirect).parts).subspan(layout.first, layout.count);
}

std::uint64_t period_of(std::span<const KeyPart> parts) {
  return parts.empty() ? 0 : parts.back().start + parts.back().length;
}

/// From the first to the last of the part's bytes that these bytes of its key stand for.
AddressRange touched_by(AddressRange bytes, const KeyPart& part, std::uint64_t period) {
  // Its bytes that lie before an offset of the key.
  const auto count_before = [&](std::uint64_t offset) {
    const std::uint64_t in_round =
        std::clamp(offset % period, part.start, part.start + part.length);
    return offset / period * part.length + (in_round - part.start);
  };
  const std::uint64_t first = count_before(bytes.begin);
  const std::uint64_t end = count_before(bytes.end);
  if (first == end) return {};
  const std::uint64_t first_round = first / part.length;
  const std::uint64_t last_round = (end - 1) / part.length;
  AddressRange offsets{first_round * part.stride + first % part.length,
                       last_round * part.stride + (end - 1) % part.length + 1};
  // Rounds may overlap.
  if (first_round != last_round) {
    offsets = {std::min(offsets.begin, (first_round + 1) * part.stride),
               std::max(offsets.end, (last_round - 1) * part.stride + part.length)};
  }
  return {part.address + offsets.begin, part.address + offsets.end};
}

}  // namespace

void set_parts(KeyTable& keys, std::uint32_t index, std::span<const KeyPart> parts,
               std::uint32_t rounds) {
  KeyLayout& layout = keys.layouts[index];
  std::uint64_t start = 0;
  layout.count = 0;
  for (KeyPart part : parts) {
    part.start = std::exchange(start, start + part.length);
    keys.parts[layout.first + layout.count++] = part;
  }
  layout.rounds = rounds;
}

Run first_run(const KeyEntry& indirect, std::uint64_t iova) {
  Run run{&indirect, iova, UINT64_MAX};
  for (unsigned depth = 0; depth < max_indirection && run.key->kind == KeyKind::indirect; ++depth) {
    const std::span<const KeyPart> parts = parts_of(*run.key);
    const std::uint64_t offset = run.iova - run.key->iova;
    const std::uint64_t in_round = offset % period_of(parts);
    const KeyPart& part =
        *std::prev(std::ranges::upper_bound(parts, in_round, {}, &KeyPart::start));
    const std::uint64_t skipped = in_round - part.start;
    run = {&table_of(indirect)[index_of_key(raw(part.key))],
           part.address + offset / period_of(parts) * part.stride + skipped,
           std::min(run.length, part.length - skipped)};
  }
  return run;
}

/// Also claims them. As under a window, a write needs their local write access.
// NOLINTNEXTLINE(misc-no-recursion): `max_indirection` deep.
Result<> Reach::check_parts(const KeyEntry& indirect, AddressRange bytes, PartsCheck& check,
                            unsigned depth) {
  const auto refuse_key = [&](KeyFault fault, std::uint32_t key, AddressRange range) {
    return refuse(
        reasons::KeyRefused{check.use, fault, check.wanted, key, range.begin, range.size()});
  };
  const std::span<const KeyPart> parts = parts_of(indirect);
  const std::uint64_t period = period_of(parts);
  const AddressRange offsets{bytes.begin - indirect.iova, bytes.end - indirect.iova};
  check.parts += static_cast<std::uint32_t>(parts.size());
  if (period == 0 || (offsets.end - 1) / period >= layout_of(indirect).rounds ||
      depth == max_indirection || check.parts > most_parts_checked) {
    return refuse_key(KeyFault::bad_layout, indirect.key.load(), bytes);
  }
  for (const KeyPart& part : parts) {
    const AddressRange range = touched_by(offsets, part, period);
    if (range.begin == range.end) continue;
    const KeyEntry* entry = find(raw(part.key));
    std::optional<KeyFault> fault;
    if (entry != nullptr && entry->kind == KeyKind::null) {
      continue;
    } else if (entry == nullptr || is_window(*entry)) {
      fault = KeyFault::unknown;
    } else if (entry->domain != indirect.domain || entry->owner != indirect.owner) {
      fault = KeyFault::other_domain;
    } else if (!allows(entry->access, check.wanted)) {
      fault = KeyFault::no_access;
    } else if (!entry->covers(range.begin, range.size())) {
      fault = KeyFault::out_of_range;
    }
    if (fault) return refuse_key(*fault, raw(part.key), range);
    if (entry->kind == KeyKind::indirect) SOFTHCA_TRY(check_parts(*entry, range, check, depth + 1));
  }
  return {};
}

Result<> Reach::resolve_indirect(const KeyEntry& indirect, KeyUse use, Access wanted,
                                 std::uint64_t address, std::uint32_t length, Extent& extent) {
  Space* space = executor_.spaces.find(indirect.owner);
  if (space == nullptr) return refuse(reasons::Busy{});
  const bool written = wanted != Access::none && wanted != Access::remote_read;
  extent = {nullptr, length, false, written, space, address, &indirect};
  if (length == 0) return {};
  PartsCheck check{use, written ? Access::local_write : Access::none};
  SOFTHCA_TRY(check_parts(indirect, {address, address + length}, check, 0));
  const Run run = first_run(indirect, address);
  if (run.length >= length && run.key->kind == KeyKind::region) {
    find_extent(*run.key, *space, run.iova, length, extent);
  } else if (wanted == Access::remote_atomic) {
    return refuse(reasons::KeyRefused{use, KeyFault::bad_layout, wanted, indirect.key.load(),
                                      address, length});
  }
  return {};
}

Result<> Reach::change_key(const Bearer& bearer, const KeyChange& change,
                           std::span<const Segment> segments) {
  const auto refuse_change = [&](WindowFault fault) {
    return refuse(reasons::WindowRefused{Opcode::change_key, fault, raw(change.key)});
  };
  executor_.lease.claim(claim_on_key(adapter_, raw(change.key)));
  const std::uint32_t index = index_of_key(raw(change.key));
  KeyEntry& key = keys_[index];
  if (key.kind != KeyKind::indirect || raw(change.key) >> 8 != index ||
      !keys_.layouts[index].changeable.load()) {
    return refuse_change(WindowFault::wrong_type);
  }
  if (key.domain != bearer.domain) return refuse_change(WindowFault::other_domain);
  if (segments.size() > keys_.layouts[index].capacity) {
    return refuse_change(WindowFault::too_many_parts);
  }
  SOFTHCA_TRY(revoke(key));
  if (change.sets_access) key.access = change.access;
  if (change.sets_iova) key.iova = change.iova;
  if (change.sets_length) key.length = change.length;
  if (change.sets_parts) {
    std::vector<KeyPart> parts;
    for (const auto& [address, length, named] : segments) {
      parts.push_back({address, length, change.strides[parts.size()], named});
    }
    set_parts(keys_, index, parts, change.rounds);
  }
  key.key.store(raw(change.key));
  return {};
}

}  // namespace softhca::memory
