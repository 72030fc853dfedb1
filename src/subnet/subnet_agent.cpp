#include "subnet/subnet_agent.hpp"

#include "base/big_endian.hpp"
#include "subnet/node_attributes.hpp"
#include "wire/mad_classes.hpp"

namespace softhca::subnet {
namespace {

using fabric::SubnetPort;
using wire::MadMethod;
using wire::SmpAttribute;
using wire::SmpData;

/// A trap goes again after this, then after twice as long, and so on.
constexpr Duration first_trap_interval = std::chrono::milliseconds(200);
constexpr int most_trap_sends = 8;

enum class Trust : std::uint8_t { full, all_but_the_key, none };

Trust check_key(SubnetPort& port, std::uint64_t key, MadMethod method, Instant now) {
  wire::PortInfo& info = port.info;
  if (now >= port.key_lease_ends) {
    info.key_protection = 0;
    port.key_lease_ends = never;
  }
  if (info.management_key == 0 || key == info.management_key) {
    port.key_lease_ends = never;
    return Trust::full;
  }
  if (method == MadMethod::get && info.key_protection < 2) {
    return info.key_protection == 0 ? Trust::full : Trust::all_but_the_key;
  }
  if (info.key_violations != UINT16_MAX) ++info.key_violations;
  if (info.key_lease_seconds != 0 && port.key_lease_ends == never) {
    port.key_lease_ends = now + std::chrono::seconds(info.key_lease_seconds);
  }
  return Trust::none;
}

}  // namespace

wire::ManagerInfo builtin_manager_info(fabric::Subnet& subnet, const SubnetPort& end_port,
                                       Instant now) {
  constexpr std::uint8_t highest_priority = 15;
  return {
      .guid = subnet.guid_of(end_port),
      // The one that opensm has by default. It ignores a manager with another.
      .key = 1,
      // A manager that stands by takes over when this stops rising.
      .activity = static_cast<std::uint32_t>(now.time_since_epoch() / std::chrono::milliseconds(1)),
      .priority = highest_priority,
      .state = wire::ManagerInfo::master};
}

SubnetAgent::SubnetAgent(fabric::Subnet& subnet, MadForwarder& forwarder)
    : subnet_(subnet), forwarder_(forwarder) {
  if (subnet.manages_itself()) return;
  subnet.on_trap = [this](PortAddress end_port, wire::Trap trap) {
    traps_[{end_port, trap}] = {.transaction = ++last_transaction_};
  };
}

bool SubnetAgent::receive(const MadAddress& back, wire::Mad smp, Instant now) {
  const wire::MadHeader header = wire::header_of(smp);
  if (header.method == MadMethod::trap_repress) {
    return std::erase_if(traps_, [&](const auto& entry) {
             return entry.second.transaction == header.transaction;
           }) != 0;
  }
  SubnetPort* port = subnet_.find(back.local.end_port());
  const AttributeName name{back.local, SmpAttribute{header.attribute}, header.modifier};
  const bool for_manager = name.attribute == SmpAttribute::manager_info;
  if ((header.method != MadMethod::get && header.method != MadMethod::set) || port == nullptr ||
      (for_manager && !subnet_.hosts_manager(*port))) {
    return false;
  }
  const Trust trust =
      check_key(*port, load<Be64>(&smp[wire::DirectedRoute::key]).get(), header.method, now);
  if (trust == Trust::none) return true;

  const auto data = std::span(smp).subspan(wire::smp_data_offset, sizeof(SmpData));
  std::uint16_t status = 0;
  if (header.class_version != 1) {
    status = wire::mad_status_bad_version;
  } else if (for_manager) {
    wire::pack_into(data, builtin_manager_info(subnet_, *port, now));
  } else {
    if (header.method == MadMethod::set) {
      const OrStatus<> set = set_attribute(subnet_, name, load<SmpData>(data.data()));
      if (!set) status = set.error();
    }
    // Even a Set that has failed shows how things stand.
    const OrStatus<SmpData> value = get_attribute(subnet_, name);
    if (!value) status = value.error();
    store(data.data(), value.value_or(SmpData{}));
    if (trust != Trust::full && name.attribute == SmpAttribute::port_info)
      store(data.data(), Be64(0));
  }
  wire::turn_round(smp, status);
  (void)forwarder_.send(back, smp);
  return true;
}

void SubnetAgent::send_trap(PortAddress end_port, wire::Trap trap, std::uint64_t transaction) {
  const wire::PortInfo& info = subnet_.port(end_port).info;
  wire::Mad smp{};
  wire::set_header(smp, {.management_class = wire::MadClass::lid_routed,
                         .class_version = 1,
                         .method = MadMethod::trap,
                         .transaction = transaction,
                         .attribute = raw(SmpAttribute::notice)});
  wire::pack_into(
      std::span(smp).subspan(wire::smp_data_offset),
      wire::Notice{trap, subnet_.node(end_port).info.type, info.lid, info.capabilities});
  (void)forwarder_.send({.local = end_port,
                         .address = {.port = end_port.port,
                                     .lid = info.manager_lid,
                                     .service_level = info.manager_level}},
                        smp);
}

Instant SubnetAgent::step(Instant now) {
  std::erase_if(traps_, [&](const auto& entry) {
    return entry.second.times_sent == most_trap_sends ||
           subnet_.port(entry.first.first).info.manager_lid == Lid{};
  });
  Instant next = never;
  for (auto& [source, pending] : traps_) {
    if (pending.due <= now) {
      send_trap(source.first, source.second, pending.transaction);
      pending.due = now + first_trap_interval * (1 << pending.times_sent++);
    }
    next = std::min(next, pending.due);
  }
  return next;
}

}  // namespace softhca::subnet
