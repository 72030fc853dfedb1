#include "diagnose/run_logs.hpp"

#include <sys/stat.h>

#include <climits>

#include "base/text.hpp"
#include "diagnose/json.hpp"
#include "engine/tap/tap_keeper.hpp"

namespace softhca::daemon {
namespace {

using fabric::Figure;

/// A log that has grown this large takes no more events of a trace, and then no more explanations.
constexpr std::uint64_t room_for_events = 16 << 20, room_for_explanations = 32 << 20;

std::string line_at(const UniqueFd& file, std::uint64_t offset) {
  std::string line;
  std::array<char, 4096> block{};
  while (line.size() < room_for_events) {
    const ssize_t size =
        ::pread(file.get(), block.data(), block.size(), static_cast<off_t>(offset + line.size()));
    const std::string_view part(block.data(), std::max<ssize_t>(size, 0));
    line += part.substr(0, part.find('\n'));
    if (part.empty() || part.find('\n') != part.npos) break;
  }
  return line;
}

std::string host_name() {
  std::array<char, HOST_NAME_MAX + 1> name{};
  ::gethostname(name.data(), name.size() - 1);
  return name.data();
}

/// The first that it names.
Json qp_in(std::string_view headline) {
  const std::size_t at = headline.find("QP 0x");
  if (at == headline.npos) return nullptr;
  headline.remove_prefix(at + 3);
  const std::string_view number = headline.substr(0, headline.find_first_of(" ,:)"));
  return or_null(parse_number("", number, 0, UINT32_MAX).value_or(0));
}

void add_traffic_of(const Qp& qp, adapter::TrafficTotals& totals, std::uint64_t& retries) {
  for (const adapter::Port& port : qp.adapter().ports()) {
    qp.core().add_traffic(port.number(), totals);
  }
  retries += qp.record().sending.rc.resends;
}

}  // namespace

Json json_of_entry(const Journal::Entry& entry) {
  Json frames = Json::array();
  for (const Frame& frame : entry.finding ? entry.finding->frames : std::vector<Frame>()) {
    frames.push_back({{"function", or_null(frame.function)},
                      {"file", or_null(frame.file)},
                      {"line", or_null(frame.line)},
                      {"module", or_null(frame.module)},
                      {"address", frame.address}});
  }
  return {{"time", std::chrono::duration<double>(entry.time.time_since_epoch()).count()},
          {"pid", entry.pid},
          {"process", entry.process},
          {"kind", entry.tone == Tone::note      ? "note"
                   : entry.tone == Tone::finding ? "finding"
                                                 : "explanation"},
          {"check", entry.finding ? Json(check_names[raw(entry.finding->check)]) : Json()},
          {"qp", qp_in(entry.explanation.headline)},
          {"headline", entry.explanation.headline},
          {"details", entry.explanation.details},
          {"frames", frames}};
}

void RunLogs::open(ProcessId process, UniqueFd file, std::uint64_t run, bool traced) {
  // The daemon never waits for a program, as it might for a pipe.
  if (struct stat about{}; ::fstat(file.get(), &about) != 0 || !S_ISREG(about.st_mode)) return;
  logs_[process] = {std::move(file), run, traced};
  std::construct_at(&fabric::tap_state_of(scene_.core().fabric()).tally_of(process))->traced =
      traced;
}

void RunLogs::collect_struck_packets() const {
  engine::Core& core = scene_.core();
  if (!logs_.empty() && is_tapped(core.fabric(), fabric::Tap::packets))
    core.taps().collect(core.now());
}

void RunLogs::close(ProcessId process) {
  collect_struck_packets();
  if (const auto log = logs_.extract(process)) sum_up(process, log.mapped());
}

void RunLogs::sum_up_all() {
  collect_struck_packets();
  for (const auto& [process, log] : logs_) sum_up(process, log);
}

void RunLogs::append(ProcessId process, const Log& log, const char* type, Json record,
                     std::uint64_t most_bytes) const {
  struct stat about {};
  if (::fstat(log.file.get(), &about) != 0) return;
  if (std::cmp_greater_equal(about.st_size, most_bytes)) return;
  const Scene::Program& program = *scene_.program(process);
  Json line{{"record", type},
            {"run", log.run},
            {"at", scene_.core().now().time_since_epoch().count()},
            {"seed", scene_.core().fabric().state().seed},
            {"host", program.host.empty() ? host_name() : program.host},
            {"pid", program.pid},
            {"process", program.name}};
  line.update(record);
  const std::string text = json_text(line) + "\n";
  ::syscall(SYS_write, log.file.get(), text.data(), text.size());
}

void RunLogs::sum_up(ProcessId process, const Log& log) const {
  const fabric::ProcessTally& tally =
      fabric::tap_state_of(scene_.core().fabric()).tally_of(process);
  const auto figure = [&](Figure which) { return tally.figures[raw(which)].load(); };
  adapter::TrafficTotals traffic = log.traffic;
  std::uint64_t retries = log.retries;
  for (const Qp& qp : scene_.qps_of(process)) add_traffic_of(qp, traffic, retries);
  Json silent_checks = Json::array();
  for (std::size_t check = 0; check < check_names.size(); ++check) {
    if (tally.has_noted(static_cast<Check>(check))) silent_checks.push_back(check_names[check]);
  }
  append(process, log, "process",
         {{"id", say("{}/{}", {::getpid(), raw(process)})},
          {"operations",
           {{"sends", figure(Figure::sends)},
            {"writes", figure(Figure::writes)},
            {"reads", figure(Figure::reads)},
            {"atomics", figure(Figure::atomics)},
            {"other_requests", figure(Figure::other_requests)},
            {"receives", figure(Figure::receives)},
            {"completions", figure(Figure::completions)},
            {"failed_completions", figure(Figure::failed_completions)}}},
          {"bytes",
           {{"sent", figure(Figure::sent_bytes)},
            {"written", figure(Figure::written_bytes)},
            {"read", figure(Figure::read_bytes)},
            {"received", figure(Figure::received_bytes)}}},
          {"traffic",
           {{"sent_packets", traffic.sent_packets},
            {"sent_bytes", traffic.sent_bytes},
            {"received_packets", traffic.received_packets},
            {"received_bytes", traffic.received_bytes},
            {"retries", retries}}},
          {"suppressed", log.suppressed},
          {"silent_checks", silent_checks}},
         UINT64_MAX);
}

std::vector<config::Suppression> RunLogs::suppressions_of(ProcessId process) const {
  std::vector<config::Suppression> rules;
  const auto found = logs_.find(process);
  if (found == logs_.end()) return rules;
  const Json run = Json::parse(line_at(found->second.file, found->second.run), nullptr, false);
  if (!run.contains("suppressions")) return rules;
  for (const Json& rule : run["suppressions"]) {
    if (rule.is_array() && rule.size() == 2 && rule[0].is_string() && rule[1].is_string()) {
      rules.push_back({rule[0], rule[1]});
    }
  }
  return rules;
}

void RunLogs::count_suppressed(ProcessId process) {
  if (const auto found = logs_.find(process); found != logs_.end()) ++found->second.suppressed;
}

void RunLogs::add(ProcessId process, const Journal::Entry& entry) {
  const auto found = logs_.find(process);
  if (found == logs_.end() || entry.tone == Tone::note) return;
  Json record = json_of_entry(entry);
  if (entry.finding && !entry.finding->fails) record["kind"] = "warning";
  append(process, found->second, "message", std::move(record),
         entry.finding ? UINT64_MAX : room_for_explanations);
}

void RunLogs::add(const link::StruckPacket& packet, Instant when) {
  const auto found = logs_.find(packet.process);
  if (found == logs_.end() || !found->second.traced) return;
  append(packet.process, found->second, "fault",
         {{"at", when.time_since_epoch().count()},
          {"qp", or_null(packet.qp)},
          {"fault", raw(packet.fault)},
          {"spec", scene_.core().taps().injector().text_of(packet.fault)},
          {"packet", name_of(packet.opcode)},
          {"place", packet.place}},
         room_for_events);
}

void RunLogs::note_state(const Qp& qp, QpState state) {
  const auto found = logs_.find(qp.owner());
  if (found == logs_.end() || !found->second.traced) return;
  const QpState former = std::exchange(found->second.states[qp.name()], state);
  if (former == state) return;
  Json record{{"qp", raw(qp.number())},
              {"type", explain::name_of(qp.type())},
              {"device", qp.adapter().name()},
              {"from", explain::name_of(former)},
              {"to", explain::name_of(state)}};
  const std::optional<Qp> peer = scene_.peer_of(qp);
  if (const Scene::Program* owner = peer ? scene_.program(peer->owner()) : nullptr) {
    record["peer_pid"] = owner->pid;
    record["peer_qp"] = raw(peer->number());
  }
  append(qp.owner(), found->second, "state", std::move(record), room_for_events);
}

void RunLogs::destroyed(const Qp& qp) {
  const auto found = logs_.find(qp.owner());
  if (found == logs_.end() || qp.core().handles.size() > 1) return;
  found->second.states.erase(qp.name());
  add_traffic_of(qp, found->second.traffic, found->second.retries);
}

}  // namespace softhca::daemon
