#include "adapter/shared_fabric.hpp"

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/stat.h>

#include "base/result.hpp"

namespace softhca::adapter {

Result<SharedFabric> SharedFabric::create(std::uint32_t adapter_count) {
  SOFTHCA_TRY(at_most(Quantity::adapters, adapter_count, max_adapters));
  SOFTHCA_LET(file, make_shared_file("softhca-fabric",
                                     sizeof(FabricState) + adapter_count * sizeof(AdapterState)));
  auto fabric = open(std::move(file));
  if (fabric) {
    fabric->state().adapter_count = adapter_count;
    fabric->state().topology = 1;
    for (AdapterState& adapter : fabric->adapters()) {
      adapter.qp_index_mask = (1U << qp_index_bits_for(adapter_count)) - 1;
    }
  }
  return fabric;
}

Result<SharedFabric> SharedFabric::open(UniqueFd file) {
  const long size = ::syscall(SYS_lseek, file.get(), 0L, SEEK_END);
  if (size < static_cast<long>(sizeof(FabricState))) return refuse(reasons::DeviceFailed{});
  SOFTHCA_LET(mapping, Mapping::of_file(file.get(), 0, size));
  SharedFabric fabric;
  fabric.file_ = std::move(file);
  fabric.mapping_ = std::move(mapping);
  fabric.adapter_count_ = (size - sizeof(FabricState)) / sizeof(AdapterState);
  return fabric;
}

void SharedFabric::protect_owners_parts() const {
  const auto protect = [](const void* begin, const void* end) {
    const memory::AddressRange pages{page_ceil(address_of(begin)), page_floor(address_of(end))};
    if (!pages.empty()) ::syscall(SYS_mprotect, pages.begin, pages.size(), PROT_READ);
  };
  protect(&state(), &state().adapters_to_attend);
  for (const AdapterState& adapter : adapters()) {
    protect(&adapter, &adapter.ports[0].tunnelled);
    for (std::size_t port = 1; port < adapter.port_count; ++port) {
      protect(&adapter.ports[port], &adapter.ports[port].tunnelled);
    }
  }
}

Result<> SharedFabric::reserve(ByteView part) const {
  if (::fallocate(file(), FALLOC_FL_KEEP_SIZE, part.data() - mapping_.data(),
                  static_cast<off_t>(part.size())) != 0) {
    return refuse(reasons::SystemError{ENOMEM});
  }
  return {};
}

void SharedFabric::give_back(ByteView part) const {
  punch_hole(file(), part.data() - mapping_.data(), part.size());
}

std::uint64_t SharedFabric::resident_bytes() const {
  struct stat status {};
  ::fstat(file(), &status);
  return static_cast<std::uint64_t>(status.st_blocks) * 512;
}

}  // namespace softhca::adapter
