#include "preload/obstacles.hpp"

#include <linux/capability.h>
#include <linux/magic.h>
#include <sys/statfs.h>
#include <sys/sysmacros.h>

#include "model/catalog.hpp"
#include "preload/explanations.hpp"
#include "preload/session.hpp"

namespace softhca::preload {
namespace {

constexpr Obstacle controlled_qkey{
    Check::privilege, EPERM,
    "on Linux, ibv_modify_qp fails with EPERM: a Q_Key with its top bit set needs CAP_NET_RAW\n"
    "choose a Q_Key below 0x80000000, or give the program that capability"};
constexpr Obstacle raw_frames{
    Check::privilege, EPERM,
    "on Linux, making a raw packet QP or a flow rule fails with EPERM: it needs CAP_NET_RAW\n"
    "give the program that capability"};
constexpr Obstacle file_on_disk{
    Check::machine, EFAULT,
    "from Linux 6.5 on, ibv_reg_mr fails with EFAULT: the region is writable, and lies in a shared "
    "mapping of a file on disk\nput the file on tmpfs or hugetlbfs, or map it privately"};

constexpr Obstacle path_too_wide{
    Check::machine, 0,
    "on hardware, this QP's full packets are dropped: its path_mtu is above its port's active MTU\n"
    "use at most the active_mtu of ibv_query_port, at both ends"};

bool exceeds_active_mtu(const QpChange& change, adapter::AdapterState& adapter) {
  const adapter::Limits& limits = model::get(adapter.model).limits();
  if (!change.mtu || *change.mtu > limits.mtu || limits.clamps_path_mtu || !change.address ||
      !adapter.has_port(change.address->port)) {
    return false;
  }
  const adapter::PortRecord& port = adapter.port(change.address->port);
  return port.up && *change.mtu > port.mtu;
}

std::optional<Obstacle> without_net_raw(const Obstacle& obstacle) {
  __user_cap_header_struct header{_LINUX_CAPABILITY_VERSION_3, 0};
  std::array<__user_cap_data_struct, _LINUX_CAPABILITY_U32S_3> sets{};
  ::syscall(SYS_capget, &header, sets.data());
  if ((sets[0].effective & CAP_TO_MASK(CAP_NET_RAW)) != 0) return std::nullopt;
  return obstacle;
}

/// Whether the kernel has to know of each write to it. In doubt it does not.
bool is_written_back(const memory::Area& area) {
  if (!area.shared || area.name.starts_with("/dev/")) return false;
  if (major(area.device) != 0) return true;
  struct statfs system {};
  return !area.name.ends_with(" (deleted)") &&
         ::syscall(SYS_statfs, area.name.c_str(), &system) == 0 &&
         (system.f_type == BTRFS_SUPER_MAGIC || system.f_type == NFS_SUPER_MAGIC);
}

}  // namespace

std::optional<Obstacle> obstacle_to(const uverbs::Request& request, adapter::AdapterState& adapter,
                                    std::span<const memory::Area> areas) {
  constexpr std::uint32_t controlled = 1U << 31;
  if (const auto* region = std::get_if<uverbs::RegisterRegion>(&request)) {
    if (adapter::Region::writes(region->access) && std::ranges::any_of(areas, is_written_back)) {
      return file_on_disk;
    }
  } else if (const auto* modify = std::get_if<uverbs::ModifyQp>(&request)) {
    if (raw(modify->change.qkey.value_or(Qkey{})) >= controlled) {
      return without_net_raw(controlled_qkey);
    }
    if (exceeds_active_mtu(modify->change, adapter)) return path_too_wide;
  } else if (const auto* qp = std::get_if<uverbs::CreateQp>(&request)) {
    if (qp->shape.type == QpType::raw_packet) return without_net_raw(raw_frames);
  } else if (std::holds_alternative<uverbs::CreateFlow>(request) ||
             std::holds_alternative<uverbs::CreateRssQp>(request)) {
    return without_net_raw(raw_frames);
  }
  return std::nullopt;
}

void note_once(Session& session, const Obstacle& obstacle) {
  static constinit std::array<const char*, 8> noted{};
  if (std::ranges::count(noted, obstacle.text.data()) != 0) return;
  std::shift_right(noted.begin(), noted.end(), 1);
  noted[0] = obstacle.text.data();
  explanations::tell(session, session.engine().site().locker.self, engine::Tone::note,
                     obstacle.text);
}

}  // namespace softhca::preload
