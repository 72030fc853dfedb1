// What both encodings of a command say alike. The ioctl one fills in the structs of `write`.
#pragma once

#include <rdma/ib_user_verbs.h>

#include "abi/uverbs/requests.hpp"

namespace softhca::uverbs {

Result<Access> access_in(std::uint32_t flags);

Result<Request> request_in(const ib_uverbs_ex_create_cq& fields);
Result<Request> request_in(const ib_uverbs_create_xsrq& fields);
Result<Request> request_in(const ib_uverbs_ex_create_qp& fields);
Result<Request> request_in(const ib_uverbs_ex_create_wq& fields);

}  // namespace softhca::uverbs
