#include "diagnose/reasons/names.hpp"

#include <arpa/inet.h>

namespace softhca::explain {
namespace {

using Names = std::initializer_list<std::string_view>;

std::string_view nth(Names names, std::size_t index) {
  return index < names.size() && !names.begin()[index].empty() ? names.begin()[index] : "unknown";
}

std::string join_bits(std::string_view prefix, Names names, std::uint32_t bits) {
  std::string text;
  for (std::size_t bit = 0; bit < 32; ++bit) {
    if ((bits >> bit & 1) == 0) continue;
    text.append(text.empty() ? "" : " | ").append(prefix).append(nth(names, bit));
  }
  return text.empty() ? "nothing" : text;
}

}  // namespace

std::string_view name_of(ObjectKind kind) {
  return nth({"protection domain",
              "XRC domain",
              "memory region",
              "memory window",
              "completion channel",
              "CQ",
              "SRQ",
              "QP",
              "multicast group",
              "multicast group member",
              "flow rule",
              "address handle",
              "work queue",
              "indirection table",
              "page of device memory",
              "indirect key",
              "DEVX object",
              "umem",
              "MAC table entry",
              "VLAN table entry",
              "process",
              "rdma_cm id",
              "rdma_cm event channel",
              "management agent"},
             raw(kind));
}

std::string_view name_of(Quantity quantity) {
  switch (quantity) {
    case Quantity::adapters: return "the number of adapters";
    case Quantity::virtual_functions: return "the number of virtual functions";
    case Quantity::model: return "the adapter model";
    case Quantity::port: return "the port number";
    case Quantity::send_requests: return "max_send_wr";
    case Quantity::receive_requests: return "max_recv_wr";
    case Quantity::send_segments: return "max_send_sge";
    case Quantity::receive_segments: return "max_recv_sge";
    case Quantity::inline_bytes: return "the inline size";
    case Quantity::send_stride: return "the size of a send queue entry";
    case Quantity::cq_entries: return "the number of CQ entries";
    case Quantity::completion_vector: return "comp_vector";
    case Quantity::srq_limit: return "srq_limit";
    case Quantity::qp_type: return "the QP type";
    case Quantity::qp_state: return "qp_state";
    case Quantity::qp_number: return "the QP number";
    case Quantity::qp_flags: return "the QP's creation flags";
    case Quantity::attribute_mask: return "the attribute mask";
    case Quantity::pkey_index: return "pkey_index";
    case Quantity::gid_index: return "sgid_index";
    case Quantity::gid_family: return "for this destination GID, sgid_index";
    case Quantity::mtu: return "path_mtu";
    case Quantity::migration_state: return "path_mig_state";
    case Quantity::initiator_depth: return "max_rd_atomic";
    case Quantity::responder_depth: return "max_dest_rd_atomic";
    case Quantity::access_flags: return "the access flags";
    case Quantity::region_address: return "the region's address";
    case Quantity::region_length: return "the region's length";
    case Quantity::window_type: return "the window type";
    case Quantity::multicast_gid: return "the first byte of the multicast GID";
    case Quantity::multicast_lid: return "the multicast LID";
    case Quantity::flow_rule: return "the flow rule";
    case Quantity::queue_address: return "the queue's address";
    case Quantity::opcode: return "the opcode";
    case Quantity::command: return "the command";
    case Quantity::flags: return "the flags";
    case Quantity::pkey: return "the P_Key";
    case Quantity::port_space: return "the port space";
    case Quantity::private_data: return "private_data_len";
    case Quantity::address_family: return "the address family";
    case Quantity::address_size: return "the size of the address";
    case Quantity::address_scope: return "the scope of a link-local address";
    case Quantity::option_size: return "the size of the option";
    case Quantity::command_size: return "the size of the command";
    case Quantity::reject_reason: return "the reject reason";
    case Quantity::timeout: return "the timeout";
    case Quantity::event: return "the event";
    case Quantity::switches: return "the number of switches";
    case Quantity::switch_index: return "the switch with index";
    case Quantity::cable_index: return "the cable with index";
    case Quantity::management_class: return "the management class";
    case Quantity::message_size: return "the message size";
    case Quantity::method_attribute: return "the faulty or missing attribute's id";
    case Quantity::alignment: return "log_align_req";
    case Quantity::dmabuf: return "dma-buf memory, as of descriptor";
    case Quantity::key_parts: return "the number of the key's entries";
    case Quantity::key_mode: return "a key with the access mode";
    case Quantity::user_memory_end: return "the end of the ring or record in its umem";
    case Quantity::subscriptions: return "the number of events subscribed to";
    case Quantity::firmware_feature: return "the signature, crypto or general object type";
    case Quantity::hop_count: return "the hop count";
    case Quantity::unread_events: return "the number of unread events";
  }
  return "unknown";
}

std::string_view name_of(QpType type) {
  return nth({"SMI", "GSI", "RC", "UC", "UD", "", "", "", "raw packet", "XRC send", "XRC receive",
              "", "SRD", "DC initiator", "DC target"},
             raw(type));
}

std::string_view name_of(QpState state) {
  return nth({"RESET", "INIT", "RTR", "RTS", "SQD", "SQE", "ERR"}, raw(state));
}

std::string_view name_of(Opcode opcode) {
  return nth(
      {"IBV_WR_RDMA_WRITE", "IBV_WR_RDMA_WRITE_WITH_IMM", "IBV_WR_SEND", "IBV_WR_SEND_WITH_IMM",
       "IBV_WR_RDMA_READ", "IBV_WR_ATOMIC_CMP_AND_SWP", "IBV_WR_ATOMIC_FETCH_AND_ADD",
       "IBV_WR_LOCAL_INV", "IBV_WR_BIND_MW", "IBV_WR_SEND_WITH_INV", "IBV_WR_TSO", "a no-op",
       "IBV_WR_ATOMIC_WRITE", "IBV_WR_FLUSH", "a masked compare-and-swap", "a masked fetch-and-add",
       "a UMR", "a memcpy"},
      raw(opcode));
}

std::string_view operation_name(Opcode opcode) {
  switch (opcode) {
    case Opcode::write: return "RDMA write";
    case Opcode::write_with_immediate: return "RDMA write with immediate";
    case Opcode::send: return "send";
    case Opcode::send_with_immediate: return "send with immediate";
    case Opcode::read: return "RDMA read";
    case Opcode::compare_and_swap: return "compare-and-swap";
    case Opcode::fetch_and_add: return "fetch-and-add";
    case Opcode::local_invalidate: return "local invalidate";
    case Opcode::bind_window: return "window bind";
    case Opcode::send_with_invalidate: return "send with invalidate";
    case Opcode::large_send: return "large send";
    case Opcode::atomic_write: return "atomic write";
    case Opcode::flush: return "flush";
    case Opcode::masked_compare_and_swap: return "masked compare-and-swap";
    case Opcode::masked_fetch_and_add: return "masked fetch-and-add";
    case Opcode::change_key: return "UMR";
    case Opcode::copy: return "memcpy";
    default: return "request";
  }
}

std::string_view name_of(Status status) {
  if (status == Status::no_remote_qp) return "IBV_WC_REM_INV_RD_REQ_ERR";
  if (status == Status::response_timeout) return "IBV_WC_RESP_TIMEOUT_ERR";
  return nth(
      {"IBV_WC_SUCCESS", "IBV_WC_LOC_LEN_ERR", "IBV_WC_LOC_QP_OP_ERR", "", "IBV_WC_LOC_PROT_ERR",
       "IBV_WC_WR_FLUSH_ERR", "IBV_WC_MW_BIND_ERR", "IBV_WC_BAD_RESP_ERR", "IBV_WC_LOC_ACCESS_ERR",
       "IBV_WC_REM_INV_REQ_ERR", "IBV_WC_REM_ACCESS_ERR", "IBV_WC_REM_OP_ERR",
       "IBV_WC_RETRY_EXC_ERR", "IBV_WC_RNR_RETRY_EXC_ERR"},
      raw(status));
}

std::string cm_event_name(std::uint32_t type) {
  const Names names{"ADDR_RESOLVED",   "ADDR_ERROR",       "ROUTE_RESOLVED", "ROUTE_ERROR",
                    "CONNECT_REQUEST", "CONNECT_RESPONSE", "CONNECT_ERROR",  "UNREACHABLE",
                    "REJECTED",        "ESTABLISHED",      "DISCONNECTED",   "DEVICE_REMOVAL",
                    "MULTICAST_JOIN",  "MULTICAST_ERROR",  "ADDR_CHANGE",    "TIMEWAIT_EXIT"};
  return "RDMA_CM_EVENT_" +
         (type < names.size() ? std::string(nth(names, type)) : std::to_string(type));
}

std::string_view name_of(LinkLayer link_layer) {
  return nth({"", "InfiniBand", "Ethernet"}, raw(link_layer));
}

std::string_view name_of(KeyFault fault) {
  return nth({"names nothing", "belongs to another protection domain", "is bound to another QP",
              "does not cover the range", "lacks the access",
              "has a layout that ends early, is nested too deep, or splits an atomic's word"},
             raw(fault));
}

std::string_view name_of(WindowFault fault) {
  return nth({"it names no window", "the window or key has the wrong type",
              "the protection domains differ", "the window is bound to another QP",
              "the window is bound already", "the region does not exist",
              "the region's access flags forbid it", "the range is not inside the region",
              "it has more entries than the key was created for"},
             raw(fault));
}

std::string_view precondition_of(CmCall call) {
  switch (call) {
    case CmCall::set_option: return "this option must be set before the id is used";
    case CmCall::bind: return "rdma_bind_addr needs an id that has no address yet";
    case CmCall::resolve_address: return "rdma_resolve_addr needs an id that is new or only bound";
    case CmCall::resolve_route: return "a route needs a resolved address, and is found only once";
    case CmCall::join_multicast:
      return "a join needs an id that has a device, by binding or resolving an address, and no "
             "route";
    case CmCall::listen: return "rdma_listen needs an id that is new or only bound";
    case CmCall::connect: return "rdma_connect needs a resolved route, and works only once";
    case CmCall::accept:
      return "rdma_accept needs a request that is unanswered and whose peer still waits";
    case CmCall::establish: return "establishing needs a response whose peer still waits";
    case CmCall::reject: return "rdma_reject needs a connection that is still being made";
    case CmCall::notify: return "rdma_notify needs a connection that has been accepted";
    case CmCall::disconnect: return "rdma_disconnect needs an id that has connected";
    case CmCall::init_qp_attributes:
      return "QP attributes need an id with a device, and a peer that has not rejected or left";
  }
  return "unknown";
}

std::string names_in(Access access) {
  return join_bits("IBV_ACCESS_",
                   {"LOCAL_WRITE", "REMOTE_WRITE", "REMOTE_READ", "REMOTE_ATOMIC", "MW_BIND",
                    "ZERO_BASED", "ON_DEMAND", "HUGETLB", "FLUSH_GLOBAL", "FLUSH_PERSISTENT"},
                   raw(access));
}

std::string attribute_names(std::uint32_t mask) {
  return join_bits("IBV_QP_",
                   {"STATE",
                    "CUR_STATE",
                    "EN_SQD_ASYNC_NOTIFY",
                    "ACCESS_FLAGS",
                    "PKEY_INDEX",
                    "PORT",
                    "QKEY",
                    "AV",
                    "PATH_MTU",
                    "TIMEOUT",
                    "RETRY_CNT",
                    "RNR_RETRY",
                    "RQ_PSN",
                    "MAX_QP_RD_ATOMIC",
                    "ALT_PATH",
                    "MIN_RNR_TIMER",
                    "SQ_PSN",
                    "MAX_DEST_RD_ATOMIC",
                    "PATH_MIG_STATE",
                    "CAP",
                    "DEST_QPN"},
                   mask);
}

std::string text_of(const Gid& gid) {
  std::array<char, INET6_ADDRSTRLEN> text{};
  return ::inet_ntop(AF_INET6, gid.bytes.data(), text.data(), text.size());
}

std::string address_text(const Gid& address) {
  const std::string text = text_of(address);
  return address.ipv4() ? text.substr(text.rfind(':') + 1) : text;
}

}  // namespace softhca::explain
