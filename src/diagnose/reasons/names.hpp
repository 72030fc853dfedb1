// The words for the project's enumerations, as verbs.h spells them where it has one. The
// preload library links them too, so they do without fmt.
#pragma once

#include <string>
#include <string_view>

#include "softhca/reason.hpp"

namespace softhca::explain {

std::string_view name_of(ObjectKind kind);
std::string_view name_of(Quantity quantity);
std::string_view name_of(QpType type);
std::string_view name_of(QpState state);
std::string_view name_of(Opcode opcode);
std::string_view name_of(Status status);
std::string_view name_of(LinkLayer link_layer);
std::string_view name_of(KeyFault fault);
std::string_view name_of(WindowFault fault);
/// As in "RDMA write".
std::string_view operation_name(Opcode opcode);
/// As in "RDMA_CM_EVENT_REJECTED".
std::string cm_event_name(std::uint32_t type);
/// Which call of librdmacm it is, and what state that needs.
std::string_view precondition_of(CmCall call);
std::string names_in(Access access);
/// The bits of an ibv_qp_attr_mask.
std::string attribute_names(std::uint32_t mask);
/// In IPv6 notation.
std::string text_of(const Gid& gid);
/// The same, but a mapped IPv4 address in its own notation.
std::string address_text(const Gid& address);

}  // namespace softhca::explain
