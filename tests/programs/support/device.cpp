#include "programs/support/device.hpp"

#include <fstream>

namespace programs {
namespace {

using DeviceList = std::unique_ptr<ibv_device*[], decltype(&ibv_free_device_list)>;

DeviceList list_devices() {
  DeviceList list(ibv_get_device_list(nullptr), ibv_free_device_list);
  if (!list || list[0] == nullptr) give_up("no device: start these tests with `softhca run`");
  return list;
}

Link link_of(const ibv_port_attr& port) {
  return port.link_layer == IBV_LINK_LAYER_ETHERNET ? Link::roce : Link::infiniband;
}

}  // namespace

Owned<ibv_context> open_device(const std::string& name) {
  const DeviceList list = list_devices();
  for (ibv_device** device = list.get(); *device != nullptr; ++device) {
    if (name == ibv_get_device_name(*device)) return own(ibv_open_device(*device));
  }
  give_up("no device is called " + name);
}

std::vector<Port> ports_of(Link link) {
  std::vector<Port> ports;
  const DeviceList list = list_devices();
  for (ibv_device** device = list.get(); *device != nullptr; ++device) {
    const auto context = own(ibv_open_device(*device));
    ibv_device_attr limits{};
    must(ibv_query_device(context.get(), &limits));
    for (std::uint8_t number = 1; number <= limits.phys_port_cnt; ++number) {
      ibv_port_attr port{};
      must(ibv_query_port(context.get(), number, &port));
      if (link_of(port) == link) ports.push_back({ibv_get_device_name(*device), number});
    }
  }
  return ports;
}

Port any_port() { return {ibv_get_device_name(list_devices()[0]), 1}; }

Device::Device(const Port& where)
    : port(where), context_(open_device(where.device)), pd_(own(ibv_alloc_pd(context()))) {
  must(ibv_query_device(context(), &limits));
}

Link Device::link() const { return link_of(query_port()); }

ibv_port_attr Device::query_port() const {
  ibv_port_attr attributes{};
  must(ibv_query_port(context(), port.number, &attributes));
  return attributes;
}

bool Device::offers(ibv_qp_type type) const {
  if (type == IBV_QPT_RC) return true;
  const auto cq = create_cq(1);
  ibv_qp_init_attr shape{
      .send_cq = cq.get(), .recv_cq = cq.get(), .cap = {1, 1, 1, 1, 0}, .qp_type = type};
  const int error = error_of(ibv_create_qp(pd(), &shape));
  if (error != EOPNOTSUPP) must(error);
  return error == 0;
}

PortAddress Device::address() const {
  PortAddress own_address{.lid = query_port().lid};
  must(ibv_query_gid(context(), port.number, gid_index, &own_address.gid));
  return own_address;
}

ibv_ah_attr Device::path_to(const PortAddress& peer, bool global) const {
  ibv_ah_attr path{.dlid = peer.lid, .port_num = port.number};
  if (global || link() == Link::roce) {
    path.is_global = 1;
    path.grh = {
        .dgid = peer.gid, .sgid_index = static_cast<std::uint8_t>(gid_index), .hop_limit = 64};
  }
  return path;
}

Owned<ibv_mr> Device::register_memory(Bytes bytes, unsigned access) const {
  return own(ibv_reg_mr(pd(), bytes.data(), bytes.size(), access));
}

Owned<ibv_cq> Device::create_cq(int entries, ibv_comp_channel* channel) const {
  return own(ibv_create_cq(context(), entries, nullptr, channel, 0));
}

Owned<ibv_srq> Device::create_srq(std::uint32_t requests, std::uint32_t segments) const {
  ibv_srq_init_attr shape{.attr = {.max_wr = requests, .max_sge = segments}};
  return own(ibv_create_srq(pd(), &shape));
}

Owned<ibv_ah> Device::create_ah(ibv_ah_attr path) const { return own(ibv_create_ah(pd(), &path)); }

ibv_async_event Device::next_event(Caller caller) const {
  if (!has_event(patience)) give_up("no asynchronous event came", caller);
  ibv_async_event event{};
  must(ibv_get_async_event(context(), &event), caller);
  ibv_ack_async_event(&event);
  return event;
}

bool Device::has_event(std::chrono::milliseconds limit) const {
  return readable(context()->async_fd, limit);
}

std::uint64_t Device::counter(const std::string& name) const {
  const std::string folder =
      "/sys/class/infiniband/" + port.device + "/ports/" + std::to_string(port.number);
  for (const char* group : {"/counters/", "/hw_counters/"}) {
    std::uint64_t value = 0;
    if (std::ifstream(folder + group + name) >> value) return value;
  }
  give_up(folder + " has no counter " + name);
}

ibv_wc next_completion(ibv_cq* cq, Caller caller) {
  ibv_wc completion{};
  int count = 0;
  eventually([&] { return (count = ibv_poll_cq(cq, 1, &completion)) != 0; });
  if (count != 1) give_up(count == 0 ? "no completion came" : "the poll failed", caller);
  return completion;
}

bool stays_empty(ibv_cq* cq, std::chrono::milliseconds limit) {
  ibv_wc completion{};
  return !eventually([&] { return ibv_poll_cq(cq, 1, &completion) != 0; }, limit);
}

}  // namespace programs
