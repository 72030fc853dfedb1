// The subnet's agents and its administrator, asked by a MAD client on the virtual clock.
#include "subnet/subnet_services.hpp"
#include "base/big_endian.hpp"
#include "simulation/testbed.hpp"

namespace softhca::subnet::subnet_services_test {
namespace {

using namespace testbed;
using wire::MadClass;
using wire::MadMethod;
using wire::MemberRecord;
using wire::PortState;
using wire::RecordKind;
using wire::SmpAttribute;

constexpr Lid second_lid{2}, switch_lid{3};

/// A tool on the first of two adapters.
class Services : public testing::Test {
 protected:
  explicit Services(SubnetManager manager = SubnetManager::builtin)
      : bed({.adapters = {2, {"mlx4", {LinkLayer::infiniband}}},
             .topology = {.subnet_manager = manager}}) {}

  ClientId add(Registration registration) {
    registration.port = PortAddress::of_adapter(0, 1);
    return must(services.clients().add(
        registration, [this](Delivery news) { heard.push_back(std::move(news)); }));
  }

  void run_for(Duration time) {
    const Instant end = bed.fabric.now() + time;
    for (;;) {
      bed.fabric.run_until_idle();
      const Instant next = services.step(bed.fabric.now());
      bed.fabric.advance(std::min(next, end) - bed.fabric.now());
      if (next > end) return;
    }
  }

  Delivery ask(ClientId client, const MadAddress& to, const wire::Mad& mad) {
    heard.clear();
    must(services.clients().send(client, to, to_bytes(mad), {1ms}, bed.fabric.now()));
    run_for(2ms);
    return heard.at(0);
  }

  /// By directed route to the second adapter, or with `path` of one hop to the switch.
  Delivery smp(MadMethod method, SmpAttribute attribute, auto data, std::uint64_t key = 0,
               std::vector<std::uint8_t> path = {1, 2}) {
    wire::Mad mad{};
    wire::set_header(mad, {.management_class = MadClass::directed,
                           .class_version = 1,
                           .method = method,
                           .class_specific = static_cast<std::uint16_t>(path.size()),
                           .attribute = raw(attribute)});
    store(&mad[wire::DirectedRoute::key], Be64(key));
    store(&mad[wire::DirectedRoute::source_lid], UINT32_MAX);
    wire::pack_into(std::span(mad).subspan(wire::smp_data_offset), data);
    std::ranges::copy(std::as_bytes(std::span(path)), &mad[wire::DirectedRoute::initial_path + 1]);
    return ask(on_qp0, {.address = {.lid = permissive_lid}}, mad);
  }

  Delivery set_port(const wire::PortInfo& info, std::uint64_t key = 0) {
    return smp(MadMethod::set, SmpAttribute::port_info, info, key);
  }

  Delivery administer(MadMethod method, RecordKind kind, std::uint64_t components, auto record) {
    wire::Mad mad{};
    wire::set_header(mad, {.management_class = MadClass::administration,
                           .class_version = wire::administration_version,
                           .method = method,
                           .attribute = raw(kind)});
    wire::set_administration_header(mad, {.components = components});
    wire::pack_into(std::span(mad).subspan(wire::record_offset), record);
    return ask(on_qp1, {.address = {.lid = switch_lid}, .qp = wire::gsi_qpn}, mad);
  }

  static int status_of(const Delivery& answer) {
    return wire::header_of(load_prefix<wire::Mad>(answer.message)).status & ~wire::returning_bit;
  }
  template <class Format>
  static Format content_of(const Delivery& answer, std::size_t offset = wire::smp_data_offset) {
    return wire::unpack_from<Format>(ByteView(answer.message).subspan(offset));
  }

  Testbed bed;
  std::unique_ptr<MadLayer> mads = must(MadLayer::open(bed.fabric));
  SubnetServices services{bed.fabric.state().core(), *mads};
  std::vector<Delivery> heard;
  ClientId on_qp0 = add({.on_qp0 = true});
  ClientId on_qp1 = add({.whole_messages = true});
};

class Unmanaged : public Services {
 protected:
  Unmanaged() : Services(SubnetManager::none) {}
};

TEST_F(Unmanaged, APortGoesFromInitThroughArmedToActiveAndFromDownBackToInit) {
  const auto go_to = [&](PortState state) {
    const Delivery answer = set_port({.gid_prefix = wire::link_local_prefix,
                                      .lid = Lid{7},
                                      .state = state,
                                      .physical_state = {}});
    return std::pair(status_of(answer), content_of<wire::PortInfo>(answer).state);
  };
  EXPECT_EQ(go_to(PortState::active), std::pair(0x1c, PortState::init));
  EXPECT_EQ(bed.b.port().lid(), Lid{}) << "a Set that fails changes nothing";
  EXPECT_EQ(go_to(PortState::armed), std::pair(0, PortState::armed));
  EXPECT_EQ(bed.b.events(), (Events{{.type = EventType::lid_change, .port = 1}}));
  EXPECT_EQ(go_to(PortState::active), std::pair(0, PortState::active));
  EXPECT_EQ(bed.b.events(), (Events{{.type = EventType::port_active, .port = 1}}));
  EXPECT_EQ(go_to(PortState::down), std::pair(0, PortState::init));
  EXPECT_EQ(bed.b.events(), (Events{{.type = EventType::port_error, .port = 1}}));
}

TEST_F(Unmanaged, AnMKeyKeepsStrangersOutUntilItsLeaseEnds) {
  const wire::PortInfo guarded{.management_key = 0x5ec2e7,
                               .key_lease_seconds = 5,
                               .state = {},
                               .physical_state = {},
                               .key_protection = 2};
  const auto get = [&](std::uint64_t key) {
    return smp(MadMethod::get, SmpAttribute::port_info, wire::PortInfo{}, key);
  };
  EXPECT_EQ(status_of(set_port(guarded)), 0);
  EXPECT_TRUE(set_port(guarded, 1).timed_out);
  EXPECT_EQ(content_of<wire::PortInfo>(get(guarded.management_key)).key_violations, 1);
  EXPECT_TRUE(get(0).timed_out);
  run_for(5s);
  EXPECT_EQ(content_of<wire::PortInfo>(get(0)).management_key, guarded.management_key);
}

TEST_F(Unmanaged, ASwitchRepeatsItsTrapUntilItIsRepressed) {
  fabric::Subnet& subnet = services.core().subnet();
  const wire::PortInfo own{.lid = Lid{1}, .manager_lid = Lid{1}, .state = {}, .physical_state = {}};
  wire::PortInfo of_switch = own;
  of_switch.lid = switch_lid;
  smp(MadMethod::set, SmpAttribute::port_info, own, 0, {});
  smp(MadMethod::set, SmpAttribute::port_info, of_switch, 0, {1});
  subnet.reroute([&] {
    subnet.shared().state().switches[0].top = switch_lid;
    subnet.shared().state().switches[0].set_row(Lid{1}, 1);
    subnet.shared().state().switches[0].set_row(switch_lid, 0);
  });
  const ClientId manager = add({.on_qp0 = true,
                                .management_class = MadClass::lid_routed,
                                .class_version = 1,
                                .methods = 1U << raw(MadMethod::trap)});
  heard.clear();
  bed.b.port().set_up(false);
  run_for(500ms);
  ASSERT_EQ(heard.size(), 2U);
  auto trap = load_prefix<wire::Mad>(heard[1].message);
  EXPECT_EQ(load<Be16>(&trap[wire::smp_data_offset + 4]).get(), 128);
  wire::MadHeader header = wire::header_of(trap);
  header.method = MadMethod::trap_repress;
  wire::set_header(trap, header);
  must(
      services.clients().send(manager, heard[1].mad_address, to_bytes(trap), {}, bed.fabric.now()));
  run_for(1min);
  EXPECT_EQ(heard.size(), 2U);
}

TEST_F(Services, AGroupNeedsItsComponentsToBeginAndEndsWithItsLastMember) {
  constexpr std::uint64_t membership =
      MemberRecord::has_group | MemberRecord::has_port | MemberRecord::has_join_state;
  constexpr std::uint64_t creation = membership | MemberRecord::to_create;
  const MemberRecord first{.group = {{0xff, 0x12, 1}},
                           .port = bed.a.port().gids()[0].gid,
                           .qkey = Qkey{5},
                           .pkey = default_pkey,
                           .join_state = 1};
  MemberRecord second = first;
  second.port = bed.b.port().gids()[0].gid;
  second.qkey = Qkey{6};
  const auto change = [&](MadMethod method, std::uint64_t components, const MemberRecord& record) {
    return administer(method, RecordKind::member, components, record);
  };
  EXPECT_EQ(status_of(change(MadMethod::set, membership, first)), 0x600);
  const auto group =
      content_of<MemberRecord>(change(MadMethod::set, creation, first), wire::record_offset);
  EXPECT_EQ(group.lid, Lid{0xc001});
  EXPECT_EQ(status_of(change(MadMethod::set, creation, second)), 0x200) << "another Q_Key";
  EXPECT_EQ(status_of(change(MadMethod::set, membership, second)), 0);
  const adapter::SwitchRecord& tables = services.core().fabric().state().switches[0];
  EXPECT_EQ(tables.multicast[1][0], 0b110);
  EXPECT_EQ(status_of(change(MadMethod::remove, membership, first)), 0);
  EXPECT_EQ(status_of(change(MadMethod::remove, membership, first)), 0x200);
  EXPECT_EQ(status_of(change(MadMethod::remove, membership, second)), 0);
  EXPECT_EQ(status_of(change(MadMethod::get, MemberRecord::has_group, first)), 0x300);
  EXPECT_EQ(tables.multicast[1][0], 0);
}

TEST_F(Services, AServiceRecordLastsAsLongAsItsLease) {
  using wire::ServiceRecord;
  const ServiceRecord service{.id = 42,
                              .port = bed.b.port().gids()[0].gid,
                              .pkey = default_pkey,
                              .lease_seconds = 10,
                              .name = {std::byte{'x'}}};
  EXPECT_EQ(status_of(administer(MadMethod::set, RecordKind::service,
                                 ServiceRecord::has_identity | ServiceRecord::has_lease, service)),
            0);
  const auto look_up = [&] {
    return administer(MadMethod::get, RecordKind::service, 1, ServiceRecord{.id = 42});
  };
  EXPECT_EQ(content_of<ServiceRecord>(look_up(), wire::record_offset).name, service.name);
  run_for(10s);
  EXPECT_EQ(status_of(look_up()), 0x300);
}

TEST_F(Services, APathObeysItsSelectorsAndThePartitions) {
  using wire::PathQuery;
  const auto path = [&](std::uint64_t components, PathQuery query) {
    query.source_lid = Lid{1};
    query.destination_lid = second_lid;
    return administer(MadMethod::get, RecordKind::path,
                      PathQuery::has_source_lid | PathQuery::has_destination_lid | components,
                      query);
  };
  const auto slower = content_of<PathQuery>(path(PathQuery::has_mtu | PathQuery::has_rate,
                                                 {.mtu = {wire::Selected::Selector::below, 4},
                                                  .rate = {wire::Selected::Selector::below, 7}}),
                                            wire::record_offset);
  EXPECT_EQ(std::pair(+slower.mtu.value, +slower.rate.value), std::pair(3, 4))
      << "1024 bytes, 30 Gb/s";

  must(bed.a.port().set_pkey(1, Pkey{0x0009}));
  must(bed.b.port().set_pkey(1, Pkey{0x0009}));
  EXPECT_EQ(status_of(path(PathQuery::has_pkey, {.pkey = Pkey{0x8009}})), 0x300)
      << "both are limited";
  must(bed.b.port().set_pkey(1, Pkey{0x8009}));
  EXPECT_EQ(status_of(path(PathQuery::has_pkey, {.pkey = Pkey{0x8009}})), 0);
  EXPECT_EQ(status_of(administer(MadMethod::get, RecordKind::node, 0, PathQuery{})), 0x400);
}

}  // namespace
}  // namespace softhca::subnet::subnet_services_test
