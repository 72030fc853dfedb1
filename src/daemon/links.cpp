#include "daemon/links.hpp"

#include <net/if.h>
#include <sys/resource.h>

#include <algorithm>
#include <string>

#include "adapter/shared_fabric.hpp"
#include "base/complaint.hpp"
#include "model/catalog.hpp"

namespace softhca::daemon {
namespace {

constexpr std::uint32_t spare_links = 2;
constexpr std::string_view link_type = "rxe";
/// IB_DEVICE_NAME_MAX, less the null character.
constexpr std::size_t longest_link_name = 63;

/// It becomes the name of a directory.
bool is_link_name(std::string_view name) {
  return name.size() <= longest_link_name && !name.starts_with('.') &&
         name.find_first_of("/%") == name.npos && printable(name) == name;
}

}  // namespace

std::vector<AdapterSpec> with_spare_links(std::vector<AdapterSpec> adapters) {
  const auto count = static_cast<std::uint32_t>(model::functions_of(adapters).size());
  rlimit space{};
  ::getrlimit(RLIMIT_AS, &space);
  // Not where they would cost the others QP numbers, or address space that is scarce.
  if (space.rlim_cur == RLIM_INFINITY &&
      adapter::qp_index_bits_for(count + spare_links) == adapter::qp_index_bits_for(count)) {
    adapters.insert(adapters.end(), spare_links, {.model = std::string(link_type)});
  }
  return adapters;
}

bool is_link(const adapter::Adapter& adapter) {
  return adapter.model().identity().name == link_type;
}

Result<adapter::Adapter*> find_spare_link(engine::Core& core, std::string_view name,
                                          std::string_view type, std::string_view interface) {
  if (!is_link_name(name)) return refuse(reasons::SystemError{EINVAL});
  if (::if_nametoindex(std::string(interface).c_str()) == 0) {
    return refuse(reasons::SystemError{ENODEV});
  }
  if (type != link_type) return refuse(reasons::SystemError{EINVAL});
  adapter::Adapter* spare = nullptr;
  for (adapter::Adapter& adapter : core.adapters()) {
    const bool is_spare = is_link(adapter) && !adapter.present();
    // A virtual function keeps its name while it is absent.
    if (!is_spare && adapter.name() == name) return refuse(reasons::SystemError{ENFILE});
    if (is_spare && (spare == nullptr || adapter.name() == name)) spare = &adapter;
  }
  if (spare == nullptr) return refuse(reasons::SystemError{ENOSPC});
  return spare;
}

}  // namespace softhca::daemon
