#include "cli/adapter_option.hpp"

#include <cctype>

#include "model/catalog.hpp"

namespace softhca::cli {
namespace {

std::vector<std::string_view> split(std::string_view text, char separator) {
  std::vector<std::string_view> parts;
  for (std::size_t end = 0; end != std::string_view::npos; text.remove_prefix(end + 1)) {
    end = text.find(separator);
    parts.push_back(text.substr(0, end));
  }
  return parts;
}

std::string lowercase(std::string_view text) {
  std::string result(text);
  for (char& c : result) c = static_cast<char>(std::tolower(static_cast<unsigned char>(c)));
  return result;
}

Outcome<std::vector<LinkLayer>> parse_ports(std::string_view text) {
  std::vector<LinkLayer> ports;
  for (const std::string_view port : split(text, '+')) {
    const std::string kind = lowercase(port);
    if (kind != "ib" && kind != "eth") {
      return complain("unknown port type " + in_quotes(port) +
                      "; join 'ib' and 'eth' with '+', as in ports=ib+eth");
    }
    ports.push_back(kind == "ib" ? LinkLayer::infiniband : LinkLayer::ethernet);
  }
  return ports;
}

Outcome<AdapterSpec> parse_adapter(std::string_view text) {
  const std::vector<std::string_view> parts = split(text, ',');
  AdapterSpec adapter{.model = lowercase(parts.front())};
  if (!model::find(adapter.model)) {
    return complain("unknown adapter model " + in_quotes(parts.front()) +
                    "; the models are: " + model_list());
  }
  for (std::size_t i = 1; i < parts.size(); ++i) {
    const std::string_view key = parts[i].substr(0, parts[i].find('='));
    if (lowercase(key) != "ports") {
      return complain("unknown adapter key " + in_quotes(key) + "; the keys are: ports");
    }
    if (!adapter.ports.empty()) return complain("'ports' appears twice in " + in_quotes(text));
    SOFTHCA_LET(ports, parse_ports(parts[i].substr(std::min(key.size() + 1, parts[i].size()))));
    adapter.ports = ports;
  }
  auto complete = model::complete(adapter);
  if (!complete) {
    return complain("cannot build the adapter " + in_quotes(text) + ": " +
                    describe(complete.error()));
  }
  return *complete;
}

}  // namespace

Outcome<std::vector<AdapterSpec>> parse_adapters(const std::vector<std::string>& options) {
  if (options.empty()) return parse_adapters({std::string(model::names().front())});
  if (options.size() > model::max_adapters) {
    return complain(std::to_string(options.size()) +
                    " adapters are too many; a fabric has at most " +
                    std::to_string(model::max_adapters));
  }
  std::vector<AdapterSpec> adapters;
  for (const std::string& option : options) {
    SOFTHCA_LET(adapter, parse_adapter(option));
    adapters.push_back(adapter);
  }
  return adapters;
}

std::string option_text(const AdapterSpec& adapter) {
  std::string text = adapter.model;
  const char* separator = ",ports=";
  for (const LinkLayer port : adapter.ports) {
    text += separator;
    text += port == LinkLayer::infiniband ? "ib" : "eth";
    separator = "+";
  }
  return text;
}

std::string option_text(const std::vector<AdapterSpec>& adapters) {
  std::string text;
  for (const AdapterSpec& adapter : adapters)
    text += (text.empty() ? "" : " ") + option_text(adapter);
  return text;
}

std::string model_list() {
  std::string list;
  for (const std::string_view name : model::names()) {
    list += (list.empty() ? "" : ", ") + std::string(name);
  }
  return list;
}

}  // namespace softhca::cli
