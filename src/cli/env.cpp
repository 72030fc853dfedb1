#include "cli/env.hpp"

#include <unistd.h>

#include <algorithm>
#include <cstdio>
#include <map>

#include "abi/control/launching.hpp"
#include "abi/control/tree_layout.hpp"
#include "cli/client.hpp"
#include "cli/hosts.hpp"
#include "cli/inspection.hpp"
#include "cli/join.hpp"
#include "cli/shell_words.hpp"

namespace softhca::cli {
namespace {

using Variables = std::map<std::string, std::string>;

struct Format {
  std::string_view name;
  std::string_view before, between;
  /// Null if it has no quoting: the value is the rest of the line.
  std::string (*quote)(std::string_view);
};

constexpr std::array formats{
    Format{"sh", "export ", "=", quote_for_sh},
    Format{"fish", "set -gx ", " ", quote_for_fish},
    Format{"gdb", "set environment ", "=", nullptr},
    Format{"plain", "", "=", nullptr},
};

Variables environment() {
  Variables all;
  for (char** entry = environ; *entry != nullptr; ++entry) {
    const std::string_view text = *entry;
    const std::size_t equals = text.find('=');
    if (equals != text.npos) all.emplace(text.substr(0, equals), text.substr(equals + 1));
  }
  return all;
}

/// What has changed since `before`, and what another shell needs even if this one has it.
Variables needed_since(const Variables& before) {
  Variables now = environment();
  for (const char* name : {control::view_variable, control::no_access_variable}) {
    if (before.contains(name)) now.emplace(name, "");
  }
  std::erase_if(now, [&](const auto& variable) {
    const auto& [name, value] = variable;
    const auto old = before.find(name);
    return old != before.end() && old->second == value && name != "LD_PRELOAD" &&
           name != control::directory_variable && name != control::view_variable &&
           name != control::no_access_variable && name != control::owner_variable &&
           name != control::sticky_variable;
  });
  return now;
}

Outcome<std::string> text_of(const Variables& variables, const Format& format) {
  std::string text;
  for (const auto& [name, value] : variables) {
    if (format.quote == nullptr && printable(value) != value) {
      return complain(name + " is " + in_quotes(value) + ", which this format cannot hold");
    }
    text.append(format.before).append(name).append(format.between);
    text.append(format.quote != nullptr ? format.quote(value) : value).append("\n");
  }
  return text;
}

}  // namespace

int print_environment(const RunOptions& options, const std::string& format_name) {
  const auto* format = std::ranges::find(formats, format_name, &Format::name);
  if (format == formats.end()) {
    return fail({"the formats are sh, fish, gdb and plain, not " + in_quotes(format_name)},
                exit_usage);
  }
  const auto fabric = choose_fabric(options.fabric);
  if (!fabric) return fail(fabric.error(), exit_usage);
  if (options.wanted.description.has_hosts() ||
      running_description(*fabric).value_or(config::Description{}).has_hosts()) {
    return fail({"variables cannot put a program on a host; use 'softhca run --host NAME -- sh'"},
                exit_usage);
  }
  const Variables before = environment();
  const FabricChoice choice{.fabric = *fabric, .wanted = options.wanted, .until_down = true};
  if (const auto entered = enter_fabric(choice, options); !entered) return fail(entered.error());
  const auto text = text_of(needed_since(before), *format);
  return text ? exit_status_of(print(*text)) : fail(text.error());
}

}  // namespace softhca::cli
