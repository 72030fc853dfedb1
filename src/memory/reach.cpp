// The rarer uses of keys: refusals, windows and atomics.
#include "memory/reach.hpp"

#include "base/big_endian.hpp"
#include "memory/bus_errors.hpp"
#include "memory/piece.hpp"

namespace softhca::memory {
namespace {

std::optional<KeyFault> fault_in(const KeyEntry* entry, const Bearer& bearer, Access wanted,
                                 std::uint64_t address, std::uint32_t length) {
  if (entry == nullptr || (is_window(*entry) && bearer.use != KeyUse::remote)) {
    return KeyFault::unknown;
  }
  if (entry->kind == KeyKind::null) {
    return bearer.use == KeyUse::remote ? std::optional(KeyFault::unknown) : std::nullopt;
  }
  if (entry->domain != bearer.domain) return KeyFault::other_domain;
  if (entry->kind == KeyKind::window_two && entry->qp != bearer.qp) return KeyFault::other_qp;
  if (!allows(entry->access, wanted)) return KeyFault::no_access;
  if (!entry->covers(address, length)) return KeyFault::out_of_range;
  return std::nullopt;
}

std::optional<WindowFault> fault_in(const KeyEntry& window, const Bearer& bearer,
                                    const WindowBind& bind) {
  if (!is_window(window) || raw(bind.window) >> 8 >= key_capacity) {
    return WindowFault::unknown_window;
  }
  if ((window.kind == KeyKind::window_two) != (bind.type == WindowType::two)) {
    return WindowFault::wrong_type;
  }
  if (window.domain != bearer.domain) return WindowFault::other_domain;
  if (bind.type == WindowType::two && window.key.load() != 0) return WindowFault::already_bound;
  if (bind.type == WindowType::two && bind.length == 0) return WindowFault::out_of_range;
  if (bind.type == WindowType::one && allows(bind.access, Access::zero_based)) {
    return WindowFault::wrong_type;
  }
  return std::nullopt;
}

std::optional<WindowFault> fault_in_region(const KeyEntry* region, const Bearer& bearer,
                                           const WindowBind& bind) {
  if (region == nullptr || region->kind != KeyKind::region) return WindowFault::unknown_region;
  if (region->domain != bearer.domain) return WindowFault::other_domain;
  const bool writes =
      (bind.access & (Access::remote_write | Access::remote_atomic)) != Access::none;
  if (!allows(region->access, Access::bind_window) ||
      (writes && !allows(region->access, Access::local_write))) {
    return WindowFault::region_forbids;
  }
  if (!region->covers(bind.address, bind.length)) return WindowFault::out_of_range;
  return std::nullopt;
}

Result<> check_word(Reached reached, const Extent& word) {
  if (reached == Reached::yes) return {};
  if (reached == Reached::busy) return refuse(reasons::Busy{});
  return refuse(reasons::MemoryUnreachable{KeyUse::remote, word.address});
}

/// Gives the word's former value. `in_place` is the processor's way to do what `next` says.
template <class Word>
Result<std::uint64_t> change_word(const Extent& word, auto next, auto in_place) {
  if (!word.space->place_waiting()) return refuse(reasons::Busy{});
  Piece piece = piece_of(word, 0);
  SOFTHCA_TRY(check_word(piece.state, word));
  // A key that shifts addresses can put a word across two pages that lie apart.
  if (piece.length < sizeof(Word)) SOFTHCA_TRY(check_word(Reached::fault, word));
  Word original = 0;
  if (piece.pointer != nullptr && address_of(piece.pointer) % sizeof original == 0) {
    // The processor's own atomic needs no more protection than a write.
    const Transfer transfer(piece, sizeof original, Transfer::Kind::write);
    if (!transfer) return refuse(reasons::Busy{});
    const bool done = touch(piece.may_fault, [&] {
      original = in_place(std::atomic_ref(*reinterpret_cast<Word*>(piece.pointer)));
    });
    if (done) return original;
  }

  const Transfer transfer(piece, sizeof original, Transfer::Kind::atomic);
  if (!transfer) return refuse(reasons::Busy{});
  SOFTHCA_TRY(check_word(piece.move(Direction::read, 0,
                                    {pointer_to(address_of(&original)), sizeof original}, transfer),
                         word));
  const Word value = next(original);
  if (value == original) return original;
  SOFTHCA_TRY(check_word(
      piece.move(Direction::write, 0, {pointer_to(address_of(&value)), sizeof value}, transfer),
      word));
  return original;
}

template <class Word>
Result<std::uint64_t> change_masked(const Extent& word, const AtomicOperation& operation,
                                    const Payload& masks) {
  std::array<BigEndian<Word>, 2> given{};
  const Extent copied = extent_of(given.data(), sizeof given);
  copy(payload_of(copied), masks);
  const auto next = [&](std::uint64_t original) {
    const std::uint64_t operand = operation.swap_or_add;
    const std::uint64_t mask = given[0].get();
    if (!operation.compares) {
      return static_cast<Word>(((original & ~mask) + (operand & ~mask)) ^
                               ((original ^ operand) & mask));
    }
    const bool equal = static_cast<Word>((original ^ operation.compare) & given[1].get()) == 0;
    return static_cast<Word>(equal ? (original & ~mask) | (operand & mask) : original);
  };
  return change_word<Word>(word, next, [&](std::atomic_ref<Word> value) {
    Word original = value.load();
    while (!value.compare_exchange_weak(original, next(original))) {
    }
    return original;
  });
}

}  // namespace

const KeyEntry* Reach::find(const Bearer& bearer, std::uint32_t key) {
  const bool names_region = keys_[index_of_key(key)].kind == KeyKind::region;
  const bool is_rkey = bearer.use == KeyUse::remote && names_region;
  return find(is_rkey ? key ^ executor_.commons.remote_key_mask : key);
}

[[gnu::cold, gnu::noinline]] bool Reach::is_only_local(std::uint32_t key) {
  const KeyEntry* entry = find(key);
  return executor_.commons.remote_key_mask != 0 && entry != nullptr &&
         entry->kind == KeyKind::region;
}

[[gnu::noinline]] Result<> Reach::resolve_window_or_refuse(const Bearer& bearer, std::uint32_t key,
                                                           Access wanted, std::uint64_t address,
                                                           std::uint32_t length, Extent& extent) {
  const KeyEntry* entry = find(bearer, key);
  auto fault = fault_in(entry, bearer, wanted, address, length);
  const KeyEntry* region = entry;
  std::uint64_t iova = address;
  if (!fault && is_window(*entry)) {
    iova = entry->address + (address - entry->iova);
    region = find(entry->link.load());
    // The window may have been bound anew while we read it.
    if (region == nullptr || !region->covers(iova, length) || entry->key.load() != key) {
      fault = KeyFault::unknown;
    }
  }
  if (fault && is_fence(bearer.domain, key, wanted, address, length)) {
    static constexpr KeyEntry null_key{.kind = KeyKind::null};
    static constexpr std::uint64_t zero = 0;
    extent = extent_of(&zero, sizeof zero);
    extent.region = &null_key;
    return {};
  }
  if (fault) return refuse(reasons::KeyRefused{bearer.use, *fault, wanted, key, address, length});
  if (entry->kind == KeyKind::indirect) {
    return resolve_indirect(*entry, bearer.use, wanted, address, length, extent);
  }
  if (entry->kind == KeyKind::null) {
    extent = {nullptr, length, false, wanted != Access::none, nullptr, address, entry};
    return {};
  }
  if (locate(*region, iova, length, extent)) return {};
  // This process has no descriptor left for the owner's memory, so the fabric's owner must do it.
  return refuse(reasons::Busy{});
}

Result<std::uint64_t> Reach::apply(const Extent& word, const AtomicOperation& operation) {
  using Word = std::uint64_t;
  return change_word<Word>(
      word,
      [&](Word original) {
        if (!operation.compares) return original + operation.swap_or_add;
        return original == operation.compare ? operation.swap_or_add : original;
      },
      [&](std::atomic_ref<Word> value) {
        if (!operation.compares) return value.fetch_add(operation.swap_or_add);
        Word original = operation.compare;
        value.compare_exchange_strong(original, operation.swap_or_add);
        return original;
      });
}

[[gnu::noinline]] Result<std::uint64_t> Reach::apply(const Extent& word,
                                                     const AtomicOperation& operation,
                                                     const Payload& masks) {
  return word.length == sizeof(std::uint32_t)
             ? change_masked<std::uint32_t>(word, operation, masks)
             : change_masked<std::uint64_t>(word, operation, masks);
}

[[gnu::noinline]] Result<> Reach::replace(const Extent& word, std::uint64_t value) {
  const Extent local = extent_of(&value, sizeof value);
  switch (copy(payload_of(word), payload_of(local), Order::last_byte_last)) {
    case Copied::yes: return {};
    case Copied::busy: return check_word(Reached::busy, word);
    default: return check_word(Reached::fault, word);
  }
}

[[gnu::noinline]] Result<> Reach::check_flush(const Bearer& bearer, Rkey key, std::uint64_t address,
                                              const Flush& flush) {
  const KeyEntry* entry = find(bearer, raw(key));
  const bool whole = flush.whole_region && entry != nullptr;
  if (const auto fault = fault_in(entry, bearer, flush.placement, whole ? entry->iova : address,
                                  whole ? 0 : flush.length)) {
    return refuse(
        reasons::KeyRefused{bearer.use, *fault, flush.placement, raw(key), address, flush.length});
  }
  std::atomic_thread_fence(std::memory_order_seq_cst);
  return {};
}

void unbind(KeyTable& keys, KeyEntry& window) {
  window.key.store(0);
  if (const std::uint32_t region = window.link.exchange(0)) --keys[index_of_key(region)].link;
}

/// The window keeps its region until nobody uses it, so that a repeated call waits again.
Result<> Reach::revoke(KeyEntry& window) {
  window.key.store(0);
  if (window.link.load() == 0 && window.kind != KeyKind::indirect) return {};
  const auto index = static_cast<std::uint32_t>(&window - keys_.data());
  const Grace grace(executor_.commons.processes, executor_.commons.leases,
                    claim_on_key(adapter_, index << 8), executor_.lease.slot());
  if (!wait_until(executor_.locker, [&] { return grace.over(); })) return refuse(reasons::Busy{});
  // Another QP may have finished this, and bound the window anew.
  if (window.key.load() == 0) unbind(keys_, window);
  return {};
}

Result<> Reach::bind_window(const Bearer& bearer, WindowBind bind) {
  const auto refuse_bind = [&](WindowFault fault) {
    return refuse(reasons::WindowRefused{Opcode::bind_window, fault, raw(bind.window)});
  };
  executor_.lease.claim(claim_on_key(adapter_, raw(bind.window)));
  KeyEntry& window = keys_[index_of_key(raw(bind.window))];
  if (bind.type == WindowBind::either_type) {
    bind.type = window.kind == KeyKind::window_two ? WindowType::two : WindowType::one;
  }
  if (const auto fault = fault_in(window, bearer, bind)) return refuse_bind(*fault);
  if (bind.length == 0) return revoke(window);
  KeyEntry* region = find(raw(bind.region));
  if (const auto fault = fault_in_region(region, bearer, bind)) return refuse_bind(*fault);

  SOFTHCA_TRY(revoke(window));
  ++region->link;
  window.link.store(raw(bind.region));
  window.access = bind.access & remote_access;
  window.iova = allows(bind.access, Access::zero_based) ? 0 : bind.address;
  window.length = bind.length;
  window.address = bind.address;
  window.qp = bearer.qp;
  window.key.store(raw(bind.window));
  return {};
}

[[gnu::noinline]] Result<> Reach::invalidate_window(const Bearer& bearer, Rkey key) {
  const bool remote = bearer.use == KeyUse::remote;
  const auto refuse_invalidate = [&](WindowFault fault) {
    return refuse(reasons::WindowRefused{
        remote ? Opcode::send_with_invalidate : Opcode::local_invalidate, fault, raw(key)});
  };
  const std::uint32_t index = index_of_key(raw(key));
  const auto can_be_invalidated = [&](const KeyEntry& entry) {
    if (entry.kind != KeyKind::indirect) return entry.kind == KeyKind::window_two;
    const KeyLayout& layout = keys_.layouts[index];
    return remote ? layout.peers_invalidate : layout.changeable.load();
  };
  KeyEntry* window = find(raw(key));
  if (window == nullptr) {
    // Both ends may close a window: the second finds it free, which is no error.
    executor_.lease.claim(claim_on_key(adapter_, raw(key)));
    KeyEntry& entry = keys_[index];
    const bool free = can_be_invalidated(entry) && entry.key.load() == 0;
    if (free && entry.domain == bearer.domain) return revoke(entry);
    return refuse_invalidate(WindowFault::unknown_window);
  }
  if (!can_be_invalidated(*window)) return refuse_invalidate(WindowFault::wrong_type);
  if (window->domain != bearer.domain) return refuse_invalidate(WindowFault::other_domain);
  if (remote && is_window(*window) && window->qp != bearer.qp) {
    return refuse_invalidate(WindowFault::other_qp);
  }
  return revoke(*window);
}

}  // namespace softhca::memory
