// The facts behind `softhca status`.
#include <array>

#include "abi/sysfs/attributes.hpp"
#include "adapter/context.hpp"
#include "daemon/hosts/cluster.hpp"
#include "daemon/publishing.hpp"
#include "diagnose/debugger.hpp"
#include "diagnose/json.hpp"
#include "diagnose/reasons/names.hpp"

namespace softhca::daemon {
namespace {

constexpr std::array<std::pair<const char*, ObjectKind>, 8> counted_kinds{{
    {"protection_domains", ObjectKind::protection_domain},
    {"xrc_domains", ObjectKind::xrc_domain},
    {"regions", ObjectKind::region},
    {"windows", ObjectKind::window},
    {"completion_queues", ObjectKind::completion_queue},
    {"shared_receive_queues", ObjectKind::shared_receive_queue},
    {"queue_pairs", ObjectKind::queue_pair},
    {"flows", ObjectKind::flow},
}};

using Contexts = std::vector<const adapter::Context*>;

Json objects_of(const Contexts& contexts) {
  Json objects{{"contexts", contexts.size()}};
  for (const auto& [name, kind] : counted_kinds) {
    std::size_t total = 0;
    for (const adapter::Context* context : contexts) total += context->count(kind);
    objects[name] = total;
  }
  return objects;
}

Json values_of(const std::vector<adapter::NamedCount>& counts) {
  Json values = Json::object();
  for (const auto& [name, value] : counts) values[std::string(name)] = value;
  return values;
}

const char* word_for(adapter::PortState state) {
  constexpr std::array words{"down", "down", "init", "armed", "active"};
  return words.at(raw(state));
}

Json report_on(fabric::Subnet& subnet, const fabric::SubnetNode& node) {
  Json cables = Json::array();
  for (const fabric::SubnetPort& port : node.ports) {
    if (!port.peer.exists()) continue;
    cables.push_back(
        {{"port", port.address.port},
         {"state", word_for(port.info.state)},
         {"peer", subnet.node(port.peer).name + ":" + std::to_string(port.peer.port)}});
  }
  return {{"name", node.name},
          {"guid", sysfs::guid_text(node.info.node_guid)},
          {"lid", raw(node.ports.front().info.lid)},
          {"ports", node.info.port_count},
          {"cables", cables}};
}

Json report_on(const adapter::Port& port) {
  Json gids = Json::array();
  for (const GidEntry& entry : port.gids()) {
    if (!entry.gid.empty()) gids.push_back(explain::text_of(entry.gid));
  }
  const adapter::PortCounters counters = port.counters();
  return {{"number", port.number()},
          {"link_layer", explain::name_of(port.record().link_layer)},
          {"state", word_for(port.link().state)},
          {"lid", raw(port.record().lid)},
          {"gids", gids},
          {"counters", values_of(counters.counters)},
          {"hw_counters", values_of(counters.hw_counters)}};
}

Json report_on(engine::Core& core, Management& agents) {
  const auto& ids = agents.rdma_cm().cm().ids();
  Json listeners = Json::array();
  for (const auto& [handle, id] : ids) {
    if (id.state != cm::IdState::listening) continue;
    listeners.push_back({{"address", explain::address_text(id.source.address)},
                         {"port", id.source.port},
                         {"port_space", name_of(id.space)}});
    const std::string_view host = host_of_device(core.adapters()[id.devices.first()].name());
    if (!host.empty()) listeners.back()["host"] = host;
  }
  return {{"ids", ids.size()},
          {"listeners", listeners},
          {"datagrams_sent", agents.mads().datagrams_sent()}};
}

}  // namespace

std::string status_report(engine::Core& core, Management& agents, const Debugger& debugger,
                          std::span<const Process* const> processes, const Cluster* cluster) {
  Json report{{"hosts", cluster != nullptr ? cluster->report() : Json::array()},
              {"adapters", Json::array()},
              {"switches", Json::array()},
              {"processes", Json::array()}};
  std::map<ProcessId, Contexts> by_process;
  for (adapter::Adapter& adapter : core.adapters()) {
    if (!adapter.present()) continue;
    Contexts of_programs;
    for (const adapter::Context* context : adapter.contexts) {
      if (context->privileged() || context->disassociated()) continue;
      of_programs.push_back(context);
      by_process[context->owner()].push_back(context);
    }
    Json ports = Json::array();
    for (const adapter::Port& port : adapter.ports()) ports.push_back(report_on(port));
    report["adapters"].push_back({{"name", adapter.name()},
                                  {"model", adapter.model().identity().name},
                                  {"host", or_null(host_of_device(adapter.name()))},
                                  {"guid", sysfs::guid_text(adapter.state().guid)},
                                  {"ports", ports},
                                  {"objects", objects_of(of_programs)}});
  }
  for (const Process* process : processes) {
    report["processes"].push_back({{"pid", process->pid()},
                                   {"name", process->name()},
                                   {"host", or_null(process->host())},
                                   {"objects", objects_of(by_process[process->process()])}});
    debugger.report_on(process->process(), report["processes"].back());
  }
  for (const fabric::SubnetNode& node : core.subnet().switches()) {
    report["switches"].push_back(report_on(core.subnet(), node));
  }
  report["rdma_cm"] = report_on(core, agents);
  return json_text(report);
}

}  // namespace softhca::daemon
