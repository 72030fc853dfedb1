#include "config/options.hpp"

#include <arpa/inet.h>
#include <pwd.h>

#include <algorithm>
#include <climits>

#include "base/text.hpp"
#include "config/adapter_option.hpp"
#include "config/files.hpp"
#include "config/hosts.hpp"
#include "config/strict_option.hpp"
#include "config/taps.hpp"
#include "model/catalog.hpp"

namespace softhca::config {
namespace {

using Form = Option::Form;

constexpr std::size_t max_saved_size = std::size_t{64} << 20;
constexpr const char* saved_name = "/description";

template <auto field>
Values show_text(const Description& description) {
  return description.*field ? Values{*(description.*field)} : Values{};
}

Outcome<> add_adapter(Description& description, std::string_view text) {
  SOFTHCA_LET(adapters, parse_adapters(text));
  std::size_t devices = adapters.size() * adapters.front().functions();
  for (const AdapterSpec& other : description.adapters) devices += other.functions();
  if (devices > model::max_adapters) {
    return complain("too many adapters; a fabric has at most " +
                    std::to_string(model::max_adapters) + ", virtual functions included");
  }
  description.adapters.insert(description.adapters.end(), adapters.begin(), adapters.end());
  return {};
}

Values show_adapters(const Description& description) {
  Values values;
  for (const AdapterSpec& adapter : description.adapters) values.push_back(option_text(adapter));
  return values;
}

Outcome<> set_host_count(Description& description, std::string_view text) {
  SOFTHCA_LET(count, parse_number("the number of hosts", text, 1, max_hosts));
  description.host_count = static_cast<std::uint32_t>(count);
  return {};
}

Values show_host_count(const Description& description) {
  return description.host_count != 0 ? Values{std::to_string(description.host_count)} : Values{};
}

/// Lines with its name, its number, and each of its adapters.
Outcome<> add_named_host(Description& description, std::string_view text) {
  const std::vector<std::string_view> lines = split(text, '\n');
  SOFTHCA_LET(name, parse_host_name(lines.front()));
  SOFTHCA_LET(number, parse_number("a host", lines.size() > 1 ? lines[1] : "", 0, max_hosts));
  Description own;
  for (const std::string_view line : std::span(lines).subspan(2))
    SOFTHCA_TRY(add_adapter(own, line));
  return add_host(description, {name, static_cast<HostNumber>(number), own.adapters});
}

Values show_named_hosts(const Description& description) {
  Values values;
  for (const HostSpec& host : description.named_hosts) {
    std::string& text = values.emplace_back(host.name + "\n" + std::to_string(raw(host.number)));
    for (const AdapterSpec& adapter : host.adapters) text += "\n" + option_text(adapter);
  }
  return values;
}

/// "NAME:NUMBER".
Outcome<CableEnd> parse_end(std::string_view text) {
  const std::size_t colon = text.rfind(':');
  SOFTHCA_LET(port, parse_number("a port", text.substr(colon + 1), 1, max_switch_ports));
  return CableEnd{std::string(text.substr(0, colon)), static_cast<PortNumber>(port)};
}

std::string show_end(const CableEnd& end) { return end.node + ":" + std::to_string(end.port); }

Outcome<> add_switch(Description& description, std::string_view text) {
  SOFTHCA_LET(last_port, parse_end(text));
  description.topology.switches.push_back({last_port.node, last_port.port});
  return {};
}

Values show_switches(const Description& description) {
  Values values;
  for (const SwitchSpec& one : description.topology.switches) {
    values.push_back(show_end({one.name, one.ports}));
  }
  return values;
}

Outcome<> add_cable(Description& description, std::string_view text) {
  const std::vector<std::string_view> ends = split(text, '\n');
  SOFTHCA_LET(from, parse_end(ends.front()));
  SOFTHCA_LET(to, parse_end(ends.back()));
  description.topology.cables.push_back({from, to});
  return {};
}

Values show_cables(const Description& description) {
  Values values;
  for (const Cable& cable : description.topology.cables) {
    values.push_back(show_end(cable.from) + "\n" + show_end(cable.to));
  }
  return values;
}

Outcome<> set_subnet_manager(Description& description, std::string_view text) {
  const std::string choice = lowercase(text);
  if (choice != "builtin" && choice != "none") {
    return complain("the subnet manager is 'builtin' or 'none', not " + in_quotes(text));
  }
  description.topology.subnet_manager =
      choice == "none" ? SubnetManager::none : SubnetManager::builtin;
  return {};
}

Values show_subnet_manager(const Description& description) {
  return description.topology.subnet_manager == SubnetManager::none ? Values{"none"} : Values{};
}

Outcome<> set_listen(Description& description, std::string_view text) {
  const int family = text.find(':') == text.npos ? AF_INET : AF_INET6;
  std::array<char, INET6_ADDRSTRLEN> usual{};
  if (in6_addr address{}; !text.empty()) {
    if (::inet_pton(family, std::string(text).c_str(), &address) != 1) {
      return complain("cannot listen on " + in_quotes(text) + ": it is no IPv4 or IPv6 address");
    }
    ::inet_ntop(family, &address, usual.data(), usual.size());
  }
  description.listen = usual.data();
  return {};
}

Outcome<> set_capture(Description& description, std::string_view path) {
  if (path.empty()) return complain("the capture file needs a name");
  SOFTHCA_LET(absolute, absolute_path(path));
  description.capture = absolute;
  return {};
}

Outcome<> add_fault(Description& description, std::string_view text) {
  SOFTHCA_TRY(check_fault_grammar(text));
  description.faults.emplace_back(text);
  return {};
}

Outcome<> set_seed(Description& description, std::string_view text) {
  SOFTHCA_LET(seed, parse_number("the seed", text, 0, UINT64_MAX));
  description.seed = seed;
  return {};
}

Values show_seed(const Description& description) {
  return description.seed ? Values{std::to_string(*description.seed)} : Values{};
}

Outcome<> set_strict(Description& description, std::string_view text) {
  SOFTHCA_LET(checks, parse_checks(text));
  description.strict = option_text(checks);
  return {};
}

Outcome<> allow_user(Description& description, std::string_view text) {
  auto uid = parse_number("a uid", text, 0, UINT32_MAX - 1);
  if (!uid) {
    const passwd* user = ::getpwnam(std::string(text).c_str());
    if (user == nullptr) return complain("there is no user " + in_quotes(text));
    uid = user->pw_uid;
  }
  description.allowed_users.push_back(static_cast<std::uint32_t>(*uid));
  return {};
}

Values show_allowed_users(const Description& description) {
  Values values;
  for (const std::uint32_t uid : description.allowed_users) values.push_back(std::to_string(uid));
  return values;
}

constexpr std::array table{
    Option{"adapter", Form::repeatable, "MODEL[,KEY=VALUE...]",
           "Add an adapter; repeatable. Keys: ports=ib+eth, count=N, vfs=N, totalvfs=N, "
           "netdev=INTERFACE, devx=off",
           add_adapter, show_adapters},
    Option{"hosts", Form::one_value, "N", "Make N hosts, host1 to hostN, each with those adapters",
           set_host_count, show_host_count},
    Option{"host", Form::repeatable, "", "", add_named_host, show_named_hosts},
    Option{"switch", Form::repeatable, "", "", add_switch, show_switches},
    Option{"cable", Form::repeatable, "", "", add_cable, show_cables},
    Option{"subnet-manager", Form::one_value, "builtin|none",
           "none: InfiniBand ports wait for opensm", set_subnet_manager, show_subnet_manager},
    Option{"listen", Form::optional_value, "[ADDRESS]",
           "Speak RoCEv2 with other machines, on UDP port 4791", set_listen,
           show_text<&Description::listen>},
    Option{"capture", Form::one_value, "FILE", "Write all packets to a pcapng file", set_capture,
           show_text<&Description::capture>},
    Option{"fault", Form::repeatable, "SPEC", "Inject a fault, such as drop=2%; repeatable",
           add_fault, [](const Description& description) { return description.faults; }},
    Option{"seed", Form::one_value, "N", "The seed of all that is left to chance", set_seed,
           show_seed},
    Option{"strict", Form::optional_value, "[no-CHECK,...]",
           "Find the mistakes that a kind adapter hides", set_strict,
           show_text<&Description::strict>},
    Option{"allow-user", Form::repeatable, "USER",
           "Let in programs that change to this user, who can then reach every member's memory",
           allow_user, show_allowed_users},
};

std::string in_words(const Option& option, const Values& values) {
  constexpr std::size_t most_shown = 4;
  const std::string name(option.name);
  if (option.help.empty()) return "with other " + name + (name.ends_with("h") ? "es" : "s");
  if (values.empty()) return "without --" + name;
  std::string text = "with";
  for (const std::string& value : std::span(values).first(std::min(values.size(), most_shown))) {
    text += " --" + name + (value.empty() ? "" : " ") + printable(value);
  }
  if (values.size() <= most_shown) return text;
  return text + " and " + std::to_string(values.size() - most_shown) + " more";
}

}  // namespace

std::span<const Option> options() { return table; }

const Option* find_option(std::string_view name) {
  const auto* found = std::ranges::find(table, name, &Option::name);
  return found != table.end() ? found : nullptr;
}

Outcome<> Wanted::set(const Option& option, std::string_view value) {
  if (value.find('\0') != value.npos) return complain(in_quotes(value) + " holds a null character");
  if (std::ranges::count(named, &option) == 0) named.push_back(&option);
  return option.set(description, value);
}

void Wanted::finish() {
  if (!description.adapters.empty()) return;
  // Not one adapter with both ports: UCX takes the ports of one PCI function for one network, and
  // many programs look only at port 1.
  for (const char* ports : {",ports=ib", ",ports=eth"}) {
    description.adapters.push_back(*parse_adapter(std::string(model::names().front()) + ports));
  }
}

std::optional<std::string> contradiction(const Wanted& wanted, const Description& running) {
  for (const Option* option : wanted.named) {
    const Values values = option->show(running);
    if (values != option->show(wanted.description)) return in_words(*option, values);
  }
  return std::nullopt;
}

bool is_reusable(const Description& description) {
  return !description.has_hosts() && !description.capture && description.faults.empty() &&
         !description.seed && !description.strict &&
         description.topology.subnet_manager == SubnetManager::builtin;
}

Outcome<> save(const Description& description, const std::string& directory) {
  std::string text;
  for (const Option& option : table) {
    for (const std::string& value : option.show(description)) {
      text.append(option.name).append("=").append(value).push_back('\0');
    }
  }
  return write_file(directory + saved_name, text);
}

Outcome<Description> load(const std::string& directory) {
  SOFTHCA_LET(text, read_file(directory + saved_name, max_saved_size));
  Description description;
  for (const std::string_view setting : split(text, '\0')) {
    if (setting.empty()) continue;
    const std::size_t equals = setting.find('=');
    const Option* option = find_option(setting.substr(0, equals));
    if (option == nullptr) return complain("unknown setting " + in_quotes(setting));
    SOFTHCA_TRY(option->set(description, setting.substr(equals + 1)));
  }
  return description;
}

}  // namespace softhca::config
