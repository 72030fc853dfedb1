#include "adapter/adapter.hpp"

#include "adapter/qp_core.hpp"
#include "adapter/queues.hpp"

namespace softhca::adapter {
namespace {

// The low numbers of each table belong to the firmware.
constexpr std::uint32_t first_domain = 4;
using memory::domain_capacity;
constexpr std::uint32_t first_key = 256;
constexpr std::uint32_t first_cq = 128;
constexpr std::uint32_t first_srq = 64;

// Reserved regions lie at the top of the QP numbers, largest first.
std::uint32_t end_of_qps(const AdapterState& state) { return state.qp_index_mask + 1; }
std::uint32_t first_steering_qp(const AdapterState& state) { return end_of_qps(state) - 512; }
std::uint32_t first_port_address_qp(const AdapterState& state) { return end_of_qps(state) - 768; }

/// The functions of an adapter have one space of each kind of number, and each an equal part of it
/// as its quota.
NumberPool share_of(const AdapterState& state, ObjectKind kind, std::uint32_t first,
                    std::uint32_t end, AllocationGate& gate) {
  const std::uint32_t quota = (end - first) / (1U + state.virtual_functions);
  const std::uint32_t start = first + quota * state.function();
  return {kind, start, start + quota, gate};
}

NumberPool ordinary_qps(const AdapterState& state, const Model& model, AllocationGate& gate) {
  if (model.identity().closed_network) {
    const std::uint32_t first = first_closed_network_qp(state.index);
    return {ObjectKind::queue_pair, first, first + closed_network_quota, gate};
  }
  return share_of(state, ObjectKind::queue_pair, state.first_ordinary_qp(),
                  std::min(first_port_address_qp(state), model.limits().qp_numbers), gate);
}

std::uint32_t end_of_domains(const Model& model) {
  return model.identity().closed_network ? first_domain + closed_network_quota : domain_capacity;
}

}  // namespace

Adapter::Adapter(const Site& site, AdapterState& state, const Model& model, std::string name,
                 std::span<const LinkLayer> ports)
    : domain_numbers(share_of(state, ObjectKind::protection_domain, first_domain,
                              end_of_domains(model), gate)),
      xrc_domain_numbers(share_of(state, ObjectKind::xrc_domain, 1, domain_capacity, gate)),
      key_numbers(share_of(state, ObjectKind::region, first_key,
                           std::min(memory::key_capacity, model.limits().key_numbers), gate)),
      cq_numbers(share_of(state, ObjectKind::completion_queue, first_cq, cq_capacity, gate)),
      srq_numbers(share_of(state, ObjectKind::shared_receive_queue, first_srq,
                           std::min(srq_capacity, model.limits().srq_numbers), gate)),
      qp_numbers(ordinary_qps(state, model, gate)),
      steering_qp_numbers(share_of(state, ObjectKind::queue_pair, first_steering_qp(state),
                                   end_of_qps(state), gate)),
      key_memory(site.fabric, state.keys.entries, gate, bytes_in(state.keys.layouts)),
      cq_memory(site.fabric, state.cqs, gate),
      srq_memory(site.fabric, state.srqs, gate),
      qp_memory(site.fabric, state.qps, gate, bytes_in(state.atomic_histories)),
      address_numbers(ObjectKind::address_handle, 1,
                      std::min(model.limits().address_handles + 1, address_capacity), gate),
      address_memory(site.fabric, state.addresses, gate),
      multicast(state.multicast, model.limits(), gate),
      device_pages(ObjectKind::device_memory, 0,
                   static_cast<std::uint32_t>(model.limits().device_memory / page_size()), gate),
      key_parts(ObjectKind::indirect_key, 0, static_cast<std::uint32_t>(state.keys.parts.size()),
                gate),
      spreading_rows(ObjectKind::indirection_table, 0,
                     static_cast<std::uint32_t>(state.steering.spreading_rows.size()), gate),
      site_(site),
      state_(state),
      model_(model),
      name_(std::move(name)) {
  state.guid = Guid{std::uint64_t{model.identity().vendor_id} << 40 | 0x0300500000ULL |
                    (state.index + 1ULL) << 8};
  state.guid = Guid{raw(state.guid) ^ std::uint64_t{site.fabric.state().network.host_number} << 17};
  state.closed_network = model.identity().closed_network;
  if (const std::uint32_t key = model.limits().null_key) {
    state.keys[memory::index_of_key(key)].kind = memory::KeyKind::null;
    state.keys[memory::index_of_key(key)].key.store(key);
  }
  state.port_count = static_cast<std::uint8_t>(ports.size());
  for (const LinkLayer link_layer : ports) {
    ports_.emplace_back(*this, ports_.size() + 1, link_layer);
  }
}

std::uint16_t Adapter::pci_device() const {
  const Identity& identity = model_.identity();
  return state_.is_virtual() ? identity.virtual_pci_device : identity.pci_device;
}

Guid Adapter::system_image_guid() const { return site_.fabric.adapters()[state_.physical].guid; }

Result<Port*> Adapter::port(std::uint32_t number) {
  if (number == 0) return refuse(reasons::InvalidValue{Quantity::port, number});
  SOFTHCA_TRY(at_most(Quantity::port, number, ports_.size()));
  return &ports_[number - 1];
}

Result<> Adapter::check(const Address& address) {
  SOFTHCA_LET(from, port(address.port));
  if (!address.global) {
    return from->ethernet() ? refuse(reasons::GrhRequired{address.port}) : Result<>{};
  }
  const std::uint8_t index = address.global->source_gid_index;
  SOFTHCA_TRY(at_most(Quantity::gid_index, index, from->gids().size() - 1));
  const GidEntry& source = from->gids()[index];
  if (source.gid.empty()) return refuse(reasons::EmptyGidEntry{address.port, index});
  const Gid& destination = address.global->destination;
  if (from->ethernet() &&
      (destination.empty() || (source.type == GidType::roce_v2 && !destination.multicast() &&
                               source.gid.ipv4() != destination.ipv4()))) {
    return refuse(reasons::InvalidValue{Quantity::gid_family, index});
  }
  return {};
}

Result<> Adapter::check_alive() const {
  if (failed_) return refuse(reasons::DeviceFailed{});
  return {};
}

void Adapter::fail() {
  if (std::exchange(failed_, true)) return;
  for (const auto& [index, qp] : qps) qp->fail();
  broadcast(EventType::device_fatal);
  for (Adapter* function : virtual_functions) function->fail();
}

void Adapter::broadcast(EventType type, PortNumber port) {
  if (!present_) return;
  for (Context* context : contexts) context->post({.type = type, .port = port});
}

void Adapter::report_qp_events(std::uint32_t index) {
  if (const auto found = qps.find(index); found != qps.end()) found->second->report_events();
}

void Adapter::report_overrun(Cqn number) {
  const auto found = cqs.find(number);
  if (found == cqs.end()) return;
  ++cq_overruns;
  found->second->post(EventType::cq_error);
  for (const auto& [index, qp] : qps) {
    if (qp->completes_into(number) && qp->fail()) {
      qp->record().connection.raise(EventType::qp_fatal);
    }
  }
}

void Adapter::report_limit_reached(Srqn number) {
  if (const auto found = srqs.find(number); found != srqs.end()) {
    found->second->post(EventType::srq_limit_reached);
  }
}

}  // namespace softhca::adapter
