#include "config/adapter_option.hpp"

#include <net/if.h>

#include <algorithm>

#include "adapter/methods.hpp"
#include "base/text.hpp"
#include "model/catalog.hpp"

namespace softhca::config {
namespace {

Outcome<> set_ports(AdapterSpec& adapter, std::string_view text) {
  for (const std::string_view port : split(text, '+')) {
    const std::string kind = lowercase(trimmed(port));
    const bool infiniband = kind == "ib" || kind == "infiniband";
    if (!infiniband && kind != "eth" && kind != "ethernet" && kind != "roce") {
      return complain("unknown port type " + in_quotes(port) +
                      "; join 'ib' and 'eth' with '+', as in ports=ib+eth");
    }
    adapter.ports.push_back(infiniband ? LinkLayer::infiniband : LinkLayer::ethernet);
  }
  return {};
}

std::string show_ports(const AdapterSpec& adapter) {
  std::string text;
  for (const LinkLayer port : adapter.ports) {
    text.append(text.empty() ? "" : "+").append(port == LinkLayer::infiniband ? "ib" : "eth");
  }
  return text;
}

Outcome<> set_functions(AdapterSpec& adapter, std::string_view text) {
  SOFTHCA_LET(count, parse_number("'vfs'", text, 0, max_virtual_functions));
  adapter.virtual_functions = static_cast<std::uint8_t>(count);
  return {};
}

std::string show_functions(const AdapterSpec& adapter) {
  return adapter.virtual_functions != 0 ? std::to_string(adapter.virtual_functions) : "";
}

Outcome<> set_total_functions(AdapterSpec& adapter, std::string_view text) {
  SOFTHCA_LET(count, parse_number("'totalvfs'", text, 1, max_virtual_functions));
  adapter.total_virtual_functions = static_cast<std::uint8_t>(count);
  return {};
}

std::string show_total_functions(const AdapterSpec& adapter) {
  const std::uint8_t total = adapter.total_virtual_functions;
  return total != 0 ? std::to_string(total) : "";
}

Outcome<> set_netdev(AdapterSpec& adapter, std::string_view name) {
  if (name.empty() || name.size() >= IFNAMSIZ || name.find_first_of("/, ") != name.npos ||
      printable(name) != name) {
    return complain(in_quotes(name) + " is not the name of a network interface");
  }
  adapter.netdev = name;
  return {};
}

Outcome<> set_devx(AdapterSpec& adapter, std::string_view text) {
  const std::string word = lowercase(text);
  if (word != "on" && word != "off") {
    return complain("'devx' is 'on' or 'off', not " + in_quotes(text));
  }
  if (std::ranges::none_of(
          model::get(*model::find(adapter.model)).methods(),
          [](const adapter::Method& method) { return method.firmware != nullptr; })) {
    return complain("the model " + in_quotes(adapter.model) + " has no DEVX");
  }
  adapter.firmware_commands = word == "on";
  return {};
}

std::string show_devx(const AdapterSpec& adapter) { return adapter.firmware_commands ? "" : "off"; }

struct Key {
  std::string_view name;
  Outcome<> (*set)(AdapterSpec&, std::string_view);
  /// Empty if it is not set.
  std::string (*show)(const AdapterSpec&);
};

constexpr std::array keys{
    Key{"ports", set_ports, show_ports},
    Key{"vfs", set_functions, show_functions},
    Key{"totalvfs", set_total_functions, show_total_functions},
    Key{"netdev", set_netdev, [](const AdapterSpec& adapter) { return adapter.netdev; }},
    Key{"devx", set_devx, show_devx},
};

}  // namespace

Outcome<AdapterSpec> adapter_of_model(std::string_view model) {
  if (model::find(model)) return AdapterSpec{.model = lowercase(model)};
  return complain("unknown adapter model " + in_quotes(model) +
                  "; the models are: " + model_list() + suggestion(model, model::names()));
}

Outcome<> set_adapter_key(AdapterSpec& adapter, std::string_view key, std::string_view value) {
  const auto* found = std::ranges::find(keys, lowercase(key), &Key::name);
  if (found == keys.end()) {
    std::vector<std::string_view> names = adapter_keys();
    names.emplace_back("count");
    return complain("unknown adapter key " + in_quotes(key) + "; the keys are: " + list_of(names) +
                    suggestion(key, names));
  }
  return found->set(adapter, value);
}

std::vector<std::string_view> adapter_keys() {
  std::vector<std::string_view> names(keys.size());
  std::ranges::transform(keys, names.begin(), &Key::name);
  return names;
}

Outcome<std::vector<AdapterSpec>> parse_adapters(std::string_view text) {
  const std::vector<std::string_view> parts = split(text, ',');
  SOFTHCA_LET(adapter, adapter_of_model(trimmed(parts.front())));
  std::uint64_t count = 1;
  std::vector<std::string> seen;
  for (const std::string_view part : std::span(parts).subspan(1)) {
    const std::string_view key = trimmed(part.substr(0, part.find('=')));
    const std::string_view value =
        part.find('=') == part.npos ? "" : trimmed(part.substr(part.find('=') + 1));
    if (AdapterSpec other; value.empty() && set_ports(other, key)) {
      return complain(in_quotes(key) +
                      " is a port type, and not a key; write ports=ib+eth for two ports");
    }
    if (std::ranges::count(seen, lowercase(key)) != 0) {
      return complain(in_quotes(key) + " appears twice in " + in_quotes(text));
    }
    seen.push_back(lowercase(key));
    if (seen.back() == "count") {
      SOFTHCA_LET(number, parse_number("'count'", value, 1, model::max_adapters));
      count = number;
    } else {
      SOFTHCA_TRY(set_adapter_key(adapter, key, value));
    }
  }
  auto complete = model::complete(adapter);
  if (!complete) {
    return complain("cannot build the adapter " + in_quotes(text) + ": " +
                    describe(complete.error()));
  }
  return std::vector(count, *complete);
}

Outcome<AdapterSpec> parse_adapter(std::string_view text) {
  SOFTHCA_LET(adapters, parse_adapters(text));
  return adapters.front();
}

std::string option_text(const AdapterSpec& adapter) {
  std::string text = adapter.model;
  for (const Key& key : keys) {
    const std::string value = key.show(adapter);
    if (!value.empty()) text.append(",").append(key.name).append("=").append(value);
  }
  return text;
}

std::string model_list() { return list_of(model::names()); }

}  // namespace softhca::config
