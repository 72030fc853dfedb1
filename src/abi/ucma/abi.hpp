// The structures of /dev/infiniband/rdma_cm: the kernel's header, and what is newer than it.
#pragma once

#include <netinet/in.h>  // Before the kernel's headers, which then leave its structures alone.

#include <rdma/rdma_user_cm.h>

#include <array>
#include <cstddef>
#include <cstdint>

namespace softhca::ucma {

inline constexpr std::uint32_t resolve_service_command = 23;
inline constexpr std::uint32_t write_event_command = 24;

/// Queues an event of the program's own.
struct WriteEventCommand {
  std::uint32_t id;
  std::uint32_t reserved;
  std::uint32_t event;
  std::uint32_t status;
  std::uint64_t argument;
};

inline constexpr std::uint32_t user_event = 18;
inline constexpr std::uint32_t library_event = 19;

/// Follows a DESTROY_ID that is to fail with EBUSY while the id has unread events.
inline constexpr std::byte spare_unread_events{1};

/// How many unread events an id may have when its program adds one.
inline constexpr std::uint32_t max_written_events = 65536;
/// Far above any command's size.
inline constexpr std::uint32_t max_command_size = 4096;
/// The longest value of an option: 56 paths.
inline constexpr std::uint32_t max_option_size = 4096;

static_assert(sizeof(rdma_ucm_cmd_hdr) == 8);
static_assert(sizeof(rdma_ucm_bind) == 136);
static_assert(sizeof(rdma_ucm_resolve_addr) == 272);
static_assert(sizeof(rdma_ucm_query_route_resp) == 208);
static_assert(sizeof(rdma_ucm_query_addr_resp) == 280);
static_assert(sizeof(rdma_ucm_query_path_resp) == 8);
static_assert(sizeof(rdma_ucm_connect) == 288);
static_assert(sizeof(rdma_ucm_accept) == 296);
static_assert(sizeof(rdma_ucm_event_resp) == 336);
static_assert(sizeof(ib_uverbs_qp_attr) == 144);

}  // namespace softhca::ucma
