#include "cli/device_view.hpp"

#include <algorithm>

#include "abi/control/hosts.hpp"
#include "base/text.hpp"
#include "cli/client.hpp"
#include "config/hosts.hpp"
#include "model/catalog.hpp"

namespace softhca::cli {

Outcome<DeviceSet> find_devices(const config::Description& description, const std::string& option,
                                std::string_view list) {
  const std::vector<AdapterSpec> adapters = config::adapters_of(description);
  const std::vector<model::Function> functions = model::functions_of(adapters);
  const std::string host = control::variable(control::host_variable);
  std::vector<std::string_view> names;
  for (const model::Function& function : functions) {
    if (function.adapter->host == host) names.push_back(name_on_host(function.name));
  }

  const std::string wanted_text = lowercase(list);
  std::vector<std::string_view> wanted = split(wanted_text, ',');
  std::ranges::transform(wanted, wanted.begin(), trimmed);
  for (const std::string_view name : wanted) {
    if (std::ranges::count(names, name) != 0) continue;
    constexpr std::size_t most_listed = 16;
    return complain(option + ": there is no device " + in_quotes(name) + "; " +
                    (host.empty() ? "this fabric" : host) + " has " +
                    list_of(std::span(names).first(std::min(names.size(), most_listed))) +
                    (names.size() > most_listed ? " and more" : ""));
  }

  DeviceSet devices;
  for (std::size_t index = 0; index < functions.size(); ++index) {
    if (functions[index].adapter->host != host ||
        std::ranges::count(wanted, name_on_host(functions[index].name)) == 0) {
      devices.remove(index);
    }
  }
  return devices;
}

Outcome<std::string> make_view(const control::FabricDirectory& fabric,
                               const config::Description& description, std::string_view list) {
  SOFTHCA_LET(devices, find_devices(description, "--devices", list));
  SOFTHCA_TRY(ask_running(fabric, request_of(control::Request::add_view, devices)));
  return devices.text();
}

}  // namespace softhca::cli
