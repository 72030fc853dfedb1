// The ioctl methods that no driver owns. Those that `write` serves as well are here only where
// libibverbs' fallback would not do, as in an imported context.
#include <rdma/ib_user_ioctl_cmds.h>
#include <rdma/ib_user_ioctl_verbs.h>

#include "abi/uverbs/fields.hpp"
#include "abi/uverbs/methods.hpp"

namespace softhca::uverbs {
namespace methods {
namespace {

using adapter::Arguments;
using adapter::Attribute;
using adapter::bytes_out;
using adapter::handle_in;
using adapter::handle_out;
using adapter::long_word_in;
using adapter::word_in;
using Role = Attribute::Role;

constexpr Attribute provider_in{UVERBS_ATTR_UHW_IN, Role::provider_input, false};
constexpr Attribute provider_out{UVERBS_ATTR_UHW_OUT, Role::provider_output, false};
constexpr Attribute events_to(std::uint16_t id) { return {id, Role::event_file, false}; }

#define SOFTHCA_OUTPUT(id, Response, field) \
  bytes_out(id, offsetof(Response, field), sizeof(Response::field))

constexpr std::array get_context{
    SOFTHCA_OUTPUT(UVERBS_ATTR_GET_CONTEXT_NUM_COMP_VECTORS, ContextResponse, vectors).optional(),
    SOFTHCA_OUTPUT(UVERBS_ATTR_GET_CONTEXT_CORE_SUPPORT, ContextResponse, support).optional(),
    provider_in, provider_out};

constexpr std::array query_context{
    SOFTHCA_OUTPUT(UVERBS_ATTR_QUERY_CONTEXT_NUM_COMP_VECTORS, ContextResponse, vectors).optional(),
    SOFTHCA_OUTPUT(UVERBS_ATTR_QUERY_CONTEXT_CORE_SUPPORT, ContextResponse, support).optional(),
    // The driver's first attribute. Only this name for its number is in every kernel's headers.
    Attribute{UVERBS_ATTR_UHW_IN, Role::provider_output, false}};

constexpr std::array open_events{
    Attribute{UVERBS_ATTR_ASYNC_EVENT_ALLOC_FD_HANDLE, Role::new_descriptor}};

constexpr std::array create_cq{
    handle_out(UVERBS_ATTR_CREATE_CQ_HANDLE),
    word_in(UVERBS_ATTR_CREATE_CQ_CQE),
    long_word_in(UVERBS_ATTR_CREATE_CQ_USER_HANDLE),
    Attribute{UVERBS_ATTR_CREATE_CQ_COMP_CHANNEL, Role::descriptor, false},
    word_in(UVERBS_ATTR_CREATE_CQ_COMP_VECTOR),
    word_in(UVERBS_ATTR_CREATE_CQ_FLAGS).optional(),
    SOFTHCA_OUTPUT(UVERBS_ATTR_CREATE_CQ_RESP_CQE, ib_uverbs_create_cq_resp, cqe),
    events_to(UVERBS_ATTR_CREATE_CQ_EVENT_FD),
    provider_in,
    provider_out};

Result<Request> parse_create_cq(const Arguments& in) {
  return request_in(
      ib_uverbs_ex_create_cq{.user_handle = in.long_word(UVERBS_ATTR_CREATE_CQ_USER_HANDLE),
                             .cqe = in.word(UVERBS_ATTR_CREATE_CQ_CQE),
                             .comp_vector = in.word(UVERBS_ATTR_CREATE_CQ_COMP_VECTOR),
                             .comp_channel = in.descriptor(UVERBS_ATTR_CREATE_CQ_COMP_CHANNEL),
                             .flags = in.word(UVERBS_ATTR_CREATE_CQ_FLAGS)});
}

constexpr std::array create_srq{
    handle_out(UVERBS_ATTR_CREATE_SRQ_HANDLE),
    handle_in(UVERBS_ATTR_CREATE_SRQ_PD_HANDLE),
    handle_in(UVERBS_ATTR_CREATE_SRQ_XRCD_HANDLE).optional(),
    handle_in(UVERBS_ATTR_CREATE_SRQ_CQ_HANDLE).optional(),
    long_word_in(UVERBS_ATTR_CREATE_SRQ_USER_HANDLE),
    word_in(UVERBS_ATTR_CREATE_SRQ_MAX_WR),
    word_in(UVERBS_ATTR_CREATE_SRQ_MAX_SGE),
    word_in(UVERBS_ATTR_CREATE_SRQ_LIMIT),
    word_in(UVERBS_ATTR_CREATE_SRQ_MAX_NUM_TAGS).optional(),
    word_in(UVERBS_ATTR_CREATE_SRQ_TYPE),
    events_to(UVERBS_ATTR_CREATE_SRQ_EVENT_FD),
    SOFTHCA_OUTPUT(UVERBS_ATTR_CREATE_SRQ_RESP_MAX_WR, ib_uverbs_create_srq_resp, max_wr),
    SOFTHCA_OUTPUT(UVERBS_ATTR_CREATE_SRQ_RESP_MAX_SGE, ib_uverbs_create_srq_resp, max_sge),
    SOFTHCA_OUTPUT(UVERBS_ATTR_CREATE_SRQ_RESP_SRQ_NUM, ib_uverbs_create_srq_resp, srqn).optional(),
    provider_in,
    provider_out};

Result<Request> parse_create_srq(const Arguments& in) {
  return request_in(
      ib_uverbs_create_xsrq{.user_handle = in.long_word(UVERBS_ATTR_CREATE_SRQ_USER_HANDLE),
                            .srq_type = in.word(UVERBS_ATTR_CREATE_SRQ_TYPE),
                            .pd_handle = in.word(UVERBS_ATTR_CREATE_SRQ_PD_HANDLE),
                            .max_wr = in.word(UVERBS_ATTR_CREATE_SRQ_MAX_WR),
                            .max_sge = in.word(UVERBS_ATTR_CREATE_SRQ_MAX_SGE),
                            .srq_limit = in.word(UVERBS_ATTR_CREATE_SRQ_LIMIT),
                            .xrcd_handle = in.word(UVERBS_ATTR_CREATE_SRQ_XRCD_HANDLE),
                            .cq_handle = in.word(UVERBS_ATTR_CREATE_SRQ_CQ_HANDLE)});
}

constexpr std::array create_qp{
    handle_out(UVERBS_ATTR_CREATE_QP_HANDLE),
    handle_in(UVERBS_ATTR_CREATE_QP_XRCD_HANDLE).optional(),
    handle_in(UVERBS_ATTR_CREATE_QP_PD_HANDLE).optional(),
    handle_in(UVERBS_ATTR_CREATE_QP_SRQ_HANDLE).optional(),
    handle_in(UVERBS_ATTR_CREATE_QP_SEND_CQ_HANDLE).optional(),
    handle_in(UVERBS_ATTR_CREATE_QP_RECV_CQ_HANDLE).optional(),
    handle_in(UVERBS_ATTR_CREATE_QP_IND_TABLE_HANDLE).optional(),
    long_word_in(UVERBS_ATTR_CREATE_QP_USER_HANDLE),
    Attribute{UVERBS_ATTR_CREATE_QP_CAP, Role::bytes},
    word_in(UVERBS_ATTR_CREATE_QP_TYPE),
    word_in(UVERBS_ATTR_CREATE_QP_FLAGS).optional(),
    word_in(UVERBS_ATTR_CREATE_QP_SOURCE_QPN).optional(),
    events_to(UVERBS_ATTR_CREATE_QP_EVENT_FD),
    bytes_out(UVERBS_ATTR_CREATE_QP_RESP_CAP, offsetof(ib_uverbs_create_qp_resp, max_send_wr),
              sizeof(ib_uverbs_qp_cap)),
    SOFTHCA_OUTPUT(UVERBS_ATTR_CREATE_QP_RESP_QP_NUM, ib_uverbs_create_qp_resp, qpn),
    provider_in,
    provider_out};

Result<Request> parse_create_qp(const Arguments& in) {
  const std::uint32_t type = in.word(UVERBS_ATTR_CREATE_QP_TYPE);
  if (type > UINT8_MAX) return refuse(reasons::InvalidValue{Quantity::qp_type, type});
  // IBV_QP_CREATE_SOURCE_QPN, which is an attribute here.
  const std::uint32_t source_flag = in.has(UVERBS_ATTR_CREATE_QP_SOURCE_QPN) ? 1U << 10 : 0;
  const std::uint32_t flags = in.word(UVERBS_ATTR_CREATE_QP_FLAGS) | source_flag;
  const auto capacity = load_prefix<ib_uverbs_qp_cap>(in.bytes(UVERBS_ATTR_CREATE_QP_CAP));
  const bool spreads = in.has(UVERBS_ATTR_CREATE_QP_IND_TABLE_HANDLE);
  return request_in(ib_uverbs_ex_create_qp{
      .user_handle = in.long_word(UVERBS_ATTR_CREATE_QP_USER_HANDLE),
      .pd_handle = in.word(type == IB_UVERBS_QPT_XRC_TGT ? UVERBS_ATTR_CREATE_QP_XRCD_HANDLE
                                                         : UVERBS_ATTR_CREATE_QP_PD_HANDLE),
      .send_cq_handle = in.word(UVERBS_ATTR_CREATE_QP_SEND_CQ_HANDLE),
      .recv_cq_handle = in.word(UVERBS_ATTR_CREATE_QP_RECV_CQ_HANDLE),
      .srq_handle = in.word(UVERBS_ATTR_CREATE_QP_SRQ_HANDLE),
      .max_send_wr = capacity.max_send_wr,
      .max_recv_wr = capacity.max_recv_wr,
      .max_send_sge = capacity.max_send_sge,
      .max_recv_sge = capacity.max_recv_sge,
      .max_inline_data = capacity.max_inline_data,
      .sq_sig_all = (flags & IB_UVERBS_QP_CREATE_SQ_SIG_ALL) != 0,
      .qp_type = static_cast<std::uint8_t>(type),
      .is_srq = in.has(UVERBS_ATTR_CREATE_QP_SRQ_HANDLE),
      .comp_mask = spreads ? std::uint32_t{IB_UVERBS_CREATE_QP_MASK_IND_TABLE} : 0,
      .create_flags = flags & ~IB_UVERBS_QP_CREATE_SQ_SIG_ALL,
      .rwq_ind_tbl_handle = in.word(UVERBS_ATTR_CREATE_QP_IND_TABLE_HANDLE)});
}

using WqResponse = ib_uverbs_ex_create_wq_resp;
constexpr std::array create_wq{
    Attribute{UVERBS_ATTR_CREATE_WQ_HANDLE, Role::new_handle, true, sizeof(Handle),
              offsetof(WqResponse, wq_handle)},
    handle_in(UVERBS_ATTR_CREATE_WQ_PD_HANDLE),
    handle_in(UVERBS_ATTR_CREATE_WQ_CQ_HANDLE).optional(),
    long_word_in(UVERBS_ATTR_CREATE_WQ_USER_HANDLE),
    word_in(UVERBS_ATTR_CREATE_WQ_TYPE),
    events_to(UVERBS_ATTR_CREATE_WQ_EVENT_FD),
    word_in(UVERBS_ATTR_CREATE_WQ_MAX_WR),
    word_in(UVERBS_ATTR_CREATE_WQ_MAX_SGE),
    word_in(UVERBS_ATTR_CREATE_WQ_FLAGS),
    SOFTHCA_OUTPUT(UVERBS_ATTR_CREATE_WQ_RESP_MAX_WR, WqResponse, max_wr),
    SOFTHCA_OUTPUT(UVERBS_ATTR_CREATE_WQ_RESP_MAX_SGE, WqResponse, max_sge),
    SOFTHCA_OUTPUT(UVERBS_ATTR_CREATE_WQ_RESP_WQ_NUM, WqResponse, wqn).optional(),
    provider_in,
    provider_out};

Result<Request> parse_create_wq(const Arguments& in) {
  return request_in(
      ib_uverbs_ex_create_wq{.wq_type = in.word(UVERBS_ATTR_CREATE_WQ_TYPE),
                             .user_handle = in.long_word(UVERBS_ATTR_CREATE_WQ_USER_HANDLE),
                             .pd_handle = in.word(UVERBS_ATTR_CREATE_WQ_PD_HANDLE),
                             .cq_handle = in.word(UVERBS_ATTR_CREATE_WQ_CQ_HANDLE),
                             .max_wr = in.word(UVERBS_ATTR_CREATE_WQ_MAX_WR),
                             .max_sge = in.word(UVERBS_ATTR_CREATE_WQ_MAX_SGE),
                             .create_flags = in.word(UVERBS_ATTR_CREATE_WQ_FLAGS)});
}

/// libmthca gives it after a creation has failed, and EPROTONOSUPPORT would replace that errno.
constexpr std::array deregister_region{handle_in(UVERBS_ATTR_DESTROY_MR_HANDLE)};

constexpr std::array free_device_memory{handle_in(UVERBS_ATTR_FREE_DM_HANDLE)};

constexpr std::array register_device_memory{
    handle_out(UVERBS_ATTR_REG_DM_MR_HANDLE),
    long_word_in(UVERBS_ATTR_REG_DM_MR_OFFSET),
    long_word_in(UVERBS_ATTR_REG_DM_MR_LENGTH),
    handle_in(UVERBS_ATTR_REG_DM_MR_PD_HANDLE),
    word_in(UVERBS_ATTR_REG_DM_MR_ACCESS_FLAGS),
    handle_in(UVERBS_ATTR_REG_DM_MR_DM_HANDLE),
    SOFTHCA_OUTPUT(UVERBS_ATTR_REG_DM_MR_RESP_LKEY, ib_uverbs_reg_mr_resp, lkey),
    SOFTHCA_OUTPUT(UVERBS_ATTR_REG_DM_MR_RESP_RKEY, ib_uverbs_reg_mr_resp, rkey)};

Result<Request> parse_register_device_memory(const Arguments& in) {
  SOFTHCA_LET(access, access_in(in.word(UVERBS_ATTR_REG_DM_MR_ACCESS_FLAGS)));
  return RegisterDeviceMemory{in.handle(UVERBS_ATTR_REG_DM_MR_PD_HANDLE),
                              in.handle(UVERBS_ATTR_REG_DM_MR_DM_HANDLE),
                              in.long_word(UVERBS_ATTR_REG_DM_MR_OFFSET),
                              in.long_word(UVERBS_ATTR_REG_DM_MR_LENGTH), access};
}

constexpr std::array register_dmabuf{
    handle_out(UVERBS_ATTR_REG_DMABUF_MR_HANDLE),
    handle_in(UVERBS_ATTR_REG_DMABUF_MR_PD_HANDLE),
    long_word_in(UVERBS_ATTR_REG_DMABUF_MR_OFFSET),
    long_word_in(UVERBS_ATTR_REG_DMABUF_MR_LENGTH),
    long_word_in(UVERBS_ATTR_REG_DMABUF_MR_IOVA),
    word_in(UVERBS_ATTR_REG_DMABUF_MR_FD),
    word_in(UVERBS_ATTR_REG_DMABUF_MR_ACCESS_FLAGS),
    SOFTHCA_OUTPUT(UVERBS_ATTR_REG_DMABUF_MR_RESP_LKEY, ib_uverbs_reg_mr_resp, lkey),
    SOFTHCA_OUTPUT(UVERBS_ATTR_REG_DMABUF_MR_RESP_RKEY, ib_uverbs_reg_mr_resp, rkey)};

constexpr std::array advise_regions{
    handle_in(UVERBS_ATTR_ADVISE_MR_PD_HANDLE), word_in(UVERBS_ATTR_ADVISE_MR_ADVICE),
    word_in(UVERBS_ATTR_ADVISE_MR_FLAGS), Attribute{UVERBS_ATTR_ADVISE_MR_SGE_LIST, Role::bytes}};

Result<Request> parse_advise_regions(const Arguments& in) {
  const std::uint32_t advice = in.word(UVERBS_ATTR_ADVISE_MR_ADVICE);
  const std::uint32_t flags = in.word(UVERBS_ATTR_ADVISE_MR_FLAGS);
  const ByteView segments = in.bytes(UVERBS_ATTR_ADVISE_MR_SGE_LIST);
  if (advice > raw(Advice::prefetch_present)) {
    return refuse(reasons::Unsupported{Quantity::flags, advice});
  }
  if (flags > IB_UVERBS_ADVISE_MR_FLAG_FLUSH) {
    return refuse(reasons::InvalidValue{Quantity::flags, flags});
  }
  if (segments.empty() || segments.size() % sizeof(memory::Segment) != 0) {
    return refuse(
        reasons::InvalidValue{Quantity::method_attribute, UVERBS_ATTR_ADVISE_MR_SGE_LIST});
  }
  return AdviseRegions{in.handle(UVERBS_ATTR_ADVISE_MR_PD_HANDLE), static_cast<Advice>(advice),
                       flags != 0, segments};
}

constexpr std::array query_region{
    handle_in(UVERBS_ATTR_QUERY_MR_HANDLE),
    SOFTHCA_OUTPUT(UVERBS_ATTR_QUERY_MR_RESP_LKEY, RegionResponse, lkey),
    SOFTHCA_OUTPUT(UVERBS_ATTR_QUERY_MR_RESP_RKEY, RegionResponse, rkey),
    SOFTHCA_OUTPUT(UVERBS_ATTR_QUERY_MR_RESP_LENGTH, RegionResponse, length),
    SOFTHCA_OUTPUT(UVERBS_ATTR_QUERY_MR_RESP_IOVA, RegionResponse, iova).optional()};

#undef SOFTHCA_OUTPUT

constexpr std::array all{
    CoreMethod{{UVERBS_OBJECT_DEVICE, UVERBS_METHOD_GET_CONTEXT, "ibv_open_device", get_context},
               [](const Arguments& /*in*/) -> Result<Request> {
                 return GetContext{.with_events = false};
               }},
    CoreMethod{
        {UVERBS_OBJECT_DEVICE, UVERBS_METHOD_QUERY_CONTEXT, "ibv_import_device", query_context},
        [](const Arguments& /*in*/) -> Result<Request> { return QueryContext{}; }},
    CoreMethod{{UVERBS_OBJECT_ASYNC_EVENT, UVERBS_METHOD_ASYNC_EVENT_ALLOC, "ibv_open_device",
                open_events},
               [](const Arguments& /*in*/) -> Result<Request> { return OpenEvents{}; }},
    CoreMethod{{UVERBS_OBJECT_CQ, UVERBS_METHOD_CQ_CREATE, "ibv_create_cq", create_cq},
               parse_create_cq},
    CoreMethod{{UVERBS_OBJECT_SRQ, UVERBS_METHOD_SRQ_CREATE, "ibv_create_srq", create_srq},
               parse_create_srq},
    CoreMethod{{UVERBS_OBJECT_QP, UVERBS_METHOD_QP_CREATE, "ibv_create_qp", create_qp},
               parse_create_qp},
    CoreMethod{{UVERBS_OBJECT_WQ, UVERBS_METHOD_WQ_CREATE, "ibv_create_wq", create_wq},
               parse_create_wq},
    CoreMethod{{UVERBS_OBJECT_DM, UVERBS_METHOD_DM_FREE, "ibv_free_dm", free_device_memory},
               [](const Arguments& in) -> Result<Request> {
                 return Destroy{ObjectKind::device_memory, in.handle(UVERBS_ATTR_FREE_DM_HANDLE)};
               }},
    CoreMethod{{UVERBS_OBJECT_MR, UVERBS_METHOD_DM_MR_REG, "ibv_reg_dm_mr", register_device_memory},
               parse_register_device_memory},
    CoreMethod{
        {UVERBS_OBJECT_MR, UVERBS_METHOD_REG_DMABUF_MR, "ibv_reg_dmabuf_mr", register_dmabuf},
        [](const Arguments& in) -> Result<Request> {
          return RegisterDmabuf{in.descriptor(UVERBS_ATTR_REG_DMABUF_MR_FD)};
        }},
    CoreMethod{{UVERBS_OBJECT_MR, UVERBS_METHOD_MR_DESTROY, "ibv_dereg_mr", deregister_region},
               [](const Arguments& in) -> Result<Request> {
                 return Destroy{ObjectKind::region, in.handle(UVERBS_ATTR_DESTROY_MR_HANDLE)};
               }},
    CoreMethod{{UVERBS_OBJECT_MR, UVERBS_METHOD_ADVISE_MR, "ibv_advise_mr", advise_regions},
               parse_advise_regions},
    CoreMethod{{UVERBS_OBJECT_MR, UVERBS_METHOD_QUERY_MR, "ibv_import_mr", query_region},
               [](const Arguments& in) -> Result<Request> {
                 return QueryRegion{in.handle(UVERBS_ATTR_QUERY_MR_HANDLE)};
               }},
};

}  // namespace
}  // namespace methods

std::span<const CoreMethod> core_methods() { return methods::all; }

}  // namespace softhca::uverbs
