#include "adapter/named_rings.hpp"

#include "base/result.hpp"

namespace softhca::adapter {
namespace {

Result<memory::AddressRange> locate_in(const AdapterState& adapter, ProcessId owner,
                                       std::optional<Lkey> key,
                                       std::initializer_list<Ring*> rings) {
  if (!key) return memory::AddressRange{};
  const memory::KeyEntry& region = adapter.keys[memory::index_of_key(raw(*key))];
  if (region.key.load() != raw(*key) || region.kind != memory::KeyKind::region ||
      region.owner != owner) {
    return refuse(reasons::NoSuchObject{ObjectKind::region, raw(*key)});
  }
  for (Ring* ring : rings) {
    if (ring->count == 0) continue;
    if (!region.covers(ring->entries, ring->entry_range().size())) {
      return refuse(reasons::InvalidValue{Quantity::region_length, region.length});
    }
    ring->entries += region.address - region.iova;
  }
  return memory::AddressRange{region.address, region.address + region.length};
}

}  // namespace

Result<memory::AddressRange> locate(const AdapterState& adapter, ProcessId owner,
                                    CqLayout& layout) {
  return locate_in(adapter, owner, layout.region, {&layout.ring});
}

Result<memory::AddressRange> locate(const AdapterState& adapter, ProcessId owner,
                                    SrqLayout& layout) {
  return locate_in(adapter, owner, layout.region, {&layout.ring});
}

Result<memory::AddressRange> locate(const AdapterState& adapter, ProcessId owner,
                                    QpLayout& layout) {
  return locate_in(adapter, owner, layout.region, {&layout.send, &layout.receive});
}

}  // namespace softhca::adapter
