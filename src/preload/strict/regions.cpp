#include "preload/strict/regions.hpp"

namespace softhca::preload::strict {

using adapter::Loss;
using adapter::LossTable;

std::optional<Located> locate(const adapter::AdapterState& adapter, Lkey key, std::uint64_t address,
                              std::uint64_t length) {
  const memory::KeyEntry& region = adapter.keys[memory::index_of_key(raw(key))];
  if (key == Lkey{} || region.key.load() != raw(key) || region.kind != memory::KeyKind::region ||
      !region.covers(address, length)) {
    return std::nullopt;
  }
  const std::uint64_t begin = region.address + (address - region.iova);
  return Located{&region, key, {begin, begin + length}};
}

std::optional<Located> locate(const adapter::FabricState& fabric,
                              const adapter::AdapterState& adapter, Rkey key, std::uint64_t address,
                              std::uint64_t length) {
  const memory::KeyEntry& window = adapter.keys[memory::index_of_key(raw(key))];
  if (window.kind == memory::KeyKind::region) {
    return locate(adapter, Lkey{raw(key) ^ fabric.commons.remote_key_mask}, address, length);
  }
  if (window.key.load() != raw(key) || !window.covers(address, length)) return std::nullopt;
  return locate(adapter, Lkey{window.link.load()}, window.address + (address - window.iova),
                length);
}

std::optional<Loss> find_loss(const LossTable& table, std::uint8_t adapter, Lkey region,
                              AddressRange range) {
  const std::uint32_t version = table.version.load();
  std::optional<Loss> found;
  for (const Loss& loss :
       std::span(table.losses).first(std::min(table.count.load(), LossTable::capacity))) {
    if (loss.adapter == adapter && loss.region == region && loss.range.overlaps(range))
      found = loss;
  }
  // Better to miss one than to wait for a writer that may be stopped.
  std::atomic_thread_fence(std::memory_order_acquire);
  return version % 2 == 0 && table.version.load() == version ? found : std::nullopt;
}

/// Keeps readers from believing the table meanwhile.
class Regions::Change {
 public:
  explicit Change(LossTable& table) : table_(table) { ++table_.version; }
  Change(const Change&) = delete;
  Change& operator=(const Change&) = delete;
  ~Change() { ++table_.version; }

 private:
  LossTable& table_;
};

Regions::Regions(LossTable& table) : table_(table) {
  table_.count.store(0);
  table_.version.store(0);
  table_.pid = static_cast<std::int32_t>(::syscall(SYS_getpid));
}

void Regions::add(std::uint8_t adapter, Lkey key, AddressRange range, std::uint64_t epoch) {
  const std::lock_guard lock(mutex_);
  const auto [at, is_new] = regions_.try_emplace({adapter, key}, Region{adapter, key, epoch});
  if (is_new) at->second.place = index_.add(range, at->second);
}

template <class Predicate>
void Regions::erase_losses(Predicate is_over) {
  for (std::uint32_t i = table_.count.load(); i-- != 0;) {
    if (!is_over(table_.losses[i])) continue;
    const Change change(table_);
    const std::uint32_t last = --table_.count;
    table_.losses[i] = table_.losses[last];
    sites_[i] = sites_[last];
  }
}

void Regions::remove(std::uint8_t adapter, Lkey key) {
  const std::lock_guard lock(mutex_);
  if (const auto region = regions_.extract({adapter, key})) index_.remove(region.mapped().place);
  erase_losses([&](const Loss& loss) { return loss.adapter == adapter && loss.region == key; });
}

void Regions::record(const Loss& loss, const CallSite& site) {
  const Change change(table_);
  std::size_t slot = table_.count.load();
  if (slot == LossTable::capacity) {
    slot = std::ranges::min_element(table_.losses, {}, &Loss::when) - table_.losses.begin();
  } else {
    ++table_.count;
  }
  table_.losses[slot] = loss;
  sites_[slot] = site;
}

void Regions::lose(Loss::Kind kind, AddressRange range, std::uint64_t epoch) {
  std::unique_lock lock(mutex_);
  if (index_.find(range) == nullptr) return;
  // The unwinder may take the loader's lock, whose holder may be calling free.
  lock.unlock();
  const CallSite site = CallSite::here();
  lock.lock();
  index_.find(range, [&](const Region& region) {
    if (region.epoch >= epoch) return false;
    record({kind, region.adapter, region.key, range, monotonic_now()}, site);
    return false;
  });
}

void Regions::regain(AddressRange range) {
  if (table_.count.load(std::memory_order_relaxed) == 0) return;
  const std::lock_guard lock(mutex_);
  erase_losses([&](Loss& loss) {
    if (loss.kind != Loss::Kind::freed || !loss.range.overlaps(range)) return false;
    // The allocator carves from the front. What lies before the new block is let off.
    const Change change(table_);
    loss.range.begin = range.end;
    return loss.range.empty();
  });
}

CallSite Regions::site_of(const Loss& loss) {
  const std::lock_guard lock(mutex_);
  for (std::uint32_t i = 0; i < table_.count.load(); ++i) {
    if (table_.losses[i].when == loss.when) return sites_[i];
  }
  return {};
}

}  // namespace softhca::preload::strict
