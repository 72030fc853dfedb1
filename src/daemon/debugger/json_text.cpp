#include "daemon/debugger/json_text.hpp"

#include <nlohmann/json.hpp>

namespace softhca::daemon {

using Json = nlohmann::ordered_json;

std::string log_lines(const Journal& journal, std::uint64_t after) {
  std::string text;
  for (const Journal::Entry& entry : journal.entries()) {
    if (entry.sequence <= after) continue;
    const Json line{{"sequence", entry.sequence},
                    {"time", std::chrono::duration<double>(entry.time.time_since_epoch()).count()},
                    {"pid", entry.pid},
                    {"process", entry.process},
                    {"kind", entry.tone == Tone::note      ? "note"
                             : entry.tone == Tone::finding ? "finding"
                                                           : "explanation"},
                    {"headline", entry.explanation.headline},
                    {"details", entry.explanation.details},
                    {"count", entry.count}};
    text += line.dump(-1, ' ', true, Json::error_handler_t::replace) + "\n";
  }
  return text;
}

}  // namespace softhca::daemon
