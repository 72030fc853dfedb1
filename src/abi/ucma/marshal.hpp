// Between the structures of the rdma_cm device and the connection manager's own types.
#pragma once

#include "abi/ucma/abi.hpp"
#include "cm/rdma_cm/id.hpp"

namespace softhca::ucma {

/// The socket address at the start of `storage`, whose family must fit there. If the command
/// states a size, that must be the family's.
Result<cm::Endpoint> read_endpoint(ByteView storage, std::optional<std::size_t> stated_size = {});
/// Empty, for an endpoint without a family.
Bytes socket_address(const cm::Endpoint& endpoint);

cm::ConnectionOffer read_offer(const rdma_ucm_conn_param& parameters, const rdma_ucm_ece& ece);

/// All but the uid and the id. The QP type decides the form of the parameters.
rdma_ucm_event_resp event_response(const cm::IdEvent& event, QpType type);
ib_uverbs_qp_attr qp_attributes(const QpChange& change);

// The answers to the queries.
rdma_ucm_query_addr_resp address_response(const mad::Network& network, const cm::Id& id);
rdma_ucm_query_addr_resp gid_response(const mad::Network& network, const cm::Id& id);
rdma_ucm_query_route_resp route_response(const mad::Network& network, const cm::Id& id);
/// With as many paths as `room` holds.
Bytes path_response(const cm::Id& id, std::size_t room);

/// The first of the records that is a primary path in both directions.
Result<wire::PathRecord> read_path(ByteView records);

}  // namespace softhca::ucma
