#include "cli/device_view.hpp"

#include <algorithm>

#include "base/device_set.hpp"
#include "base/text.hpp"
#include "cli/client.hpp"
#include "config/options.hpp"
#include "model/catalog.hpp"

namespace softhca::cli {

Outcome<std::string> make_view(const control::FabricDirectory& fabric, std::string_view list) {
  SOFTHCA_LET(description, config::load(fabric.path()));
  const std::vector<model::Function> functions = model::functions_of(description.adapters);
  std::vector<std::string_view> names;
  for (const model::Function& function : functions) names.emplace_back(function.name);

  const std::string wanted_text = lowercase(list);
  const std::vector<std::string_view> wanted = split(wanted_text, ',');
  for (const std::string_view name : wanted) {
    if (std::ranges::count(names, name) != 0) continue;
    constexpr std::size_t most_listed = 16;
    return complain("--devices: there is no device " + in_quotes(name) + "; this fabric has " +
                    list_of(std::span(names).first(std::min(names.size(), most_listed))) +
                    (names.size() > most_listed ? " and more" : ""));
  }

  DeviceSet devices;
  for (std::size_t index = 0; index < names.size(); ++index) {
    if (std::ranges::count(wanted, names[index]) == 0) devices.remove(index);
  }
  SOFTHCA_LET(answer, ask_if_running(fabric, {.header = {.request = control::Request::add_view},
                                              .body = to_bytes(devices)}));
  if (!answer) return complain(mention(fabric) + " has ended");
  return devices.text();
}

}  // namespace softhca::cli
