#include "model/catalog.hpp"

#include <strings.h>

#include "model/concrete.hpp"

namespace softhca::model {
namespace {

constexpr auto models = std::apply(
    [](const auto&... each) {
      return std::array<const adapter::Device*, sizeof...(each)>{&each...};
    },
    concrete);

}  // namespace

std::vector<std::string_view> names() {
  std::vector<std::string_view> all;
  all.reserve(models.size());
  for (const adapter::Device* model : models) all.push_back(model->identity().name);
  return all;
}

Result<adapter::ModelId> find(std::string_view name) {
  for (std::size_t i = 0; i < models.size(); ++i) {
    const std::string_view known = models[i]->identity().name;
    if (known.size() == name.size() && ::strncasecmp(known.data(), name.data(), name.size()) == 0) {
      return static_cast<adapter::ModelId>(i);
    }
  }
  return refuse(reasons::InvalidValue{Quantity::model, 0});
}

const adapter::Device& get(adapter::ModelId id) { return *models[raw(id) % models.size()]; }

std::vector<Function> functions_of(const std::vector<AdapterSpec>& adapters) {
  std::vector<Function> functions;
  std::array<unsigned, models.size()> counts{};
  for (const AdapterSpec& adapter : adapters) {
    const auto id = find(adapter.model);
    std::uint8_t host = functions.empty() ? 0 : functions.back().host;
    if (!functions.empty() && functions.back().adapter->host != adapter.host) {
      ++host;
      counts = {};
    }
    for (unsigned number = 0; number < adapter.functions(); ++number) {
      Function& function = functions.emplace_back(Function{&adapter});
      function.number = static_cast<std::uint8_t>(number);
      function.host = host;
      if (!id) continue;
      if (!adapter.host.empty()) function.name = adapter.host + "/";
      function.name += get(*id).identity().device_prefix;
      function.name += std::to_string(counts[raw(*id)]++);
    }
  }
  return functions;
}

Result<AdapterSpec> complete(const AdapterSpec& spec) {
  SOFTHCA_LET(id, find(spec.model));
  const adapter::Identity& identity = get(id).identity();
  AdapterSpec whole = spec;
  whole.model = identity.name;
  if (whole.ports.empty()) {
    whole.ports.assign(identity.default_ports.begin(),
                       identity.default_ports.begin() + identity.default_port_count);
  }
  SOFTHCA_TRY(
      at_most(Quantity::virtual_functions, whole.functions() - 1, identity.virtual_functions));
  if (whole.total_virtual_functions != 0) {
    SOFTHCA_TRY(at_most(Quantity::virtual_functions, whole.virtual_functions,
                        whole.total_virtual_functions));
  }
  // So that two ways to say the same compare equal.
  if (whole.total_virtual_functions == whole.virtual_functions) whole.total_virtual_functions = 0;
  SOFTHCA_TRY(at_most(Quantity::port, whole.ports.size(), identity.most_ports));
  for (std::size_t i = 0; i < whole.ports.size(); ++i) {
    const bool ethernet = whole.ports[i] == LinkLayer::ethernet;
    if (ethernet ? !identity.ethernet : !identity.infiniband) {
      return refuse(reasons::WrongLinkLayer{
          static_cast<PortNumber>(i + 1), ethernet ? LinkLayer::infiniband : LinkLayer::ethernet});
    }
  }
  return whole;
}

}  // namespace softhca::model
