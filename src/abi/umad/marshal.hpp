// The kernel's umad structures, to and from the MAD clients' own.
#pragma once

#include <rdma/ib_user_mad.h>

#include "subnet/clients.hpp"

namespace softhca::umad {

static_assert(sizeof(ib_user_mad_hdr) == 64 && sizeof(ib_user_mad_hdr_old) == 56);
static_assert(sizeof(ib_user_mad_reg_req) == 28 && sizeof(ib_user_mad_reg_req2) == 40);

/// The older request, as the newer one would say it.
ib_user_mad_reg_req2 widened(const ib_user_mad_reg_req& request);
Result<subnet::Registration> registration_of(const ib_user_mad_reg_req2& request,
                                             adapter::PortAddress port);

subnet::MadAddress mad_address_of(const ib_user_mad_hdr& header, adapter::PortAddress port);
/// With the address filled in.
ib_user_mad_hdr header_of(const subnet::MadAddress& mad_address);

}  // namespace softhca::umad
