#include "subnet/alias_registrar.hpp"

#include <algorithm>

#include "base/big_endian.hpp"
#include "fabric/routing.hpp"
#include "subnet/node_attributes.hpp"
#include "wire/administration.hpp"

namespace softhca::subnet {
namespace {

/// opensm makes a port active before its administrator answers anything.
constexpr RetryPolicy alias_retry_policy{std::chrono::milliseconds(100), 300};

// A GUIDInfoRecord: the LID, the block's number, two reserved fields and the block.
constexpr std::size_t alias_block_offset = 2, alias_table_offset = 8;
constexpr std::uint64_t names_lid_and_block = 0b11, names_first_alias = 1U << 4;

}  // namespace

void AliasRegistrar::step(Instant now) {
  const std::uint32_t topology = subnet_.shared().state().topology.load();
  if (subnet_.manages_itself() || std::exchange(seen_topology_, topology) == topology) return;
  for (const fabric::SubnetPort* port : subnet_.end_ports()) {
    if (port->info.guids > 1) update(*port, told_[port->address], now);
  }
}

void AliasRegistrar::update(const fabric::SubnetPort& port, Told& told, Instant now) {
  // A manager forgets a port that has gone down.
  if (!port.host->up()) return told.guids.clear();
  const Term term{port.info.manager_lid, port.info.lid, port.host->reregistrations()};
  std::vector<Guid> guids = subnet_.guids_of(port);
  guids.front() = {};
  guids.resize((guids.size() + guids_per_block - 1) / guids_per_block * guids_per_block);
  if (std::exchange(told.term, term) != term) told.guids.clear();
  if (told.guids == guids) return;

  // What has not been answered yet is out of date.
  if (told.client) clients_.remove(*std::exchange(told.client, std::nullopt));
  const Result<ClientId> client = clients_.add({.port = port.address}, [](const Delivery&) {});
  if (!client) return;
  told.client = *client;
  std::vector<Guid> gone = std::exchange(told.guids, guids);
  gone.resize(guids.size());
  for (std::size_t index = 0; index < guids.size(); ++index) {
    if (guids[index] != Guid{}) gone[index] = {};
  }
  for (std::size_t block = 0; block * guids_per_block < guids.size(); ++block) {
    send(port, *client, wire::MadMethod::remove, block, gone, now);
    send(port, *client, wire::MadMethod::set, block, guids, now);
  }
}

void AliasRegistrar::send(const fabric::SubnetPort& port, ClientId client, wire::MadMethod method,
                          std::size_t block, std::span<const Guid> guids, Instant now) {
  wire::Mad mad{};
  std::byte* record = &mad[wire::record_offset];
  store(record, Be16(raw(port.info.lid)));
  record[alias_block_offset] = static_cast<std::byte>(block);
  std::uint64_t components = 0;
  for (std::size_t i = 0; i < guids_per_block; ++i) {
    const Guid guid = guids[block * guids_per_block + i];
    store(record + alias_table_offset + i * sizeof guid, Be64(raw(guid)));
    if (guid != Guid{}) components |= names_first_alias << i;
  }
  if (components == 0) return;
  wire::set_header(mad, {.management_class = wire::MadClass::administration,
                         .class_version = wire::administration_version,
                         .method = method,
                         .transaction = ++last_transaction_,
                         .attribute = raw(wire::RecordKind::guids)});
  wire::set_administration_header(mad, {.components = components | names_lid_and_block});

  const std::span<const Pkey> pkeys = port.host->pkeys();
  const auto in_default = std::ranges::find_if(
      pkeys, [](Pkey pkey) { return fabric::partitions_match(pkey, default_pkey); });
  if (in_default == pkeys.end()) return;
  (void)clients_.send(client,
                      {.address = {.lid = port.info.manager_lid},
                       .pkey_index = static_cast<std::uint16_t>(in_default - pkeys.begin()),
                       .qp = wire::gsi_qpn},
                      to_bytes(mad), alias_retry_policy, now);
}

}  // namespace softhca::subnet
