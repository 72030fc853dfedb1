// The larger structs of the uverbs ABI, to and from the project's own.
#pragma once

#include <rdma/ib_user_verbs.h>

#include "adapter/adapter.hpp"

namespace softhca::uverbs {

/// The adapter's time stamps count nanoseconds.
inline constexpr std::uint64_t clock_khz = 1'000'000;

Address address_in(const ib_uverbs_ah_attr& in);
Result<QpChange> change_in(const ib_uverbs_modify_qp& command);
Result<FlowRule> rule_in(const ib_uverbs_flow_attr& attributes, ByteView specifications);

ib_uverbs_query_qp_resp response_for(const QpAttributes& attributes);
ib_uverbs_ex_query_device_resp response_for(adapter::Adapter& adapter);
ib_uverbs_query_port_resp response_for(const adapter::Port& port, const adapter::Limits& limits);

}  // namespace softhca::uverbs
