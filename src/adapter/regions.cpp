#include "adapter/regions.hpp"

namespace softhca::adapter {

KeyedObject::~KeyedObject() {
  if (key_ == 0) return;
  entry().key.store(0);
  entry().kind = memory::KeyKind::free;
}

memory::KeyEntry& KeyedObject::entry() const { return adapter().state().keys[index_.value()]; }

Result<> KeyedObject::take_key(ProtectionDomain& domain, memory::KeyKind kind) {
  const bool exposed = adapter().site().fabric.state().network.listening;
  if (exposed) adapter().key_numbers.skip(secret_number());
  SOFTHCA_LET(index, Number::take(adapter().key_numbers, &adapter().key_memory));
  index_ = std::move(index);
  // The tag keeps a stale key from matching when its index comes round again.
  key_ = index_.value() << 8 | adapter().key_numbers.laps() % 256;
  if (exposed) {
    // Other machines must not guess it. The bits above a region's index are free too, unless the
    // model has shorter keys.
    constexpr std::uint32_t index_bits = (memory::key_capacity - 1) << 8;
    const bool whole_word =
        kind == memory::KeyKind::region && adapter().limits().key_numbers >= memory::key_capacity;
    const std::uint32_t free_bits = whole_word ? ~index_bits : 0xff;
    key_ = index_.value() << 8 | (secret_number() & free_bits);
  }
  entry().kind = kind;
  entry().owner = context().owner();
  entry().link.store(0);
  set_domain(domain);
  return {};
}

void KeyedObject::set_domain(ProtectionDomain& domain) {
  domain_ = Use(&domain);
  entry().domain = domain.number();
}

Result<> KeyedObject::await_users() {
  memory::Commons& commons = adapter().site().fabric.state().commons;
  if (!grace_) {
    grace_.emplace(commons.processes, commons.leases,
                   memory::claim_on_key(adapter().state().index, key_));
  }
  if (!grace_->over()) return refuse(reasons::Busy{});
  grace_.reset();
  return {};
}

Result<> Region::check(const Translation& translation) {
  const auto& [address, length, iova, way] = translation;
  if ((address ^ iova) % page_size() != 0) {
    return refuse(reasons::InvalidValue{Quantity::region_address, iova});
  }
  // Linux counts pages, so an empty region inside a page has one.
  const bool has_no_page = length == 0 && address % page_size() == 0;
  if (has_no_page || address + length < address || page_ceil(address + length) < address) {
    return refuse(reasons::InvalidValue{Quantity::region_length, length});
  }
  return {};
}

Result<> Region::check(Access access, const Limits& limits) {
  const Access lacking = Access::flush_persistent |
                         (limits.placement ? Access::none : Access::flush_global) |
                         (limits.on_demand_paging ? Access::none : Access::on_demand) |
                         (limits.atomics ? Access::none : Access::remote_atomic);
  if ((access & lacking) != Access::none) {
    return refuse(reasons::Unsupported{Quantity::access_flags, raw(access & lacking)});
  }
  if ((access & (Access::remote_write | Access::remote_atomic)) != Access::none &&
      !allows(access, Access::local_write)) {
    return refuse(reasons::InvalidValue{Quantity::access_flags, raw(access)});
  }
  return {};
}

Result<> Region::check_prefetch(const ProtectionDomain& domain, const memory::Segment& segment,
                                bool to_write, bool waits) {
  if (!domain.adapter().limits().on_demand_paging) {
    return refuse(reasons::Unsupported{Quantity::access_flags, raw(Access::on_demand)});
  }
  const std::uint32_t key = raw(segment.key);
  const memory::KeyEntry& region = domain.adapter().state().keys[memory::index_of_key(key)];
  if (key == 0 || region.key.load() != key) return refuse(reasons::UnknownHandle{object_kind, key});
  if (region.kind != memory::KeyKind::region || !allows(region.access, Access::on_demand)) {
    return refuse(reasons::InvalidValue{Quantity::access_flags, raw(region.access)});
  }
  if (region.domain != domain.number() || (to_write && !writes(region.access))) {
    return refuse(reasons::SystemError{EPERM});
  }
  if (!waits || region.covers(segment.address, segment.length)) return {};
  return refuse(reasons::BadMemory{segment.address, true});
}

void Region::translate(const Translation& translation) {
  entry().address = translation.address;
  entry().length = translation.length;
  entry().iova = translation.iova;
  entry().way.store(translation.way);
  entry().extent_count.store(0);
  entry().version.store(0);
}

Result<> Region::create(ProtectionDomain& domain, const Translation& translation, Access access) {
  SOFTHCA_TRY(check(access, adapter().limits()));
  SOFTHCA_TRY(check(translation));
  return publish(domain, translation, access);
}

Result<> Region::create(ProtectionDomain& domain, DeviceMemory& memory, std::uint64_t mapped_at,
                        std::uint64_t offset, std::uint64_t length, Access access) {
  SOFTHCA_TRY(check(access, adapter().limits()));
  if (!allows(access, Access::zero_based) ||
      !allows(Access::zero_based | Access::local_write | remote_access, access)) {
    return refuse(reasons::InvalidValue{Quantity::access_flags, raw(access)});
  }
  SOFTHCA_TRY(at_most(Quantity::region_address, offset, memory.length()));
  SOFTHCA_TRY(at_most(Quantity::region_length, length, memory.length() - offset));
  device_memory_ = Use(&memory);
  return publish(domain, {mapped_at + memory.first_page() * page_size() + offset, length}, access);
}

Result<> Region::publish(ProtectionDomain& domain, const Translation& translation, Access access) {
  SOFTHCA_TRY(take_key(domain, memory::KeyKind::region));
  translate(translation);
  entry().access = access;
  entry().key.store(key());
  return {};
}

Result<> Region::retire() {
  // When the context closes, its windows have gone already.
  const auto windows = [&] { return context().closing() ? 0 : entry().link.load(); };
  if (windows() == 0 || entry().key.load() == 0) {
    entry().key.store(0);
    SOFTHCA_TRY(await_users());
    if (!adapter().site().finish_copies(context().owner())) return refuse(reasons::Busy{});
  }
  // A bind may also have slipped in before the key died.
  if (windows() == 0) return {};
  entry().key.store(key());
  return refuse(reasons::InUse{object_kind, windows()});
}

Result<> Region::change(const RegionChange& change) {
  SOFTHCA_TRY(check_alive());
  if (device_memory_.get() != nullptr) return refuse(reasons::Unsupported{Quantity::flags, 0});
  if (change.access) SOFTHCA_TRY(check(*change.access, adapter().limits()));
  if (change.translation) SOFTHCA_TRY(check(*change.translation));
  SOFTHCA_TRY(retire());
  if (change.translation) {
    translate(*change.translation);
  } else if (change.access && writes(*change.access) && !writes(entry().access) &&
             entry().way != memory::Way::pointer) {
    // Its pages may have been mapped for reading only. The owner describes them anew.
    translate({entry().address, entry().length, entry().iova});
  }
  if (change.domain != nullptr) set_domain(*change.domain);
  if (change.access) entry().access = *change.access;
  entry().key.store(key());
  return {};
}

Result<> Window::create(ProtectionDomain& domain, WindowType type) {
  if (!adapter().limits().windows) {
    return refuse(reasons::Unsupported{Quantity::window_type, raw(type)});
  }
  if (type != WindowType::one && type != WindowType::two) {
    return refuse(reasons::InvalidValue{Quantity::window_type, raw(type)});
  }
  return take_key(
      domain, type == WindowType::one ? memory::KeyKind::window_one : memory::KeyKind::window_two);
}

Result<> Window::retire() {
  entry().kind = memory::KeyKind::free;
  entry().key.store(0);
  SOFTHCA_TRY(await_users());
  memory::unbind(adapter().state().keys, entry());
  return {};
}

IndirectKey::~IndirectKey() { adapter().key_parts.release(first_part_, capacity_); }

memory::KeyLayout& IndirectKey::layout() const {
  return adapter().state().keys.layouts[memory::index_of_key(key())];
}

Result<> IndirectKey::create(ProtectionDomain& domain, const IndirectKeyOptions& options) {
  SOFTHCA_TRY(at_most(Quantity::key_parts, options.capacity, memory::max_key_parts));
  SOFTHCA_TRY(at_most(Quantity::key_parts, options.parts.size(), options.capacity));
  if (options.capacity != 0) {
    // The first gap that fits, since the pages of the table are never given back.
    adapter().key_parts.skip(0);
    SOFTHCA_LET(first, adapter().key_parts.reserve(options.capacity));
    first_part_ = first;
    capacity_ = options.capacity;
  }
  SOFTHCA_TRY(take_key(domain, memory::KeyKind::indirect));
  set_tag(options.tag);
  layout().first = first_part_;
  layout().capacity = static_cast<std::uint16_t>(capacity_);
  layout().peers_invalidate = options.peers_invalidate;
  memory::set_parts(adapter().state().keys, memory::index_of_key(key()), options.parts, 1);
  entry().address = memory::index_of_key(key());
  entry().way.store(memory::Way::system_call);
  entry().access = options.access;
  entry().iova = options.iova;
  entry().length = options.length;
  layout().changeable.store(options.changeable);
  if (options.valid) entry().key.store(key());
  return {};
}

Result<> IndirectKey::retire() {
  layout().changeable.store(false);
  // A change that was under way makes it valid again.
  do {
    entry().key.store(0);
    SOFTHCA_TRY(await_users());
  } while (entry().key.load() != 0);
  return {};
}

}  // namespace softhca::adapter
