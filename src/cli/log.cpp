// `softhca log`: the explanations of a whole fabric.
#include <fmt/format.h>
#include <poll.h>

#include <ctime>

#include "base/text.hpp"
#include "cli/inspection.hpp"

namespace softhca::cli {
namespace {

/// Well inside the time for which a private fabric outlives its last program.
constexpr int follow_period_ms = 50;

std::string time_of_day(double seconds) {
  const auto whole = static_cast<std::time_t>(seconds);
  std::tm local{};
  ::localtime_r(&whole, &local);
  return fmt::format("{:02}:{:02}:{:02}.{:03}", local.tm_hour, local.tm_min, local.tm_sec,
                     static_cast<int>((seconds - static_cast<double>(whole)) * 1000));
}

std::string render_entry(const Json& entry) {
  const auto text_at = [](const Json& value) { return printable(value.get<std::string>()); };
  std::string text = time_of_day(entry.at("time").get<double>()) + " ";
  if (entry.at("pid") != 0) {
    if (!entry.at("host").is_null()) text += text_at(entry.at("host")) + " ";
    text += text_at(entry.at("process")) + "[" + entry.at("pid").dump() + "]: ";
  }
  if (entry.at("kind") == "note") text += "note: ";
  text += text_at(entry.at("headline")) + "\n";
  for (const Json& line : entry.at("details")) text += "  " + text_at(line) + "\n";
  if (entry.at("count") > 1) text += "  (at least " + entry.at("count").dump() + " times)\n";
  return text;
}

/// Returns the last sequence number that it has printed.
Outcome<std::uint64_t> print_entries(std::string_view lines, bool as_json, std::uint64_t last) {
  std::string text;
  for (const std::string_view line : split(lines, '\n')) {
    if (line.empty()) continue;
    const Json entry = Json::parse(line, nullptr, false);
    if (!entry.is_object()) return complain("the daemon's log is not valid JSON");
    last = entry.at("sequence").get<std::uint64_t>();
    text += as_json ? std::string(line) + "\n" : render_entry(entry);
  }
  SOFTHCA_TRY(print(text));
  return last;
}

Outcome<> show_log(const FabricDirectory& fabric, bool follow, bool as_json) {
  std::optional<int> followed;
  for (std::uint64_t last = 0;; ::poll(nullptr, 0, follow_period_ms)) {
    SOFTHCA_LET(log, inspect(fabric, {control::Inspection::Subject::log, last}));
    if (followed && (!log || log->daemon_pid != *followed)) return {};
    if (!log && !follow) return complain(mention(fabric) + " is not running; its log ends with it");
    if (!log) continue;
    followed = log->daemon_pid;
    SOFTHCA_LET(printed, print_entries(log->contents, as_json, last));
    last = printed;
    if (!follow) return {};
  }
}

}  // namespace

int log(const FabricDirectory& fabric, bool follow, bool as_json) {
  return exit_status_of(show_log(fabric, follow, as_json));
}

}  // namespace softhca::cli
