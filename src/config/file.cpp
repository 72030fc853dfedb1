// toml++ is slow to compile, so only this file sees it.
#include "config/file.hpp"

#define TOML_EXCEPTIONS 0
#define TOML_ENABLE_FORMATTERS 0
#define TOML_MAX_NESTED_VALUES 8
// Some of the parser's assertions fail on bad input that it goes on to refuse properly.
#undef NDEBUG
#define TOML_ASSERT(condition) static_cast<void>(0)
#include <toml++/toml.h>

#include "base/text.hpp"
#include "config/adapter_option.hpp"
#include "config/cabling.hpp"
#include "config/files.hpp"
#include "model/catalog.hpp"

namespace softhca::config {
namespace {

using Keys = std::vector<std::string_view>;

constexpr const char* format_version = "1";

std::uint32_t line_of(const toml::node& node) { return std::max(node.source().begin.line, 1U); }

tl::unexpected<Complaint> on_line(std::size_t line, const std::string& text) {
  return complain(std::to_string(line) + ": " + text);
}

/// `outcome`, with the line of `node` in front of its complaint.
template <class Value>
Outcome<Value> at(const toml::node& node, Outcome<Value> outcome) {
  if (!outcome) return on_line(line_of(node), outcome.error().text);
  return outcome;
}

/// Long lines could hold keys so deeply dotted that the parser runs out of stack.
Outcome<> check_text(std::string_view text) {
  if (text.starts_with("\xff\xfe") || text.starts_with("\xfe\xff")) {
    return on_line(1, "the file is in UTF-16; save it as UTF-8");
  }
  std::size_t number = 1;
  for (const std::string_view line : split(text, '\n')) {
    if (line.size() - (line.ends_with('\r') ? 1 : 0) > max_line_length) {
      return on_line(number, "a line has at most " + std::to_string(max_line_length) + " bytes");
    }
    ++number;
  }
  return {};
}

/// By their keys: a list's is a plural.
std::map<std::string, const Option*> plain_options() {
  std::map<std::string, const Option*> plain;
  for (const Option& option : options()) {
    if (option.help.empty() || option.name == "adapter") continue;
    plain[std::string(option.name) + (option.form == Option::Form::repeatable ? "s" : "")] =
        &option;
  }
  return plain;
}

Outcome<> check_keys(const toml::table& table, const Keys& known, std::string_view where) {
  for (const auto& [key, value] : table) {
    if (std::ranges::count(known, key.str()) != 0) continue;
    // In TOML all that follows a table's heading belongs to that table.
    if (plain_options().contains(std::string(key.str()))) {
      return on_line(key.source().begin.line,
                     in_quotes(key.str()) + " must stand before the first table");
    }
    const std::string nearest = suggestion(key.str(), known);
    return on_line(key.source().begin.line,
                   "unknown key " + in_quotes(key.str()) + std::string(where) +
                       (nearest.empty() ? "; the keys are: " + list_of(known) : nearest));
  }
  return {};
}

/// A string or an integer, as it would stand on the command line.
Outcome<std::string> text_of(const toml::node& node, std::string_view key) {
  if (const auto* text = node.as_string()) return text->get();
  if (const auto* number = node.as_integer()) return std::to_string(number->get());
  return on_line(line_of(node), in_quotes(key) + " takes a string or an integer");
}

/// The elements of an array, or else `node` alone; none if it is null.
std::vector<const toml::node*> elements_of(const toml::node* node) {
  if (node == nullptr) return {};
  if (!node->is_array()) return {node};
  std::vector<const toml::node*> elements;
  for (const toml::node& element : *node->as_array()) elements.push_back(&element);
  return elements;
}

Outcome<std::string> joined_text_of(const toml::node& node, std::string_view key,
                                    const char* separator) {
  std::string joined;
  const char* before = "";
  for (const toml::node* element : elements_of(&node)) {
    SOFTHCA_LET(text, text_of(*element, key));
    joined.append(std::exchange(before, separator)).append(text);
  }
  return joined;
}

Outcome<std::uint64_t> number_in(const toml::table& table, std::string_view key,
                                 std::uint64_t usual, std::uint64_t most) {
  const toml::node* node = table.get(key);
  if (node == nullptr) return usual;
  SOFTHCA_LET(text, text_of(*node, key));
  return at(*node, parse_number(in_quotes(key), text, 1, most));
}

Outcome<std::string> required_text(const toml::table& table, std::string_view key) {
  const toml::node* node = table.get(key);
  if (node == nullptr) return on_line(line_of(table), "this table needs the key " + in_quotes(key));
  return text_of(*node, key);
}

Outcome<std::vector<std::string>> required_names(const toml::table& table, std::string_view key) {
  SOFTHCA_LET(pattern, required_text(table, key));
  return at(*table.get(key), expand_ranges(pattern));
}

/// The tables `[[name]]`, which have none but the `known` keys.
Outcome<std::vector<const toml::table*>> tables_in(const toml::table& root, const std::string& name,
                                                   const Keys& known) {
  std::vector<const toml::table*> tables;
  for (const toml::node* element : elements_of(root.get(name))) {
    if (!element->is_table()) {
      return on_line(line_of(*element), "each " + name + " is a table: write [[" + name + "]]");
    }
    SOFTHCA_TRY(check_keys(*element->as_table(), known, " in [[" + name + "]]"));
    tables.push_back(element->as_table());
  }
  return tables;
}

Outcome<> read_adapter(const toml::table& table, Wanted& wanted) {
  SOFTHCA_LET(model, required_text(table, "model"));
  SOFTHCA_LET(adapter, at(*table.get("model"), adapter_of_model(model)));
  for (const std::string_view key : adapter_keys()) {
    const toml::node* node = table.get(key);
    if (node == nullptr) continue;
    SOFTHCA_LET(value, joined_text_of(*node, key, "+"));
    SOFTHCA_TRY(at(*node, set_adapter_key(adapter, key, value)));
    SOFTHCA_TRY(at(*node, parse_adapter(option_text(adapter))));
  }
  SOFTHCA_LET(count, number_in(table, "count", 1, model::max_adapters));
  for (std::uint64_t made = 0; made < count; ++made) {
    SOFTHCA_TRY(at(table, wanted.set(*find_option("adapter"), option_text(adapter))));
  }
  return {};
}

Outcome<> read_switch(const toml::table& table, Cabling& cabling, Topology& topology) {
  SOFTHCA_LET(names, required_names(table, "name"));
  SOFTHCA_LET(ports, number_in(table, "ports", SwitchSpec{}.ports, max_switch_ports));
  for (const std::string& name : names) {
    SOFTHCA_LET(added,
                at(*table.get("name"), cabling.add_switch(name, static_cast<PortNumber>(ports))));
    topology.switches.push_back(added);
  }
  return {};
}

Outcome<> read_cable(const toml::table& table, Cabling& cabling, Topology& topology) {
  SOFTHCA_LET(starts, required_names(table, "from"));
  SOFTHCA_LET(ends, required_names(table, "to"));
  if (starts.size() != ends.size()) {
    return on_line(line_of(table), "'from' names " + std::to_string(starts.size()) +
                                       " ports, and 'to' names " + std::to_string(ends.size()));
  }
  for (std::size_t i = 0; i < starts.size(); ++i) {
    SOFTHCA_LET(from, at(*table.get("from"), cabling.plug(starts[i], line_of(table))));
    SOFTHCA_LET(to, at(*table.get("to"), cabling.plug(ends[i], line_of(table))));
    topology.cables.push_back({from, to});
  }
  return {};
}

Outcome<> read_hardware(const toml::table& root, Wanted& wanted) {
  Keys keys = adapter_keys();
  keys.insert(keys.begin(), {"model", "count"});
  SOFTHCA_LET(adapters, tables_in(root, "adapter", keys));
  SOFTHCA_LET(switches, tables_in(root, "switch", {"name", "ports"}));
  SOFTHCA_LET(cables, tables_in(root, "cable", {"from", "to"}));
  for (const toml::table* table : adapters) SOFTHCA_TRY(read_adapter(*table, wanted));
  Cabling cabling(wanted.description.adapters);
  Topology& topology = wanted.description.topology;
  for (const toml::table* table : switches) SOFTHCA_TRY(read_switch(*table, cabling, topology));
  for (const toml::table* table : cables) SOFTHCA_TRY(read_cable(*table, cabling, topology));
  // Hardware without cables says as much about the cabling as hardware with them.
  if (!adapters.empty() || !switches.empty()) {
    wanted.named.insert(wanted.named.end(), {find_option("switch"), find_option("cable")});
  }
  return {};
}

Outcome<> read_option(const toml::node& node, const Option& option, Wanted& wanted) {
  if (option.form == Option::Form::optional_value) {
    if (const auto* on = node.as_boolean()) {
      return on->get() ? at(node, wanted.set(option, "")) : Outcome<>{};
    }
    SOFTHCA_LET(list, joined_text_of(node, option.name, ","));
    return at(node, wanted.set(option, list));
  }
  const bool repeatable = option.form == Option::Form::repeatable;
  for (const toml::node* element : repeatable ? elements_of(&node) : std::vector{&node}) {
    SOFTHCA_LET(text, text_of(*element, option.name));
    SOFTHCA_TRY(at(*element, wanted.set(option, text)));
  }
  return {};
}

Outcome<Wanted> parse_text(std::string_view text) {
  SOFTHCA_TRY(check_text(text));
  const toml::parse_result parsed = toml::parse(text);
  if (!parsed) {
    return on_line(std::max(parsed.error().source().begin.line, 1U),
                   "bad TOML: " + printable(parsed.error().description()));
  }
  const toml::table& root = parsed.table();
  if (const toml::node* version = root.get("version");
      version != nullptr && text_of(*version, "version").value_or("") != format_version) {
    return on_line(line_of(*version),
                   std::string("this softhca reads only files of version ") + format_version);
  }
  const auto plain = plain_options();
  Keys keys{"version", "adapter", "switch", "cable"};
  for (const auto& [key, option] : plain) keys.emplace_back(key);
  SOFTHCA_TRY(check_keys(root, keys, ""));

  Wanted wanted;
  SOFTHCA_TRY(read_hardware(root, wanted));
  for (const auto& [key, option] : plain) {
    if (const toml::node* node = root.get(key)) SOFTHCA_TRY(read_option(*node, *option, wanted));
  }
  return wanted;
}

}  // namespace

Outcome<Wanted> parse_file(std::string_view text, std::string_view name) {
  auto wanted = parse_text(text);
  if (!wanted) return complain(printable(name) + ":" + wanted.error().text);
  return wanted;
}

Outcome<Wanted> read_configuration(const std::string& path) {
  SOFTHCA_LET(text, read_file(path, max_file_size));
  return parse_file(text, path);
}

}  // namespace softhca::config
