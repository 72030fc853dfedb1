// What the debugger knows, for `status`, `log` and `top`.

#include "adapter/regions.hpp"
#include "diagnose/causes.hpp"
#include "diagnose/debugger.hpp"
#include "diagnose/json.hpp"

namespace softhca::daemon {
namespace {

using adapter::Count;

/// Of each kind and process. The counts beside the lists are complete.
constexpr std::size_t most_listed = 256;

adapter::TrafficTotals totals_of(const Qp& qp) {
  adapter::TrafficTotals totals;
  for (const adapter::Port& port : qp.adapter().ports())
    qp.core().add_traffic(port.number(), totals);
  return totals;
}

Json peer_json(const Scene& scene, const Qp& qp) {
  if (!is_connected(qp.type()) || qp.state() < QpState::rtr) return nullptr;
  Json peer{{"number", raw(qp.record().destination)}, {"pid", nullptr}, {"state", nullptr}};
  if (const auto found = scene.peer_of(qp)) {
    if (const Scene::Program* owner = scene.program(found->owner())) peer["pid"] = owner->pid;
    peer["state"] = explain::name_of(found->state());
  }
  return peer;
}

Json qp_json(const Scene& scene, const Qp& qp) {
  const adapter::QpRecord& record = qp.record();
  const QpCapacity capacity = qp.core().query().capacity;
  const Scene::QpNotes& notes = scene.notes(qp.name());
  const adapter::TrafficTotals totals = totals_of(qp);
  const bool shared = qp.parameters().shared_receives;
  Json last_error;
  if (!notes.last_error.empty()) {
    last_error = notes.last_error;
  } else if (qp.state() == QpState::error) {
    last_error = "it " + condition_of(scene, qp);
  }
  return {{"device", qp.adapter().name()},
          {"port", record.port()},
          {"number", raw(qp.number())},
          {"type", explain::name_of(qp.type())},
          {"state", explain::name_of(qp.state())},
          {"peer", peer_json(scene, qp)},
          {"sends_outstanding", qp.sends_outstanding()},
          {"send_depth", capacity.send_requests},
          {"receives_posted", shared ? 0 : receives_of(qp).waiting},
          {"receive_depth", shared ? 0 : capacity.receive_requests},
          {"send_cq", or_null(raw(record.send_cq))},
          {"receive_cq", or_null(raw(record.receive_cq))},
          {"srq", or_null(raw(record.srq))},
          {"sent_bytes", totals.sent_bytes},
          {"received_bytes", totals.received_bytes},
          {"retries", record.sending.rc.resends},
          {"errors", notes.errors},
          {"last_error", last_error}};
}

Json json_of(const adapter::CompletionQueue& cq) {
  const adapter::CqRecord& record = cq.record();
  return {{"device", cq.adapter().name()},
          {"number", raw(cq.number())},
          {"size", record.capacity},
          {"unpolled", completions_unread(cq.adapter(), cq.number())},
          {"has_channel", record.channel.load() != adapter::ChannelId::none},
          {"armed", record.armed != Notify::none},
          {"overrun", record.overrun.load()}};
}

Json json_of(const adapter::SharedReceiveQueue& srq) {
  return {{"device", srq.adapter().name()},
          {"number", raw(srq.number())},
          {"size", srq.layout().requests},
          {"receives_posted", receives_of(srq.adapter(), srq.record()).waiting}};
}

Json json_of(const adapter::Region& region) {
  const memory::KeyEntry& entry = region.entry();
  return {{"device", region.adapter().name()},
          {"key", region.key()},
          {"address", entry.iova},
          {"length", entry.length},
          {"access", explain::names_in(entry.access)}};
}

/// The lowest handles first, which mostly are the oldest.
template <class Kind>
Json json_list(const std::vector<const adapter::Context*>& contexts) {
  std::vector<const Kind*> objects;
  for (const adapter::Context* context : contexts) {
    context->for_each<Kind>([&](const Kind& object) { objects.push_back(&object); });
  }
  std::ranges::sort(objects, {}, [](const Kind* object) { return object->handle(); });
  objects.resize(std::min(objects.size(), most_listed));
  Json list = Json::array();
  for (const Kind* object : objects) list.push_back(json_of(*object));
  return list;
}

template <std::size_t size>
std::array<char, size> field_of(std::string_view text) {
  std::array<char, size> field{};
  text.copy(field.data(), size - 1);
  return field;
}

void set_totals(control::TrafficRow& row, const adapter::TrafficTotals& totals) {
  row.sent_bytes = totals.sent_bytes;
  row.sent_packets = totals.sent_packets;
  row.received_bytes = totals.received_bytes;
  row.received_packets = totals.received_packets;
}

control::TrafficRow row_of(const adapter::Adapter& adapter, const adapter::Port& port) {
  control::TrafficRow row{
      .device = field_of<48>(adapter.name()),
      .port = port.number(),
      .kind = field_of<8>(port.shown_link_layer() == LinkLayer::unspecified ? "SRD"
                          : port.ethernet()                                 ? "RoCE"
                                                                            : "IB"),
      .state = field_of<8>(port.up() ? "up" : "down")};
  adapter::TrafficTotals totals = port.past_traffic;
  for (const auto& [index, qp] : adapter.qps) qp->add_traffic(port.number(), totals);
  set_totals(row, totals);
  const auto sum = [&](std::initializer_list<Count> counts) {
    std::uint64_t total = 0;
    for (const Count count : counts) total += port.record().counts[raw(count)].load();
    return total;
  };
  row.retries = sum({Count::sq_rnr, Count::sq_out_of_sequence, Count::sq_timeout});
  row.errors =
      sum({Count::sq_local_length, Count::sq_local_qp_operation, Count::sq_local_protection,
           Count::sq_window_bind, Count::sq_bad_response, Count::sq_remote_invalid_request,
           Count::sq_remote_access, Count::sq_remote_operation, Count::sq_retries_exceeded,
           Count::sq_rnr_retries_exceeded, Count::rq_local_length, Count::rq_local_protection,
           Count::rq_invalid_request, Count::rq_access, Count::rq_datagram_dropped, Count::bad_pkey,
           Count::bad_qkey, Count::transmit_discards, Count::receive_errors});
  return row;
}

}  // namespace

void Debugger::report_on(ProcessId process, Json& entry) const {
  std::vector<Qp> qps = scene_.qps_of(process);
  std::stable_partition(qps.begin(), qps.end(), [&](const Qp& qp) {
    return scene_.notes(qp.name()).errors != 0 || incidents_.stalled_since(qp);
  });
  if (qps.size() > most_listed) qps.erase(qps.begin() + most_listed, qps.end());
  entry["queue_pairs"] = Json::array();
  for (const Qp& qp : qps) entry["queue_pairs"].push_back(qp_json(scene_, qp));
  const auto contexts = scene_.contexts_of(process);
  entry["completion_queues"] = json_list<adapter::CompletionQueue>(contexts);
  entry["shared_receive_queues"] = json_list<adapter::SharedReceiveQueue>(contexts);
  entry["regions"] = json_list<adapter::Region>(contexts);
  entry["waiting"] = Json::array();
  for (const Explanation& wait : hangs_.waits_of(process, *cm_)) {
    entry["waiting"].push_back({{"headline", wait.headline}, {"details", wait.details}});
  }
}

std::string Debugger::log_lines(std::uint64_t after) const {
  std::string text;
  for (const Journal::Entry& entry : journal_.entries()) {
    if (entry.sequence <= after) continue;
    Json line{{"sequence", entry.sequence}};
    line.update(json_of_entry(entry));
    line["host"] = or_null(entry.host);
    line["count"] = entry.count;
    text += json_text(line) + "\n";
  }
  return text;
}

std::vector<control::TrafficRow> Debugger::traffic() const {
  std::vector<control::TrafficRow> rows;
  for (adapter::Adapter& adapter : scene_.core().adapters()) {
    if (!adapter.present()) continue;
    for (const adapter::Port& port : adapter.ports()) rows.push_back(row_of(adapter, port));
    for (const auto& [index, core] : adapter.qps) {
      const Qp qp(adapter, *core);
      const Scene::Program* owner = scene_.program(qp.owner());
      if (owner == nullptr) continue;
      const std::string_view type = explain::name_of(qp.type());
      rows.push_back({.device = field_of<48>(adapter.name()),
                      .port = qp.record().port(),
                      .qp = raw(qp.number()),
                      .pid = owner->pid,
                      .process = field_of<16>(owner->name),
                      .kind = field_of<8>(type.substr(0, type.find(' '))),
                      .state = field_of<8>(explain::name_of(qp.state())),
                      .errors = scene_.notes(qp.name()).errors,
                      .retries = qp.record().sending.rc.resends});
      set_totals(rows.back(), totals_of(qp));
    }
  }
  return rows;
}

}  // namespace softhca::daemon
