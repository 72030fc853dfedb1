#include "config/hosts.hpp"

#include <arpa/inet.h>

#include <algorithm>
#include <set>

#include "base/text.hpp"
#include "config/cabling.hpp"
#include "model/catalog.hpp"

namespace softhca::config {
namespace {

/// The file's own checks have not seen what the command line adds.
Outcome<> check_cables(const Description& description) {
  Cabling cabling(adapters_of(description));
  for (const SwitchSpec& one : description.topology.switches) {
    SOFTHCA_TRY(cabling.add_switch(one.name, one.ports));
  }
  for (const Cable& cable : description.topology.cables) {
    for (const CableEnd& end : {cable.from, cable.to}) {
      const std::string text = end.node + ":" + std::to_string(end.port);
      if (cabling.plug(text, 0)) continue;
      return complain("no host has the InfiniBand port " + in_quotes(text) +
                      ", at which a cable ends; a host's port is written HOST/DEVICE:PORT");
    }
  }
  return {};
}

}  // namespace

Outcome<std::string> parse_host_name(std::string_view text) {
  const std::string name = lowercase(text);
  const auto is_letter = [](char c) { return c >= 'a' && c <= 'z'; };
  const auto allowed = [&](char c) { return is_letter(c) || (c >= '0' && c <= '9') || c == '-'; };
  if (name.empty() || name.size() > max_host_name || !is_letter(name.front()) ||
      name.ends_with('-') || !std::ranges::all_of(name, allowed)) {
    return complain("bad host name " + in_quotes(text) + ": use 1 to " +
                    std::to_string(max_host_name) +
                    " letters, digits and '-'; start with a letter, and do not end with '-'");
  }
  if (name == "localhost" || name == "network") {
    return complain("a host cannot be called " + in_quotes(name) + ", which has another meaning");
  }
  return name;
}

Outcome<HostNumber> parse_host_address(std::string_view text) {
  std::array<std::uint8_t, 4> bytes{};
  if (text.find('\0') != text.npos ||
      ::inet_pton(AF_INET, std::string(text).c_str(), bytes.data()) != 1 ||
      !std::equal(isolated_prefix.begin(), isolated_prefix.end(), bytes.begin()) ||
      bytes.back() == 0 || bytes.back() > max_hosts) {
    return complain("bad host address " + in_quotes(text) + ": use one from " +
                    address_text(isolated_prefix, HostNumber{1}) + " to " +
                    address_text(isolated_prefix, HostNumber{max_hosts}));
  }
  return HostNumber{bytes.back()};
}

std::string address_text(const HostPrefix& prefix, HostNumber host) {
  std::string text;
  for (const std::uint8_t byte : prefix) text += std::to_string(byte) + ".";
  return text + std::to_string(raw(host));
}

Outcome<> add_host(Description& description, HostSpec host) {
  for (const HostSpec& other : description.named_hosts) {
    if (other.name == host.name) return complain("there is already a host " + in_quotes(host.name));
    if (other.number == host.number && host.number != HostNumber{}) {
      return complain(other.name + " already has the address " +
                      address_text(isolated_prefix, host.number));
    }
  }
  if (description.named_hosts.size() == max_hosts) {
    return complain("too many hosts; a fabric has at most " + std::to_string(max_hosts));
  }
  description.named_hosts.push_back(std::move(host));
  return {};
}

std::vector<HostSpec> hosts_of(const Description& description) {
  std::vector<HostSpec> hosts = description.named_hosts;
  while (description.named_hosts.empty() && hosts.size() < description.host_count) {
    hosts.push_back({"host" + std::to_string(hosts.size() + 1)});
  }
  std::set<HostNumber> taken{HostNumber{}};
  for (const HostSpec& host : hosts) taken.insert(host.number);
  std::uint8_t next = 0;
  for (HostSpec& host : hosts) {
    while (host.number == HostNumber{} && !taken.insert(HostNumber{next}).second) ++next;
    if (host.number == HostNumber{}) host.number = HostNumber{next};
    if (host.adapters.empty()) host.adapters = description.adapters;
    for (AdapterSpec& adapter : host.adapters) adapter.host = host.name;
  }
  return hosts;
}

std::vector<AdapterSpec> adapters_of(const Description& description) {
  std::vector<AdapterSpec> adapters;
  for (const HostSpec& host : hosts_of(description)) {
    adapters.insert(adapters.end(), host.adapters.begin(), host.adapters.end());
  }
  return description.has_hosts() ? adapters : description.adapters;
}

DeviceSet devices_of_host(const Description& description, std::size_t host) {
  const std::vector<AdapterSpec> adapters = adapters_of(description);
  const std::vector<model::Function> functions = model::functions_of(adapters);
  DeviceSet devices;
  for (std::size_t index = 0; index < functions.size(); ++index) {
    if (functions[index].host != host) devices.remove(index);
  }
  return devices;
}

Outcome<std::uint32_t> find_host(const Description& description, std::string_view text) {
  const std::vector<HostSpec> hosts = hosts_of(description);
  if (hosts.empty()) {
    return complain("there is no host " + in_quotes(text) +
                    ": the fabric has no hosts; 'run --hosts N' makes some");
  }
  std::vector<std::string_view> names;
  for (const HostSpec& host : hosts) {
    if (host.name == lowercase(text) || text == address_text(isolated_prefix, host.number) ||
        text == address_text(loopback_prefix, host.number)) {
      return static_cast<std::uint32_t>(names.size());
    }
    names.emplace_back(host.name);
  }
  constexpr std::size_t most_listed = 8;
  return complain("there is no host " + in_quotes(text) + "; the hosts are " +
                  (names.size() <= most_listed ? list_of(names)
                                               : hosts.front().name + " to " + hosts.back().name));
}

Outcome<> check_hosts(const Description& description) {
  if (!description.has_hosts()) return {};
  if (description.host_count != 0 && !description.named_hosts.empty()) {
    return complain("give either a number of hosts or [[host]] tables, not both");
  }
  if (description.listen) return complain("a fabric with hosts cannot --listen to other machines");
  std::size_t devices = 0;
  for (const AdapterSpec& adapter : adapters_of(description)) {
    if (!adapter.netdev.empty()) {
      return complain("a host has one interface, so its adapters take no 'netdev'");
    }
    devices += adapter.functions();
  }
  if (devices > model::max_adapters) {
    return complain("the hosts would have " + std::to_string(devices) +
                    " devices, and a fabric has at most " + std::to_string(model::max_adapters) +
                    "; with one --adapter each has one");
  }
  return check_cables(description);
}

}  // namespace softhca::config
