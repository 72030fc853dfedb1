// Regions and windows.
#include "embedded/states.hpp"

namespace softhca {
namespace {

/// The most that one region allocates.
constexpr std::uint64_t max_allocation = 1ULL << 40;

/// `reachable`: every executor can get at the memory by pointer.
adapter::Translation translation_of(std::span<std::byte> bytes, bool reachable) {
  const std::uint64_t address = address_of(bytes.data());
  adapter::Translation translation{.address = address, .length = bytes.size(), .iova = address};
  if (reachable) translation.way = memory::Way::pointer;
  return translation;
}

Result<Region> make_region(const ProtectionDomain& domain, adapter::Pages pages,
                           std::span<std::byte> bytes, Access access) {
  SOFTHCA_TRY(domain.state().device.admit(fabric::Verb::reg_mr));
  embedded::Device& device = domain.state().device;
  const auto region = device.runtime.make<embedded::RegionState>(device);
  region->pages = std::move(pages);
  region->bytes = bytes;
  if (access == full_access && !device.adapter.limits().atomics) {
    access = Access::local_write | Access::remote_write | Access::remote_read;
  }
  SOFTHCA_LET(owner, region->use(domain));
  SOFTHCA_TRY(region->create<adapter::Region>(
      owner->get(), translation_of(bytes, region->pages || device.runtime.alone()), access));
  return Region(region);
}

}  // namespace

Result<Region> ProtectionDomain::allocate(std::size_t size, Access access) const {
  SOFTHCA_TRY(at_most(Quantity::region_length, size, max_allocation));
  SOFTHCA_LET(pages, state().device.allocate(size));
  return make_region(*this, pages, {pages.get(), size}, access);
}

Result<Region> ProtectionDomain::register_memory(std::span<std::byte> memory, Access access) const {
  if (memory.data() == nullptr) return refuse(reasons::BadMemory{0, false});
  return make_region(*this, nullptr, memory, access);
}

std::span<std::byte> Region::bytes() const { return state().bytes; }
Lkey Region::lkey() const { return Lkey{state().get().key()}; }
Rkey Region::rkey() const { return Rkey{state().get().key()}; }

Segment Region::segment(std::size_t offset, std::uint32_t length) const {
  return {address_of(bytes().data()) + offset, length, lkey()};
}

RemotePlace Region::remote(std::size_t offset) const {
  return {RemoteAddress{address_of(bytes().data()) + offset}, rkey()};
}

Result<> Region::reregister(const RegionChange& change) const {
  SOFTHCA_TRY(state().device.admit(fabric::Verb::rereg_mr));
  embedded::RegionState& region = state();
  adapter::RegionChange wanted{.access = change.access};
  if (change.memory) {
    if (change.memory->data() == nullptr) return refuse(reasons::BadMemory{0, false});
    wanted.translation = translation_of(*change.memory, region.device.runtime.alone());
  }
  if (change.domain != nullptr) {
    if (!*change.domain || &change.domain->state().device != &region.device) {
      return refuse(reasons::NoSuchObject{ObjectKind::protection_domain, 0});
    }
    wanted.domain = &change.domain->state().get();
  }
  SOFTHCA_TRY(region.get().change(wanted));
  // Pages of its own stay, since the new memory may be a part of them.
  if (change.memory) region.bytes = *change.memory;
  if (change.domain != nullptr) region.uses = {change.domain->state().shared_from_this()};
  return {};
}

Result<Window> ProtectionDomain::create_window(WindowType type) const {
  SOFTHCA_TRY(state().device.admit(fabric::Verb::alloc_mw));
  embedded::Device& device = state().device;
  const auto window = device.runtime.make<embedded::WindowState>(device);
  window->type = type;
  SOFTHCA_LET(domain, window->use(*this));
  SOFTHCA_TRY(window->create<adapter::Window>(domain->get(), type));
  return Window(window);
}

WindowBinding Window::binding(const Region& region, std::size_t offset, std::size_t length,
                              Access access) const {
  // A key's low byte is its owner's to choose.
  const std::uint32_t first = state().get().key();
  return {.type = state().type,
          .key = Rkey{(first & ~0xffU) | ((first + ++state().binds) & 0xff)},
          .region = region.lkey(),
          .address = address_of(region.bytes().data()) + offset,
          .length = length,
          .access = access};
}

}  // namespace softhca
