#include "abi/uverbs/attributes.hpp"

#include <linux/if_ether.h>
#include <netinet/in.h>
#include <rdma/ib_user_ioctl_verbs.h>

#include "adapter/context.hpp"
#include "adapter/qp_transitions.hpp"
#include "base/big_endian.hpp"

namespace softhca::uverbs {
namespace {

Address destination_in(const ib_uverbs_qp_dest& in) {
  Address address{in.port_num, Lid{in.dlid}, in.sl, in.src_path_bits, in.static_rate};
  if (in.is_global != 0) {
    address.global = {load<Gid>(bytes_in(in.dgid).data()), in.flow_label & 0xfffff, in.sgid_index,
                      in.hop_limit, in.traffic_class};
  }
  return address;
}

ib_uverbs_qp_dest destination_for(const Address& address) {
  const GlobalRoute route = address.global.value_or(GlobalRoute{});
  ib_uverbs_qp_dest out{.flow_label = route.flow_label,
                        .dlid = raw(address.lid),
                        .sgid_index = route.source_gid_index,
                        .hop_limit = route.hop_limit,
                        .traffic_class = route.traffic_class,
                        .sl = address.service_level,
                        .src_path_bits = address.source_path_bits,
                        .static_rate = address.static_rate,
                        .is_global = address.global.has_value(),
                        .port_num = address.port};
  std::ranges::copy(route.destination.bytes, out.dgid);
  return out;
}

// Bits of ibv_odp_transport_cap_bits, which older kernel headers lack.
constexpr std::uint32_t paged_messages = 0b10'0011;
constexpr std::uint32_t paged_writes = 0b100;
constexpr std::uint32_t paged_reliable = 0b11'1111;
constexpr std::uint32_t paged_placement = 0b1100'0000;

/// Explicit and implicit regions; then RC, UC and UD.
ib_uverbs_odp_caps paging_capabilities(const adapter::Limits& limits) {
  if (!limits.on_demand_paging) return {};
  return {0b11,
          {paged_reliable | (limits.placement ? paged_placement : 0), paged_messages | paged_writes,
           paged_messages}};
}

enum class Specification : std::uint32_t {
  ethernet = 0x20,
  ipv4 = 0x30,
  ipv6 = 0x31,
  tcp = 0x40,
  udp = 0x41
};

void take(FlowFields& fields, const ib_uverbs_flow_eth_filter& in) {
  std::ranges::copy(in.dst_mac, fields.destination_mac.begin());
  std::ranges::copy(in.src_mac, fields.source_mac.begin());
  fields.ether_type = to_big_endian(in.ether_type);
  fields.vlan_tag = to_big_endian(in.vlan_tag);
}

/// The part of an IPv4 filter that the adapter can match.
struct Ipv4Filter {
  std::array<std::byte, 4> source, destination;
  std::uint8_t protocol, type_of_service, time_to_live;
};

void take(FlowFields& fields, const Ipv4Filter& in) {
  fields.source_ip = load<Be32>(in.source.data()).get();
  fields.destination_ip = load<Be32>(in.destination.data()).get();
  fields.ip_protocol |= in.protocol;
  fields.traffic_class = in.type_of_service;
  fields.hop_limit = in.time_to_live;
}

void take(FlowFields& fields, const ib_uverbs_flow_ipv6_filter& in) {
  std::ranges::copy(in.src_ip, fields.source_ipv6.bytes.begin());
  std::ranges::copy(in.dst_ip, fields.destination_ipv6.bytes.begin());
  fields.flow_label = to_big_endian(in.flow_label);
  fields.ip_protocol |= in.next_hdr;
  fields.traffic_class = in.traffic_class;
  fields.hop_limit = in.hop_limit;
}

void take(FlowFields& fields, const ib_uverbs_flow_tcp_udp_filter& in) {
  fields.source_port = to_big_endian(in.src_port);
  fields.destination_port = to_big_endian(in.dst_port);
}

/// A value and a mask of equal size, which may be longer than `Filter` if the rest is not masked.
template <class Filter>
Result<> take_filters(FlowRule& rule, ByteView filters) {
  const ByteView mask = filters.subspan(filters.size() / 2);
  const ByteView beyond = mask.subspan(std::min(mask.size(), sizeof(Filter)));
  if (std::ranges::any_of(beyond, [](std::byte bits) { return bits != std::byte{}; })) {
    return refuse(reasons::Unsupported{Quantity::flow_rule, filters.size()});
  }
  take(rule.value, load_prefix<Filter>(filters.first(filters.size() / 2)));
  take(rule.mask, load_prefix<Filter>(mask));
  return {};
}

Result<> take_specification(FlowRule& rule, Specification type, ByteView filters) {
  switch (type) {
    case Specification::ethernet: return take_filters<ib_uverbs_flow_eth_filter>(rule, filters);
    case Specification::ipv4: {
      const auto mask = load_prefix<Ipv4Filter>(filters.subspan(filters.size() / 2));
      rule.extended |= (mask.protocol | mask.type_of_service | mask.time_to_live) != 0;
      return take_filters<Ipv4Filter>(rule, filters);
    }
    case Specification::ipv6:
      rule.extended = true;
      return take_filters<ib_uverbs_flow_ipv6_filter>(rule, filters);
    case Specification::tcp:
    case Specification::udp:
      rule.value.ip_protocol = type == Specification::tcp ? IPPROTO_TCP : IPPROTO_UDP;
      rule.mask.ip_protocol = 0xff;
      return take_filters<ib_uverbs_flow_tcp_udp_filter>(rule, filters);
  }
  return refuse(reasons::Unsupported{Quantity::flow_rule, raw(type)});
}

/// What the management agents leave of a pool, so that a program can reach the limit it is told.
std::uint32_t left_for_programs(const adapter::Adapter& adapter, const adapter::NumberPool& pool,
                                ObjectKind kind) {
  std::size_t left = pool.size();
  for (const adapter::Context* context : adapter.contexts) {
    if (context->privileged()) left -= context->count(kind);
  }
  return static_cast<std::uint32_t>(left);
}

}  // namespace

Address address_in(const ib_uverbs_ah_attr& in) {
  Address address{in.port_num, Lid{in.dlid}, in.sl, in.src_path_bits, in.static_rate};
  if (in.is_global != 0) {
    address.global = {load<Gid>(bytes_in(in.grh.dgid).data()), in.grh.flow_label & 0xfffff,
                      in.grh.sgid_index, in.grh.hop_limit, in.grh.traffic_class};
  }
  return address;
}

Result<QpChange> change_in(const ib_uverbs_modify_qp& in) {
  namespace bit = adapter::attribute;
  if (in.attr_mask >= 2 * bit::destination) {
    return refuse(reasons::Unsupported{Quantity::attribute_mask, in.attr_mask});
  }
  if ((in.attr_mask & bit::capacity) != 0) {
    return refuse(reasons::InvalidValue{Quantity::attribute_mask, bit::capacity});
  }
  if ((in.attr_mask & bit::alternate_path) != 0 && in.alt_port_num != in.alt_dest.port_num) {
    return refuse(reasons::PortsDiffer{in.alt_dest.port_num, in.alt_port_num});
  }
  const auto given = [&]<class Value>(std::uint32_t mask, Value value) {
    return (in.attr_mask & mask) != 0 ? std::optional(value) : std::nullopt;
  };
  return QpChange{
      .state = given(bit::state, QpState{in.qp_state}),
      .current_state = given(bit::current_state, QpState{in.cur_qp_state}),
      .notify_when_drained = given(bit::notify_when_drained, in.en_sqd_async_notify != 0),
      .access = given(bit::access, static_cast<Access>(in.qp_access_flags)),
      .pkey_index = given(bit::pkey_index, in.pkey_index),
      .port = given(bit::port, in.port_num),
      .qkey = given(bit::qkey, Qkey{in.qkey}),
      .address = given(bit::address, destination_in(in.dest)),
      .mtu = given(bit::mtu, Mtu{in.path_mtu}),
      .timeout = given(bit::timeout, in.timeout),
      .retry_count = given(bit::retry_count, in.retry_cnt),
      .rnr_retry_count = given(bit::rnr_retry_count, in.rnr_retry),
      .receive_psn = given(bit::receive_psn, Psn(in.rq_psn)),
      .initiator_depth = given(bit::initiator_depth, in.max_rd_atomic),
      .alternate_path = given(bit::alternate_path,
                              Path{destination_in(in.alt_dest), in.alt_pkey_index, in.alt_timeout}),
      .min_rnr_timer = given(bit::min_rnr_timer, in.min_rnr_timer),
      .send_psn = given(bit::send_psn, Psn(in.sq_psn)),
      .responder_depth = given(bit::responder_depth, in.max_dest_rd_atomic),
      .migration = given(bit::migration, MigrationState{in.path_mig_state}),
      .destination = given(bit::destination, Qpn{in.dest_qp_num})};
}

Result<FlowRule> rule_in(const ib_uverbs_flow_attr& attributes, ByteView specifications) {
  constexpr std::uint32_t dont_trap = 1U << 1;
  constexpr std::uint16_t lowest_priority = 0xfff;
  if (attributes.type > raw(FlowKind::sniffer)) {
    return refuse(reasons::InvalidValue{Quantity::flow_rule, attributes.type});
  }
  if ((attributes.flags & ~dont_trap) != 0) {
    return refuse(reasons::Unsupported{Quantity::flags, attributes.flags});
  }
  SOFTHCA_TRY(at_most(Quantity::flow_rule, attributes.priority, lowest_priority));
  FlowRule rule{static_cast<FlowKind>(attributes.type), attributes.port, attributes.priority,
                attributes.flags != 0};
  std::uint16_t ether_type = 0;
  for (unsigned i = 0; i < attributes.num_of_specs; ++i) {
    const auto header = load_prefix<ib_uverbs_flow_spec_hdr>(specifications);
    if (header.size < sizeof header || header.size > specifications.size()) {
      return refuse(reasons::InvalidValue{Quantity::flow_rule, header.size});
    }
    SOFTHCA_TRY(take_specification(rule, Specification{header.type},
                                   specifications.first(header.size).subspan(sizeof header)));
    specifications = specifications.subspan(header.size);
    if (Specification{header.type} == Specification::ipv4) ether_type = ETH_P_IP;
    if (Specification{header.type} == Specification::ipv6) ether_type = ETH_P_IPV6;
  }
  // An IP specification matches only its own version.
  if (ether_type != 0 && rule.mask.ether_type == 0) {
    rule.value.ether_type = ether_type;
    rule.mask.ether_type = UINT16_MAX;
  }
  return rule;
}

ib_uverbs_query_qp_resp response_for(const QpAttributes& qp) {
  return {.dest = destination_for(qp.path.address),
          .alt_dest = destination_for(qp.alternate_path.address),
          .max_send_wr = qp.capacity.send_requests,
          .max_recv_wr = qp.capacity.receive_requests,
          .max_send_sge = qp.capacity.send_segments,
          .max_recv_sge = qp.capacity.receive_segments,
          .max_inline_data = qp.capacity.inline_bytes,
          .qkey = raw(qp.qkey),
          .rq_psn = qp.receive_psn.value(),
          .sq_psn = qp.send_psn.value(),
          .dest_qp_num = raw(qp.destination),
          .qp_access_flags = raw(qp.access),
          .pkey_index = qp.path.pkey_index,
          .alt_pkey_index = qp.alternate_path.pkey_index,
          .qp_state = raw(qp.state),
          .cur_qp_state = raw(qp.state),
          .path_mtu = raw(qp.mtu),
          .path_mig_state = raw(qp.migration),
          .sq_draining = qp.draining,
          .max_rd_atomic = qp.initiator_depth,
          .max_dest_rd_atomic = qp.responder_depth,
          .min_rnr_timer = qp.min_rnr_timer,
          .port_num = qp.path.address.port,
          .timeout = qp.path.timeout,
          .retry_cnt = qp.retry_count,
          .rnr_retry = qp.rnr_retry_count,
          .alt_port_num = qp.alternate_path.address.port,
          .alt_timeout = qp.alternate_path.timeout,
          .sq_sig_all = qp.signal_all};
}

ib_uverbs_ex_query_device_resp response_for(adapter::Adapter& adapter) {
  constexpr std::uint32_t atomic_among_its_own_qps = 1;
  const adapter::Identity& identity = adapter.model().identity();
  const adapter::Limits& limits = adapter.limits();
  const auto [major, minor, build] = identity.firmware;
  const std::uint64_t guid = to_big_endian(raw(adapter.state().guid));
  const std::uint32_t keys = left_for_programs(adapter, adapter.key_numbers, ObjectKind::region);
  const std::uint32_t work_queues = limits.indirection_entries != 0 ? adapter.qp_numbers.size() : 0;
  const std::uint16_t moderation = limits.cq_moderation ? UINT16_MAX : 0;
  return {.base = {.fw_ver = identity.packed_firmware != 0
                                 ? identity.packed_firmware
                                 : std::uint64_t{major} << 32 | std::uint64_t{minor} << 16 | build,
                   .node_guid = guid,
                   .sys_image_guid = to_big_endian(raw(adapter.system_image_guid())),
                   .max_mr_size = UINT64_MAX,
                   .page_size_cap = 0xfffffe00,
                   .vendor_id = identity.vendor_id,
                   .vendor_part_id = adapter.pci_device(),
                   .hw_ver = identity.hardware_revision,
                   .max_qp = adapter.qp_numbers.size(),
                   .max_qp_wr = limits.qp_requests,
                   .device_cap_flags = static_cast<std::uint32_t>(identity.capabilities),
                   .max_sge = limits.segments,
                   .max_sge_rd = limits.read_segments,
                   .max_cq =
                       left_for_programs(adapter, adapter.cq_numbers, ObjectKind::completion_queue),
                   .max_cqe = limits.cq_entries,
                   .max_mr = keys,
                   .max_pd = left_for_programs(adapter, adapter.domain_numbers,
                                               ObjectKind::protection_domain),
                   .max_qp_rd_atom = limits.responder_depth,
                   .max_res_rd_atom = limits.responder_depth * adapter.qp_numbers.size(),
                   .max_qp_init_rd_atom = limits.initiator_depth,
                   .atomic_cap = limits.atomics ? atomic_among_its_own_qps : 0,
                   .max_mw = limits.windows ? keys : 0,
                   .max_mcast_grp = limits.multicast_groups,
                   .max_mcast_qp_attach = limits.multicast_members,
                   .max_total_mcast_qp_attach = limits.multicast_groups * limits.multicast_members,
                   .max_ah = limits.address_handles != 0 ? limits.address_handles : INT32_MAX,
                   .max_srq = limits.srq_requests == 0 ? 0 : adapter.srq_numbers.size(),
                   .max_srq_wr = limits.srq_requests,
                   .max_srq_sge = limits.srq_segments,
                   .max_pkeys = static_cast<std::uint16_t>(adapter.ports().front().pkeys().size()),
                   .local_ca_ack_delay = limits.ack_delay,
                   .phys_port_cnt = adapter.state().port_count},
          .odp_caps = paging_capabilities(limits),
          .timestamp_mask = limits.timestamps ? (1ULL << 48) - 1 : 0,
          .hca_core_clock = limits.timestamps ? clock_khz : 0,
          .device_cap_flags_ex = identity.capabilities,
          .rss_caps = {work_queues != 0 ? 1U << raw(QpType::raw_packet) : 0, work_queues,
                       limits.indirection_entries},
          .max_wq_type_rq = work_queues,
          .cq_moderation_caps = {moderation, moderation},
          .max_dm_size = limits.device_memory,
          .xrc_odp_caps =
              limits.on_demand_paging && limits.has(QpType::xrc_target) ? paged_reliable : 0};
}

ib_uverbs_query_port_resp response_for(const adapter::Port& port, const adapter::Limits& limits) {
  constexpr std::uint8_t one_lane = 1, four_lanes = 2;
  const auto count = [&](adapter::Count what) {
    return static_cast<std::uint32_t>(
        std::min<std::uint64_t>(port.record().counts[raw(what)], 0xffff));
  };
  return {.port_cap_flags = port.capabilities(),
          .max_msg_sz = limits.datagram_bytes != 0 ? limits.datagram_bytes : limits.max_message,
          .bad_pkey_cntr = count(adapter::Count::bad_pkey),
          .qkey_viol_cntr = count(adapter::Count::bad_qkey),
          .gid_tbl_len = limits.gids,
          .pkey_tbl_len = static_cast<std::uint16_t>(port.pkeys().size()),
          .lid = raw(port.record().lid),
          .sm_lid = raw(port.subnet_manager()),
          .state = port.state(),
          .max_mtu = raw(limits.mtu),
          .active_mtu = raw(port.mtu()),
          .lmc = port.link().lid_mask_count,
          .max_vl_num = port.link().virtual_lanes,
          .sm_sl = port.link().manager_level,
          .subnet_timeout = port.link().subnet_timeout,
          .active_width = port.lanes() == 1 ? one_lane : four_lanes,
          .active_speed = port.speed(),
          .phys_state = port.physical_state(),
          .link_layer = raw(port.shown_link_layer()),
          .flags = static_cast<std::uint8_t>(
              port.shown_link_layer() == LinkLayer::ethernet ? IB_UVERBS_QPF_GRH_REQUIRED : 0)};
}

}  // namespace softhca::uverbs
