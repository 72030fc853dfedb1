#include "abi/netlink/commands.hpp"

#include <linux/netlink.h>
#include <rdma/rdma_netlink.h>

#include "abi/netlink/devlink.hpp"
#include "base/result.hpp"

namespace softhca::netlink {
namespace {

/// The attributes of each message of a reply.
using Parts = std::vector<Attributes>;

struct ResourceNames {
  ResourceKind kind;
  const char* name;
  std::uint16_t command, table, entry, number;
};

constexpr std::array<ResourceNames, 7> resource_names{{
    {ResourceKind::pd, "pd", RDMA_NLDEV_CMD_RES_PD_GET, RDMA_NLDEV_ATTR_RES_PD,
     RDMA_NLDEV_ATTR_RES_PD_ENTRY, RDMA_NLDEV_ATTR_RES_PDN},
    {ResourceKind::cq, "cq", RDMA_NLDEV_CMD_RES_CQ_GET, RDMA_NLDEV_ATTR_RES_CQ,
     RDMA_NLDEV_ATTR_RES_CQ_ENTRY, RDMA_NLDEV_ATTR_RES_CQN},
    {ResourceKind::qp, "qp", RDMA_NLDEV_CMD_RES_QP_GET, RDMA_NLDEV_ATTR_RES_QP,
     RDMA_NLDEV_ATTR_RES_QP_ENTRY, RDMA_NLDEV_ATTR_RES_LQPN},
    {ResourceKind::cm_id, "cm_id", RDMA_NLDEV_CMD_RES_CM_ID_GET, RDMA_NLDEV_ATTR_RES_CM_ID,
     RDMA_NLDEV_ATTR_RES_CM_ID_ENTRY, RDMA_NLDEV_ATTR_RES_CM_IDN},
    {ResourceKind::mr, "mr", RDMA_NLDEV_CMD_RES_MR_GET, RDMA_NLDEV_ATTR_RES_MR,
     RDMA_NLDEV_ATTR_RES_MR_ENTRY, RDMA_NLDEV_ATTR_RES_MRN},
    {ResourceKind::ctx, "ctx", RDMA_NLDEV_CMD_RES_CTX_GET, RDMA_NLDEV_ATTR_RES_CTX,
     RDMA_NLDEV_ATTR_RES_CTX_ENTRY, RDMA_NLDEV_ATTR_RES_CTXN},
    {ResourceKind::srq, "srq", RDMA_NLDEV_CMD_RES_SRQ_GET, RDMA_NLDEV_ATTR_RES_SRQ,
     RDMA_NLDEV_ATTR_RES_SRQ_ENTRY, RDMA_NLDEV_ATTR_RES_SRQN},
}};

tl::unexpected<Reason> fail_with(int error) { return refuse(reasons::SystemError{error}); }

class Request {
 public:
  Request(const Inventory& inventory, const DeviceSet& visible, ByteView attributes)
      : inventory_(inventory), visible_(visible), attributes_(attributes) {}

  [[nodiscard]] Result<Parts> dump(unsigned command) const {
    switch (command) {
      case RDMA_NLDEV_CMD_GET: return each_device(&Request::device_part);
      case RDMA_NLDEV_CMD_RES_GET: return each_device(&Request::summary);
      case RDMA_NLDEV_CMD_PORT_GET: return each_port();
      // No counter set is ever bound to a QP or a region.
      case RDMA_NLDEV_CMD_STAT_GET: return device().map([](auto) { return Parts{}; });
      default: break;
    }
    const auto* names = std::ranges::find(resource_names, command, &ResourceNames::command);
    if (names == resource_names.end()) return fail_with(EINVAL);
    return each_resource(*names);
  }

  [[nodiscard]] Result<Attributes> get(unsigned command) const {
    switch (command) {
      case RDMA_NLDEV_CMD_GET: return device().map([&](auto index) { return device_part(index); });
      case RDMA_NLDEV_CMD_RES_GET: return device().map([&](auto index) { return summary(index); });
      case RDMA_NLDEV_CMD_PORT_GET: return one_port();
      case RDMA_NLDEV_CMD_GET_CHARDEV: return node();
      case RDMA_NLDEV_CMD_STAT_GET: return statistics(false);
      case RDMA_NLDEV_CMD_STAT_GET_STATUS: return statistics(true);
      case RDMA_NLDEV_CMD_SYS_GET:
        // Devices are shared among network namespaces, and a child of fork gets copies of pages.
        return Attributes()
            .add_u8(RDMA_NLDEV_SYS_ATTR_NETNS_MODE, 1)
            .add_u8(RDMA_NLDEV_SYS_ATTR_COPY_ON_FORK, 1);
      case RDMA_NLDEV_CMD_SET:
      case RDMA_NLDEV_CMD_NEWLINK:
      case RDMA_NLDEV_CMD_DELLINK:
      case RDMA_NLDEV_CMD_SYS_SET:
      case RDMA_NLDEV_CMD_STAT_SET:
      case RDMA_NLDEV_CMD_STAT_DEL:
      case RDMA_NLDEV_CMD_RES_QP_GET_RAW:
      case RDMA_NLDEV_CMD_RES_CQ_GET_RAW:
      case RDMA_NLDEV_CMD_RES_MR_GET_RAW: return fail_with(EPERM);
      default: break;
    }
    const auto* names = std::ranges::find(resource_names, command, &ResourceNames::command);
    if (names == resource_names.end()) return fail_with(EINVAL);
    return one_resource(*names);
  }

  [[nodiscard]] Result<> add_link(LinkEditor& links) const {
    const std::string_view name = find_text(attributes_, RDMA_NLDEV_ATTR_DEV_NAME);
    const std::string_view type = find_text(attributes_, RDMA_NLDEV_ATTR_LINK_TYPE);
    const std::string_view interface = find_text(attributes_, RDMA_NLDEV_ATTR_NDEV_NAME);
    if (name.empty() || type.empty() || interface.empty()) return fail_with(EINVAL);
    return links.add_link(name, type, interface);
  }

  [[nodiscard]] Result<> delete_link(LinkEditor& links) const {
    SOFTHCA_LET(index, device());
    return links.delete_link(index);
  }

 private:
  [[nodiscard]] bool has(std::uint16_t type) const {
    return find_attribute(attributes_, type).has_value();
  }

  [[nodiscard]] bool shows(std::uint32_t device) const {
    return device < inventory_.device_count() && visible_.has(device) && inventory_.present(device);
  }

  [[nodiscard]] Result<std::uint32_t> device() const {
    const auto index = find_u32(attributes_, RDMA_NLDEV_ATTR_DEV_INDEX);
    if (index && *index < inventory_.device_count() && shows(inventory_.shown_index(*index))) {
      return inventory_.shown_index(*index);
    }
    return fail_with(EINVAL);
  }

  [[nodiscard]] Result<PortNumber> port(std::uint32_t device) const {
    const std::uint32_t number = find_u32(attributes_, RDMA_NLDEV_ATTR_PORT_INDEX).value_or(0);
    if (number == 0 || number > inventory_.port_count(device)) return fail_with(EINVAL);
    return static_cast<PortNumber>(number);
  }

  [[nodiscard]] Result<PortNumber> port_or_zero(std::uint32_t device) const {
    return has(RDMA_NLDEV_ATTR_PORT_INDEX) ? port(device) : PortNumber{0};
  }

  [[nodiscard]] Attributes about(std::uint32_t device, PortNumber port = 0) const {
    Attributes part;
    part.add_u32(RDMA_NLDEV_ATTR_DEV_INDEX, inventory_.shown_index(device))
        .add_text(RDMA_NLDEV_ATTR_DEV_NAME, inventory_.name(device));
    return port != 0 ? part.add_u32(RDMA_NLDEV_ATTR_PORT_INDEX, port) : part;
  }

  [[nodiscard]] Parts each_device(Attributes (Request::*describe)(std::uint32_t) const) const {
    Parts parts;
    for (std::uint32_t index = 0; index < inventory_.device_count(); ++index) {
      if (shows(index)) parts.push_back((this->*describe)(index));
    }
    return parts;
  }

  /// In place of a port's number it has their count.
  [[nodiscard]] Attributes device_part(std::uint32_t device) const {
    return about(device, inventory_.port_count(device)).append(inventory_.describe_device(device));
  }

  [[nodiscard]] Result<Attributes> one_port() const {
    SOFTHCA_LET(index, device());
    SOFTHCA_LET(number, port(index));
    return about(index, number).append(inventory_.describe_port(index, number));
  }

  [[nodiscard]] Result<Parts> each_port() const {
    SOFTHCA_LET(index, device());
    Parts parts;
    for (PortNumber number = 1; number <= inventory_.port_count(index); ++number) {
      parts.push_back(about(index, number).append(inventory_.describe_port(index, number)));
    }
    return parts;
  }

  [[nodiscard]] Result<Attributes> node() const {
    const std::string_view type = find_text(attributes_, RDMA_NLDEV_ATTR_CHARDEV_TYPE);
    if (type.empty()) return fail_with(EINVAL);
    std::optional<Attributes> found;
    if (has(RDMA_NLDEV_ATTR_DEV_INDEX)) {
      SOFTHCA_LET(index, device());
      SOFTHCA_LET(number, port_or_zero(index));
      found = inventory_.describe_node(type, index, number);
    } else {
      found = inventory_.describe_node(type, std::nullopt, 0);
    }
    if (!found) return fail_with(ENOENT);
    return *found;
  }

  /// With `only_names`, Linux would also mark the counters that can be switched off.
  [[nodiscard]] Result<Attributes> statistics(bool only_names) const {
    SOFTHCA_LET(index, device());
    SOFTHCA_LET(number, port(index));
    if (!only_names && has(RDMA_NLDEV_ATTR_STAT_RES)) {
      if (has(RDMA_NLDEV_ATTR_STAT_COUNTER_ID)) return fail_with(ENOENT);
      return about(index, number).add_u32(RDMA_NLDEV_ATTR_STAT_MODE, RDMA_COUNTER_MODE_NONE);
    }
    Attributes table;
    std::uint32_t position = 0;
    for (const Counter& counter : inventory_.counters(index, number)) {
      Attributes entry;
      entry.add_text(RDMA_NLDEV_ATTR_STAT_HWCOUNTER_ENTRY_NAME, counter.name);
      if (only_names) {
        entry.add_u32(RDMA_NLDEV_ATTR_STAT_HWCOUNTER_INDEX, position++);
      } else {
        entry.add_u64(RDMA_NLDEV_ATTR_STAT_HWCOUNTER_ENTRY_VALUE, counter.value);
      }
      table.nest(RDMA_NLDEV_ATTR_STAT_HWCOUNTER_ENTRY, entry);
    }
    return about(index, number).nest(RDMA_NLDEV_ATTR_STAT_HWCOUNTERS, table);
  }

  [[nodiscard]] Attributes summary(std::uint32_t device) const {
    Attributes table;
    for (const ResourceNames& names : resource_names) {
      table.nest(RDMA_NLDEV_ATTR_RES_SUMMARY_ENTRY,
                 Attributes()
                     .add_text(RDMA_NLDEV_ATTR_RES_SUMMARY_ENTRY_NAME, names.name)
                     .add_u64(RDMA_NLDEV_ATTR_RES_SUMMARY_ENTRY_CURR,
                              inventory_.resources(device, names.kind).size()));
    }
    return about(device).nest(RDMA_NLDEV_ATTR_RES_SUMMARY, table);
  }

  /// Those of the port, if the request names one and the kind has ports; by their numbers.
  [[nodiscard]] Result<std::vector<Resource>> resources(std::uint32_t device,
                                                        const ResourceNames& names) const {
    SOFTHCA_LET(number, port_or_zero(device));
    std::vector<Resource> all = inventory_.resources(device, names.kind);
    if (number != 0 && (names.kind == ResourceKind::qp || names.kind == ResourceKind::cm_id)) {
      std::erase_if(all, [&](const Resource& resource) { return resource.port != number; });
    }
    std::ranges::sort(all, {}, &Resource::number);
    for (Resource& resource : all) {
      resource.attributes.add_u32(names.number, resource.number);
      if (resource.port != 0)
        resource.attributes.add_u32(RDMA_NLDEV_ATTR_PORT_INDEX, resource.port);
    }
    return all;
  }

  [[nodiscard]] Result<Attributes> one_resource(const ResourceNames& names) const {
    SOFTHCA_LET(index, device());
    SOFTHCA_LET(all, resources(index, names));
    const auto number = find_u32(attributes_, names.number);
    if (!number) return fail_with(EINVAL);
    const auto found = std::ranges::find(all, *number, &Resource::number);
    if (found == all.end()) return fail_with(ENOENT);
    return about(index).append(found->attributes);
  }

  [[nodiscard]] Result<Parts> each_resource(const ResourceNames& names) const {
    SOFTHCA_LET(index, device());
    SOFTHCA_LET(all, resources(index, names));
    Parts parts;
    Attributes table;
    for (const Resource& resource : all) {
      table.nest(names.entry, resource.attributes);
      // That leaves room for one more entry, and the headers.
      if (table.bytes().size() < max_reply_size * 3 / 4 && &resource != &all.back()) continue;
      parts.push_back(about(index).nest(names.table, std::exchange(table, {})));
    }
    return parts;
  }

  const Inventory& inventory_;
  const DeviceSet& visible_;
  ByteView attributes_;
};

class Replies {
 public:
  explicit Replies(std::uint32_t port_id) : port_id_(port_id) {}

  /// The parts of a dump share datagrams.
  void add(const nlmsghdr& request, std::uint16_t type, std::uint16_t flags, ByteView payload) {
    const nlmsghdr header{static_cast<std::uint32_t>(sizeof header + payload.size()), type, flags,
                          request.nlmsg_seq, port_id_};
    const bool shares = std::exchange(in_dump_, flags == NLM_F_MULTI && type != NLMSG_DONE);
    if (!shares || datagrams.back().size() + header.nlmsg_len > max_reply_size) {
      datagrams.emplace_back();
    }
    for (const ByteView part : {bytes_in(header), payload}) {
      datagrams.back().insert(datagrams.back().end(), part.begin(), part.end());
    }
  }

  void acknowledge(const nlmsghdr& request, int error) {
    if (error == 0 && (request.nlmsg_flags & NLM_F_ACK) == 0) return;
    add(request, NLMSG_ERROR, NLM_F_CAPPED, bytes_in(nlmsgerr{-error, request}));
  }

  std::vector<Bytes> datagrams;
  bool has_dumped = false;

 private:
  std::uint32_t port_id_;
  bool in_dump_ = false;
};

Result<> execute(const nlmsghdr& header, const Request& request, Replies& replies,
                 LinkEditor* links) {
  if ((header.nlmsg_flags & NLM_F_REQUEST) == 0 || header.nlmsg_type < NLMSG_MIN_TYPE) {
    replies.acknowledge(header, 0);
    return {};
  }
  if (RDMA_NL_GET_CLIENT(header.nlmsg_type) != RDMA_NL_NLDEV) return fail_with(EINVAL);
  const unsigned command = RDMA_NL_GET_OP(header.nlmsg_type);
  if (links != nullptr &&
      (command == RDMA_NLDEV_CMD_NEWLINK || command == RDMA_NLDEV_CMD_DELLINK)) {
    SOFTHCA_TRY(command == RDMA_NLDEV_CMD_NEWLINK ? request.add_link(*links)
                                                  : request.delete_link(*links));
    replies.acknowledge(header, 0);
    return {};
  }
  if ((header.nlmsg_flags & NLM_F_DUMP) == 0) {
    SOFTHCA_LET(part, request.get(command));
    replies.add(header, header.nlmsg_type, 0, part.bytes());
    replies.acknowledge(header, 0);
    return {};
  }
  // As on Linux, a socket has one dump at a time.
  if (std::exchange(replies.has_dumped, true)) return fail_with(EBUSY);
  SOFTHCA_LET(parts, request.dump(command));
  for (const Attributes& part : parts) {
    replies.add(header, header.nlmsg_type, NLM_F_MULTI, part.bytes());
  }
  replies.add(header, NLMSG_DONE, NLM_F_MULTI, bytes_in(std::int32_t{0}));
  return {};
}

Result<> execute_devlink(const nlmsghdr& header, const std::vector<std::string>& devices,
                         ByteView body, Replies& replies) {
  const bool dumps = (header.nlmsg_flags & NLM_F_DUMP) == NLM_F_DUMP;
  SOFTHCA_LET(parts, answer_devlink(devices, header.nlmsg_type, dumps, body));
  for (const Bytes& part : parts) {
    replies.add(header, header.nlmsg_type, dumps ? NLM_F_MULTI : 0, part);
  }
  if (dumps) {
    replies.add(header, NLMSG_DONE, NLM_F_MULTI, bytes_in(std::int32_t{0}));
  } else {
    replies.acknowledge(header, 0);
  }
  return {};
}

}  // namespace

std::vector<Bytes> answer(const Inventory& inventory, const control::NetlinkOpening& asker,
                          ByteView datagram, LinkEditor* links) {
  Replies replies(asker.port_id);
  for (std::size_t count = 0; datagram.size() >= sizeof(nlmsghdr); ++count) {
    const auto header = load<nlmsghdr>(datagram.data());
    if (header.nlmsg_len < sizeof header || header.nlmsg_len > datagram.size()) break;
    const ByteView body = datagram.first(header.nlmsg_len).subspan(sizeof header);
    const Result<> done =
        count >= max_messages ? fail_with(ENOBUFS)
        : asker.devlink != 0
            ? execute_devlink(header, devlink_devices(inventory, asker.devices), body, replies)
            : execute(header, Request(inventory, asker.devices, body), replies, links);
    if (!done) replies.acknowledge(header, done.error().error_number());
    datagram =
        datagram.subspan(std::min<std::size_t>(NLMSG_ALIGN(header.nlmsg_len), datagram.size()));
  }
  return std::move(replies.datagrams);
}

}  // namespace softhca::netlink
