// The devices of `rdma link add`. A fabric cannot grow, so it starts with some that are absent.
#pragma once

#include <string_view>
#include <vector>

#include "engine/core.hpp"

namespace softhca::daemon {

/// The adapters, and after them the spare ones.
std::vector<AdapterSpec> with_spare_links(std::vector<AdapterSpec> adapters);

/// Whether it is of the kind that `rdma link` adds and deletes.
bool is_link(const adapter::Adapter& adapter);

/// An absent device that can become this link. It refuses as Linux does.
Result<adapter::Adapter*> find_spare_link(engine::Core& core, std::string_view name,
                                          std::string_view type, std::string_view interface);

}  // namespace softhca::daemon
