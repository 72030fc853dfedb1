// The fabric's log, and the way from it to each program's standard error.
#pragma once

#include <deque>
#include <functional>
#include <map>
#include <unordered_map>

#include "base/process_table.hpp"
#include "base/system.hpp"
#include "diagnose/findings.hpp"
#include "diagnose/words.hpp"
#include "queues/incident.hpp"

namespace softhca::daemon {

using engine::Tone;

class Journal {
 public:
  static constexpr std::size_t max_entries = 4096;
  static constexpr std::size_t max_lines = 24;
  static constexpr std::size_t max_line_bytes = 320;
  /// For so long after a message, the same with other numbers only adds to its count.
  static constexpr Duration repeat_period = std::chrono::seconds(60);

  struct Entry {
    std::uint64_t sequence = 0;
    std::chrono::system_clock::time_point time;
    /// 0 and empty, if it concerns no program.
    int pid = 0;
    std::string process;
    std::string host;
    Tone tone{};
    Explanation explanation;
    std::uint64_t count = 0;
    /// If it is a report of strict mode.
    std::optional<Finding> finding;
  };

  /// Hears of each new entry.
  std::function<void(ProcessId reader, const Entry& entry)> on_entry;

  void add_reader(ProcessId reader, int pid, std::string name, std::string host = {});
  void set_output(ProcessId reader, UniqueFd standard_error, bool quiet);
  void remove_reader(ProcessId reader);

  /// Logs it, and has it written to the reader's standard error. ProcessId::none only logs.
  void tell(ProcessId reader, Tone tone, Explanation explanation, std::uint64_t count = 1,
            std::optional<Finding> finding = {});
  /// The same for a headline and its details, one a line.
  void tell(ProcessId reader, Tone tone, std::string_view text);

  /// Until `end_call`, this program waits for a reply. It writes its own text, which follows its
  /// redirections and may block.
  void begin_call(ProcessId caller) { caller_ = caller; }
  std::string end_call();

  [[nodiscard]] const std::deque<Entry>& entries() const { return entries_; }

 private:
  struct Told {
    std::uint64_t sequence;
    Instant when;
  };

  struct Reader {
    int pid = 0;
    std::string name;
    std::string host;
    UniqueFd standard_error;
    bool quiet = false;
    std::string unwritten;
    /// By the shape of the message.
    std::unordered_map<std::string, Told> told;
  };

  Entry* find(std::uint64_t sequence);
  static void write_out(Reader& reader);

  std::deque<Entry> entries_;
  std::uint64_t last_sequence_ = 0;
  std::map<ProcessId, Reader> readers_{};
  Reader nobody_;
  ProcessId caller_{};
};

}  // namespace softhca::daemon
