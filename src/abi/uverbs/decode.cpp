// The `write` encoding of uverbs commands.
#include <rdma/ib_user_ioctl_verbs.h>
#include <rdma/ib_user_verbs.h>

#include "abi/uverbs/attributes.hpp"
#include "abi/uverbs/fields.hpp"
#include "abi/uverbs/methods.hpp"

namespace softhca::uverbs {
namespace {

// C++ may lay out the kernel's flexible arrays differently.
static_assert(sizeof(ib_uverbs_get_context_resp) == 8 && sizeof(ib_uverbs_alloc_pd_resp) == 4);
static_assert(sizeof(ib_uverbs_reg_mr) == 40 && sizeof(ib_uverbs_reg_mr_resp) == 12);
static_assert(sizeof(ib_uverbs_rereg_mr) == 48 && sizeof(ib_uverbs_resize_cq) == 16);
static_assert(sizeof(ib_uverbs_create_cq) == 32 && sizeof(ib_uverbs_create_cq_resp) == 8);
static_assert(sizeof(ib_uverbs_create_qp) == 56 && sizeof(ib_uverbs_create_qp_resp) == 32);
static_assert(sizeof(ib_uverbs_ex_create_qp) == 64 && sizeof(ib_uverbs_modify_qp) == 112);
static_assert(sizeof(ib_uverbs_create_srq) == 32 && sizeof(ib_uverbs_create_xsrq) == 48);
static_assert(sizeof(ib_uverbs_create_srq_resp) == 16 && sizeof(ib_uverbs_query_qp_resp) == 128);
static_assert(sizeof(ib_uverbs_create_ah) == 56 && sizeof(ib_uverbs_create_ah_resp) == 4);
static_assert(sizeof(ib_uverbs_modify_srq) == 16 && sizeof(ib_uverbs_resize_cq_resp) == 8);
static_assert(sizeof(ib_uverbs_create_flow) == 24 && sizeof(ib_uverbs_attach_mcast) == 24);

/// An ib_uverbs_post_send, without the flexible array that C++ cannot hold.
struct PostSend {
  std::uint64_t response;
  std::uint32_t qp_handle, wr_count, sge_count, wqe_size;
};
static_assert(sizeof(PostSend) == sizeof(ib_uverbs_post_send));

constexpr std::uint32_t change_translation = 1, change_domain = 2, change_access = 4;
constexpr std::uint32_t srq_resize = 1, srq_limit = 2;

Result<> check_size(std::size_t given, std::size_t needed) {
  if (given >= needed) return {};
  return refuse(
      reasons::ShortCommand{static_cast<std::uint32_t>(given), static_cast<std::uint32_t>(needed)});
}

// One function for each struct that says more than a handle.

Result<Request> parse(const ib_uverbs_query_port& in) { return QueryPort{in.port_num}; }
Result<Request> parse(const ib_uverbs_get_context& /*in*/) { return GetContext{}; }
Result<Request> parse(const ib_uverbs_query_device& /*in*/) { return QueryDevice{}; }
Result<Request> parse(const ib_uverbs_create_comp_channel& /*in*/) { return CreateChannel{}; }
Result<Request> parse(const ib_uverbs_alloc_pd& /*in*/) { return AllocateDomain{}; }
Result<Request> parse(const ib_uverbs_query_srq& in) { return QuerySrq{Handle{in.srq_handle}}; }
Result<Request> parse(const ib_uverbs_query_qp& in) { return QueryQp{Handle{in.qp_handle}}; }

Result<Request> parse(const ib_uverbs_ex_query_device& in) {
  if (in.comp_mask != 0) return refuse(reasons::InvalidValue{Quantity::flags, in.comp_mask});
  return QueryDevice{};
}

Result<Request> parse(const ib_uverbs_open_xrcd& in) {
  return OpenXrcDomain{static_cast<int>(in.fd), static_cast<int>(in.oflags)};
}

Result<Request> parse(const ib_uverbs_reg_mr& in) {
  SOFTHCA_LET(access, access_in(in.access_flags));
  return RegisterRegion{Handle{in.pd_handle}, {in.start, in.length, in.hca_va}, access};
}

Result<Request> parse(const ib_uverbs_rereg_mr& in) {
  if (in.flags == 0) return refuse(reasons::InvalidValue{Quantity::flags, 0});
  if (in.flags > (change_translation | change_domain | change_access)) {
    return refuse(reasons::Unsupported{Quantity::flags, in.flags});
  }
  ChangeRegion change{.region = Handle{in.mr_handle}};
  if ((in.flags & change_translation) != 0) change.translation = {in.start, in.length, in.hca_va};
  if ((in.flags & change_domain) != 0) change.domain = Handle{in.pd_handle};
  if ((in.flags & change_access) != 0) {
    SOFTHCA_LET(access, access_in(in.access_flags));
    change.access = access;
  }
  return change;
}

Result<Request> parse(const ib_uverbs_alloc_mw& in) {
  return AllocateWindow{Handle{in.pd_handle}, WindowType{in.mw_type}};
}

Result<Request> parse(const ib_uverbs_create_ah& in) {
  return CreateAddress{Handle{in.pd_handle}, address_in(in.attr)};
}

Result<Request> parse(const ib_uverbs_create_cq& in) {
  return CreateCq{in.user_handle, in.cqe, in.comp_vector, in.comp_channel, false};
}

Result<Request> parse(const ib_uverbs_ex_create_cq& in) {
  if (in.comp_mask != 0) return refuse(reasons::InvalidValue{Quantity::flags, in.comp_mask});
  constexpr std::uint32_t stamps = IB_UVERBS_CQ_FLAGS_TIMESTAMP_COMPLETION;
  constexpr std::uint32_t overruns = IB_UVERBS_CQ_FLAGS_IGNORE_OVERRUN;
  if ((in.flags & ~(stamps | overruns)) != 0) {
    return refuse(reasons::Unsupported{Quantity::flags, in.flags});
  }
  return CreateCq{in.user_handle,           in.cqe,
                  in.comp_vector,           in.comp_channel,
                  (in.flags & stamps) != 0, (in.flags & overruns) != 0};
}

Result<Request> parse(const ib_uverbs_resize_cq& in) {
  return ResizeCq{Handle{in.cq_handle}, in.cqe};
}

Result<Request> parse(const ib_uverbs_create_srq& in) {
  return CreateSrq{in.user_handle, Handle{in.pd_handle}, in.max_wr, in.max_sge, in.srq_limit};
}

Result<Request> parse(const ib_uverbs_create_xsrq& in) {
  CreateSrq create{in.user_handle, Handle{in.pd_handle}, in.max_wr, in.max_sge, in.srq_limit};
  if (in.srq_type == IB_UVERBS_SRQT_XRC) {
    create.xrc = {Handle{in.xrcd_handle}, Handle{in.cq_handle}};
  } else if (in.srq_type != IB_UVERBS_SRQT_BASIC) {
    return refuse(reasons::Unsupported{Quantity::flags, in.srq_type});
  }
  return create;
}

Result<Request> parse(const ib_uverbs_modify_srq& in) {
  return ModifySrq{Handle{in.srq_handle},
                   (in.attr_mask & srq_limit) != 0 ? std::optional(in.srq_limit) : std::nullopt,
                   (in.attr_mask & srq_resize) != 0 ? std::optional(in.max_wr) : std::nullopt};
}

template <class Fields>
Result<Request> parse_create_qp(const Fields& in, bool block_own_multicast) {
  const QpType type{in.qp_type};
  if (is_special(type)) return refuse(reasons::PrivilegedOnly{Quantity::qp_type, in.qp_type});
  if (!is_connected(type) && type != QpType::ud && type != QpType::raw_packet &&
      type != adapter::drivers_own_qp_type) {
    return refuse(reasons::InvalidValue{Quantity::qp_type, in.qp_type});
  }
  const bool xrc = type == QpType::xrc_initiator || type == QpType::xrc_target;
  const QpCapacity capacity{in.max_send_wr, xrc ? 0 : in.max_recv_wr, in.max_send_sge,
                            xrc ? 0 : in.max_recv_sge, in.max_inline_data};
  return CreateQp{.user_handle = in.user_handle,
                  .shape = {type, capacity, in.is_srq != 0 && !xrc},
                  .domain = Handle{in.pd_handle},
                  .send_cq = Handle{in.send_cq_handle},
                  .receive_cq = Handle{in.recv_cq_handle},
                  .srq = Handle{in.srq_handle},
                  .signal_all = in.sq_sig_all != 0,
                  .block_own_multicast = block_own_multicast};
}

Result<Request> parse(const ib_uverbs_create_qp& in) { return parse_create_qp(in, false); }

Result<Request> parse(const ib_uverbs_ex_create_qp& in) {
  if (in.comp_mask == IB_UVERBS_CREATE_QP_MASK_IND_TABLE) {
    if (QpType{in.qp_type} != QpType::raw_packet || in.create_flags != 0 || in.max_send_wr != 0) {
      return refuse(reasons::Unsupported{Quantity::qp_flags, in.comp_mask});
    }
    return CreateRssQp{in.user_handle, Handle{in.pd_handle}, Handle{in.rwq_ind_tbl_handle}};
  }
  if (in.comp_mask != 0 || (in.create_flags & ~IB_UVERBS_QP_CREATE_BLOCK_MULTICAST_LOOPBACK) != 0) {
    return refuse(reasons::Unsupported{Quantity::qp_flags, in.create_flags});
  }
  return parse_create_qp(in, in.create_flags != 0);
}

Result<Request> parse(const ib_uverbs_ex_modify_cq& in) {
  constexpr std::uint32_t moderate = 1;
  if (in.attr_mask == 0) return refuse(reasons::InvalidValue{Quantity::attribute_mask, 0});
  if (in.attr_mask != moderate)
    return refuse(reasons::Unsupported{Quantity::attribute_mask, in.attr_mask});
  return ModerateCq{Handle{in.cq_handle}, {in.attr.cq_count, in.attr.cq_period}};
}

Result<Request> parse(const ib_uverbs_ex_create_wq& in) {
  if (in.comp_mask != 0 || in.wq_type != IB_UVERBS_WQT_RQ || in.create_flags != 0) {
    return refuse(reasons::Unsupported{Quantity::flags, in.create_flags});
  }
  return CreateWq{Handle{in.pd_handle},
                  Handle{in.cq_handle},
                  {.receive_requests = in.max_wr, .receive_segments = in.max_sge}};
}

Result<Request> parse(const ib_uverbs_ex_modify_wq& in) {
  constexpr std::uint32_t state = 1, current_state = 2;
  if (in.attr_mask == 0) return refuse(reasons::InvalidValue{Quantity::attribute_mask, 0});
  if (in.attr_mask > (state | current_state)) {
    return refuse(reasons::Unsupported{Quantity::attribute_mask, in.attr_mask});
  }
  const auto given = [&](std::uint32_t bit,
                         std::uint32_t value) -> Result<std::optional<adapter::WqState>> {
    if ((in.attr_mask & bit) == 0) return std::nullopt;
    SOFTHCA_TRY(at_most(Quantity::qp_state, value, raw(adapter::WqState::error)));
    return static_cast<adapter::WqState>(value);
  };
  SOFTHCA_LET(current, given(current_state, in.curr_wq_state));
  SOFTHCA_LET(wanted, given(state, in.wq_state));
  return ModifyWq{Handle{in.wq_handle}, current, wanted};
}

/// An ib_uverbs_ex_create_rwq_ind_table, and the handles that follow it.
Result<Request> parse_indirection_table(ByteView core, std::size_t /*response_size*/) {
  struct Head {
    std::uint32_t comp_mask, log_size;
  };
  const auto head = load_prefix<Head>(core);
  if (head.comp_mask != 0) return refuse(reasons::Unsupported{Quantity::flags, head.comp_mask});
  SOFTHCA_TRY(at_most(Quantity::command_size, head.log_size, IB_USER_VERBS_MAX_LOG_IND_TBL_SIZE));
  const std::size_t size = sizeof(Handle) << head.log_size;
  SOFTHCA_TRY(check_size(core.size(), sizeof head + size));
  return CreateIndirectionTable{core.subspan(sizeof head, size)};
}

Result<Request> parse(const ib_uverbs_open_qp& in) {
  if (QpType{in.qp_type} != QpType::xrc_target) {
    return refuse(reasons::InvalidValue{Quantity::qp_type, in.qp_type});
  }
  return OpenQp{in.user_handle, Handle{in.pd_handle}, Qpn{in.qpn}};
}

Result<Request> parse(const ib_uverbs_modify_qp& in) {
  SOFTHCA_LET(change, change_in(in));
  return ModifyQp{Handle{in.qp_handle}, change};
}

Result<Request> parse(const ib_uverbs_attach_mcast& in) {
  return ChangeMembership{Handle{in.qp_handle}, load<Gid>(bytes_in(in.gid).data()), Lid{in.mlid},
                          true};
}

Result<Request> parse(const ib_uverbs_detach_mcast& in) {
  return ChangeMembership{Handle{in.qp_handle}, load<Gid>(bytes_in(in.gid).data()), Lid{in.mlid},
                          false};
}

Result<Request> parse(const PostSend& in) {
  // Only its use as a doorbell is known: no provider of ours hands its requests to the kernel.
  if (in.wr_count != 0) {
    return refuse(reasons::InvalidValue{Quantity::command, IB_USER_VERBS_CMD_POST_SEND});
  }
  return RingSendQueue{Handle{in.qp_handle}};
}

Result<Request> parse(const ib_uverbs_req_notify_cq& in) {
  return ArmCq{Handle{in.cq_handle}, in.solicited_only != 0};
}

Result<Request> parse(const ib_uverbs_dealloc_pd& in) {
  return Destroy{ObjectKind::protection_domain, Handle{in.pd_handle}};
}
Result<Request> parse(const ib_uverbs_close_xrcd& in) {
  return Destroy{ObjectKind::xrc_domain, Handle{in.xrcd_handle}};
}
Result<Request> parse(const ib_uverbs_dereg_mr& in) {
  return Destroy{ObjectKind::region, Handle{in.mr_handle}};
}
Result<Request> parse(const ib_uverbs_dealloc_mw& in) {
  return Destroy{ObjectKind::window, Handle{in.mw_handle}};
}
Result<Request> parse(const ib_uverbs_destroy_ah& in) {
  return Destroy{ObjectKind::address_handle, Handle{in.ah_handle}};
}
Result<Request> parse(const ib_uverbs_destroy_cq& in) {
  return Destroy{ObjectKind::completion_queue, Handle{in.cq_handle}};
}
Result<Request> parse(const ib_uverbs_destroy_srq& in) {
  return Destroy{ObjectKind::shared_receive_queue, Handle{in.srq_handle}};
}
Result<Request> parse(const ib_uverbs_destroy_qp& in) {
  return Destroy{ObjectKind::queue_pair, Handle{in.qp_handle}};
}
Result<Request> parse(const ib_uverbs_destroy_flow& in) {
  return Destroy{ObjectKind::flow, Handle{in.flow_handle}};
}
Result<Request> parse(const ib_uverbs_ex_destroy_wq& in) {
  return Destroy{ObjectKind::work_queue, Handle{in.wq_handle}};
}
Result<Request> parse(const ib_uverbs_ex_destroy_rwq_ind_table& in) {
  return Destroy{ObjectKind::indirection_table, Handle{in.ind_tbl_handle}};
}

/// The first encoding: the fields start with the response's address, if there is a response, and
/// the provider's part follows them.
template <class Fields, class Response = void>
Result<Command> original(ByteView body, std::uint32_t response_size) {
  SOFTHCA_TRY(check_size(body.size(), sizeof(Fields)));
  const auto fields = load<Fields>(body.data());
  ResponseBuffer response;
  if constexpr (!std::is_void_v<Response>) {
    SOFTHCA_TRY(check_size(response_size, sizeof(Response)));
    response = {fields.response, sizeof(Response), response_size - std::uint32_t{sizeof(Response)}};
  }
  SOFTHCA_LET(request, parse(fields));
  return Command{request, body.subspan(sizeof(Fields)), response};
}

template <class Decoder>
struct KnownCommand {
  std::uint32_t code;
  const char* verb;
  Decoder* decode;
};

/// The doorbells come first, because they are frequent.
constexpr KnownCommand<Result<Command>(ByteView, std::uint32_t)> original_commands[] = {
    {IB_USER_VERBS_CMD_POST_SEND, "ibv_post_send", original<PostSend>},
    {IB_USER_VERBS_CMD_REQ_NOTIFY_CQ, "ibv_req_notify_cq", original<ib_uverbs_req_notify_cq>},
    {IB_USER_VERBS_CMD_GET_CONTEXT, "ibv_open_device",
     original<ib_uverbs_get_context, ib_uverbs_get_context_resp>},
    {IB_USER_VERBS_CMD_QUERY_DEVICE, "ibv_query_device",
     original<ib_uverbs_query_device, ib_uverbs_query_device_resp>},
    {IB_USER_VERBS_CMD_QUERY_PORT, "ibv_query_port",
     original<ib_uverbs_query_port, ib_uverbs_query_port_resp>},
    {IB_USER_VERBS_CMD_ALLOC_PD, "ibv_alloc_pd",
     original<ib_uverbs_alloc_pd, ib_uverbs_alloc_pd_resp>},
    {IB_USER_VERBS_CMD_DEALLOC_PD, "ibv_dealloc_pd", original<ib_uverbs_dealloc_pd>},
    {IB_USER_VERBS_CMD_OPEN_XRCD, "ibv_open_xrcd",
     original<ib_uverbs_open_xrcd, ib_uverbs_open_xrcd_resp>},
    {IB_USER_VERBS_CMD_CLOSE_XRCD, "ibv_close_xrcd", original<ib_uverbs_close_xrcd>},
    {IB_USER_VERBS_CMD_REG_MR, "ibv_reg_mr", original<ib_uverbs_reg_mr, ib_uverbs_reg_mr_resp>},
    {IB_USER_VERBS_CMD_REREG_MR, "ibv_rereg_mr",
     original<ib_uverbs_rereg_mr, ib_uverbs_rereg_mr_resp>},
    {IB_USER_VERBS_CMD_DEREG_MR, "ibv_dereg_mr", original<ib_uverbs_dereg_mr>},
    {IB_USER_VERBS_CMD_ALLOC_MW, "ibv_alloc_mw",
     original<ib_uverbs_alloc_mw, ib_uverbs_alloc_mw_resp>},
    {IB_USER_VERBS_CMD_DEALLOC_MW, "ibv_dealloc_mw", original<ib_uverbs_dealloc_mw>},
    {IB_USER_VERBS_CMD_CREATE_AH, "ibv_create_ah",
     original<ib_uverbs_create_ah, ib_uverbs_create_ah_resp>},
    {IB_USER_VERBS_CMD_DESTROY_AH, "ibv_destroy_ah", original<ib_uverbs_destroy_ah>},
    {IB_USER_VERBS_CMD_CREATE_COMP_CHANNEL, "ibv_create_comp_channel",
     original<ib_uverbs_create_comp_channel, ib_uverbs_create_comp_channel_resp>},
    {IB_USER_VERBS_CMD_CREATE_CQ, "ibv_create_cq",
     original<ib_uverbs_create_cq, ib_uverbs_create_cq_resp>},
    {IB_USER_VERBS_CMD_RESIZE_CQ, "ibv_resize_cq",
     original<ib_uverbs_resize_cq, ib_uverbs_resize_cq_resp>},
    {IB_USER_VERBS_CMD_DESTROY_CQ, "ibv_destroy_cq",
     original<ib_uverbs_destroy_cq, ib_uverbs_destroy_cq_resp>},
    {IB_USER_VERBS_CMD_CREATE_SRQ, "ibv_create_srq",
     original<ib_uverbs_create_srq, ib_uverbs_create_srq_resp>},
    {IB_USER_VERBS_CMD_CREATE_XSRQ, "ibv_create_srq_ex",
     original<ib_uverbs_create_xsrq, ib_uverbs_create_srq_resp>},
    {IB_USER_VERBS_CMD_MODIFY_SRQ, "ibv_modify_srq", original<ib_uverbs_modify_srq>},
    {IB_USER_VERBS_CMD_QUERY_SRQ, "ibv_query_srq",
     original<ib_uverbs_query_srq, ib_uverbs_query_srq_resp>},
    {IB_USER_VERBS_CMD_DESTROY_SRQ, "ibv_destroy_srq",
     original<ib_uverbs_destroy_srq, ib_uverbs_destroy_srq_resp>},
    {IB_USER_VERBS_CMD_CREATE_QP, "ibv_create_qp",
     original<ib_uverbs_create_qp, ib_uverbs_create_qp_resp>},
    {IB_USER_VERBS_CMD_OPEN_QP, "ibv_open_qp",
     original<ib_uverbs_open_qp, ib_uverbs_create_qp_resp>},
    {IB_USER_VERBS_CMD_MODIFY_QP, "ibv_modify_qp", original<ib_uverbs_modify_qp>},
    {IB_USER_VERBS_CMD_QUERY_QP, "ibv_query_qp",
     original<ib_uverbs_query_qp, ib_uverbs_query_qp_resp>},
    {IB_USER_VERBS_CMD_DESTROY_QP, "ibv_destroy_qp",
     original<ib_uverbs_destroy_qp, ib_uverbs_destroy_qp_resp>},
    {IB_USER_VERBS_CMD_ATTACH_MCAST, "ibv_attach_mcast", original<ib_uverbs_attach_mcast>},
    {IB_USER_VERBS_CMD_DETACH_MCAST, "ibv_detach_mcast", original<ib_uverbs_detach_mcast>},
};

/// The second encoding has a header that gives each part's size. Fields may grow at their end.
template <class Fields, std::size_t least = sizeof(Fields), std::size_t least_response = 0>
Result<Request> extended(ByteView core, std::size_t response_size) {
  SOFTHCA_TRY(check_size(core.size(), least));
  SOFTHCA_TRY(check_size(response_size, least_response));
  return parse(load_prefix<Fields>(core));
}

Result<Request> parse_flow(ByteView core, std::size_t response_size) {
  SOFTHCA_TRY(check_size(core.size(), sizeof(ib_uverbs_create_flow)));
  SOFTHCA_TRY(check_size(response_size, sizeof(ib_uverbs_create_flow_resp)));
  const auto fields = load<ib_uverbs_create_flow>(core.data());
  SOFTHCA_LET(rule, rule_in(fields.flow_attr, core.subspan(sizeof fields)));
  return CreateFlow{Handle{fields.qp_handle}, rule};
}

constexpr KnownCommand<Result<Request>(ByteView, std::size_t)> extended_commands[] = {
    {IB_USER_VERBS_EX_CMD_QUERY_DEVICE, "ibv_query_device",
     extended<ib_uverbs_ex_query_device, sizeof(ib_uverbs_ex_query_device),
              offsetof(ib_uverbs_ex_query_device_resp, odp_caps)>},
    {IB_USER_VERBS_EX_CMD_CREATE_CQ, "ibv_create_cq",
     extended<ib_uverbs_ex_create_cq, offsetof(ib_uverbs_ex_create_cq, flags),
              sizeof(ib_uverbs_create_cq_resp)>},
    {IB_USER_VERBS_EX_CMD_CREATE_QP, "ibv_create_qp",
     extended<ib_uverbs_ex_create_qp, offsetof(ib_uverbs_ex_create_qp, comp_mask),
              sizeof(ib_uverbs_create_qp_resp)>},
    {IB_USER_VERBS_EX_CMD_MODIFY_QP, "ibv_modify_qp", extended<ib_uverbs_modify_qp>},
    {IB_USER_VERBS_EX_CMD_MODIFY_CQ, "ibv_modify_cq", extended<ib_uverbs_ex_modify_cq>},
    {IB_USER_VERBS_EX_CMD_CREATE_WQ, "ibv_create_wq",
     extended<ib_uverbs_ex_create_wq, offsetof(ib_uverbs_ex_create_wq, create_flags),
              sizeof(ib_uverbs_ex_create_wq_resp)>},
    {IB_USER_VERBS_EX_CMD_MODIFY_WQ, "ibv_modify_wq",
     extended<ib_uverbs_ex_modify_wq, offsetof(ib_uverbs_ex_modify_wq, flags)>},
    {IB_USER_VERBS_EX_CMD_DESTROY_WQ, "ibv_destroy_wq", extended<ib_uverbs_ex_destroy_wq>},
    {IB_USER_VERBS_EX_CMD_DESTROY_RWQ_IND_TBL, "ibv_destroy_rwq_ind_table",
     extended<ib_uverbs_ex_destroy_rwq_ind_table>},
    {IB_USER_VERBS_EX_CMD_DESTROY_FLOW, "ibv_destroy_flow", extended<ib_uverbs_destroy_flow>},
    {IB_USER_VERBS_EX_CMD_CREATE_RWQ_IND_TBL, "ibv_create_rwq_ind_table", parse_indirection_table},
    {IB_USER_VERBS_EX_CMD_CREATE_FLOW, "ibv_create_flow", parse_flow},
};

template <class Known, std::size_t count>
Result<const Known*> find_command(const Known (&commands)[count], std::uint32_t code) {
  const Known* found = std::ranges::find(commands, code, &Known::code);
  if (found == std::end(commands)) return refuse(reasons::Unsupported{Quantity::command, code});
  return found;
}

}  // namespace

Result<Access> access_in(std::uint32_t flags) {
  constexpr std::uint32_t hints =
      IB_UVERBS_ACCESS_HUGETLB | 0x3ffU * IB_UVERBS_ACCESS_OPTIONAL_FIRST;
  if ((flags & ~hints) >= 2U * raw(Access::flush_persistent)) {
    return refuse(reasons::InvalidValue{Quantity::access_flags, flags});
  }
  const bool relaxed = (flags & IB_UVERBS_ACCESS_RELAXED_ORDERING) != 0;
  return static_cast<Access>(flags & ~hints) | (relaxed ? Access::relaxed_ordering : Access::none);
}

Result<Request> request_in(const ib_uverbs_ex_create_cq& fields) { return parse(fields); }
Result<Request> request_in(const ib_uverbs_create_xsrq& fields) { return parse(fields); }
Result<Request> request_in(const ib_uverbs_ex_create_qp& fields) { return parse(fields); }
Result<Request> request_in(const ib_uverbs_ex_create_wq& fields) { return parse(fields); }

std::string_view verb_of(ByteView written) {
  const std::uint32_t command = load_prefix<ib_uverbs_cmd_hdr>(written).command;
  const std::uint32_t code = command & ~IB_USER_VERBS_CMD_FLAG_EXTENDED;
  const auto verb_in = [&](const auto& commands) {
    const auto known = find_command(commands, code);
    return known ? (*known)->verb : "a verb";
  };
  return code == command ? verb_in(original_commands) : verb_in(extended_commands);
}

Result<Command> decode(ByteView written) {
  const auto malformed = [&] {
    return refuse(reasons::InvalidValue{Quantity::command, written.size()});
  };
  if (written.size() < sizeof(ib_uverbs_cmd_hdr) || written.size() > max_command_size)
    return malformed();
  const auto header = load<ib_uverbs_cmd_hdr>(written.data());
  const std::uint32_t code = header.command & ~IB_USER_VERBS_CMD_FLAG_EXTENDED;
  ByteView body = written.subspan(sizeof header);
  if (code == header.command) {
    if (header.in_words * std::size_t{4} != written.size()) return malformed();
    SOFTHCA_LET(known, find_command(original_commands, code));
    Result<Command> command =
        known->decode(body, std::min<std::uint32_t>(header.out_words * 4U, max_command_size));
    if (command) command->encoded = written;
    return command;
  }

  if (body.size() < sizeof(ib_uverbs_ex_cmd_hdr)) return malformed();
  const auto sizes = load<ib_uverbs_ex_cmd_hdr>(body.data());
  body = body.subspan(sizeof sizes);
  const std::size_t core_size = header.in_words * std::size_t{8};
  const ResponseBuffer response{sizes.response, header.out_words * 8U,
                                sizes.provider_out_words * 8U};
  if (core_size + sizes.provider_in_words * std::size_t{8} != body.size() ||
      response.core_size + response.provider_size > max_command_size) {
    return malformed();
  }
  SOFTHCA_LET(known, find_command(extended_commands, code));
  SOFTHCA_LET(request, known->decode(body.first(core_size), response.core_size));
  return Command{request, body.subspan(core_size), response, written};
}

}  // namespace softhca::uverbs
