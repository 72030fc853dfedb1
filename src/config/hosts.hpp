// A fabric's hosts: their names and addresses, and which adapters each has.
#pragma once

#include "base/complaint.hpp"
#include "base/device_set.hpp"
#include "config/description.hpp"

namespace softhca::config {

/// In lower case.
Outcome<std::string> parse_host_name(std::string_view text);
Outcome<HostNumber> parse_host_address(std::string_view text);
std::string address_text(const HostPrefix& prefix, HostNumber host);
/// Unless its name or its address is taken.
Outcome<> add_host(Description& description, HostSpec host);

/// Each with its address and its adapters. None if the fabric is just this machine.
std::vector<HostSpec> hosts_of(const Description& description);
/// All that the fabric has, host after host.
std::vector<AdapterSpec> adapters_of(const Description& description);
DeviceSet devices_of_host(const Description& description, std::size_t host);

/// The index of the host with this name or address.
Outcome<std::uint32_t> find_host(const Description& description, std::string_view text);

/// Whether the hosts go together with the rest.
Outcome<> check_hosts(const Description& description);

}  // namespace softhca::config
