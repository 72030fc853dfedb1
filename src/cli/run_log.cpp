#include "cli/run_log.hpp"

#include <fcntl.h>
#include <sys/stat.h>

#include <set>

#include "abi/control/fabric_directory.hpp"
#include "abi/control/recording.hpp"

namespace softhca::cli {

UniqueFd above_standard_streams(UniqueFd file) {
  if (!file) return file;
  return UniqueFd(::fcntl(file.get(), F_DUPFD_CLOEXEC, STDERR_FILENO + 1));
}

Outcome<UniqueFd> create_shared(std::string& path) {
  UniqueFd file = above_standard_streams(UniqueFd(::mkostemp(path.data(), O_CLOEXEC)));
  if (!file || ::fchmod(file.get(), 0666) != 0) return cannot("create", path);
  return file;
}

template <class Visitor>
void RunLog::read_from(std::uint64_t offset, Visitor visit) const {
  std::string text;
  std::array<char, 65536> block{};
  for (ssize_t size = 0; (size = ::pread(file_.get(), block.data(), block.size(),
                                         static_cast<off_t>(offset + text.size()))) > 0;) {
    text.append(block.data(), size);
    std::size_t begin = 0;
    for (std::size_t end = 0; (end = text.find('\n', begin)) != text.npos; begin = end + 1) {
      Record record = Record::parse(&text[begin], &text[end], nullptr, false);
      if (record.is_object() && !visit(offset + begin, record)) return;
    }
    text.erase(0, begin);
    offset += begin;
  }
}

Outcome<RunLog> RunLog::open(const std::string& directory,
                             std::span<const config::Suppression> suppressions) {
  RunLog log;
  Record own{{"record", "run"}, {"suppressions", Record::array()}};
  const std::string enclosing = control::variable(control::run_log_variable);
  if (const auto place = control::RunLogPlace::in(enclosing)) {
    log.path_ = place->path;
    log.file_ = above_standard_streams(open_file(log.path_.c_str(), O_RDWR | O_NONBLOCK));
    log.read_from(place->run, [&](std::uint64_t offset, const Record& record) {
      if (record.value("record", "") != "run") return false;
      own["suppressions"] = record.at("suppressions");
      own["run"] = offset;
      return false;
    });
  }
  if (!own.contains("run")) {
    log.path_ = directory + "/run-log-XXXXXX";
    SOFTHCA_LET(created, create_shared(log.path_));
    log.file_ = std::move(created);
  }
  for (const auto& [check, pattern] : suppressions) {
    own["suppressions"].push_back(Record::array({check, pattern}));
  }
  const std::string line = own.dump() + "\n";
  if (::fcntl(log.file_.get(), F_SETFL, O_APPEND) != 0 ||
      ::write(log.file_.get(), line.data(), line.size()) != std::ssize(line)) {
    return cannot("write", log.path_);
  }
  log.id_ = ::lseek(log.file_.get(), 0, SEEK_CUR) - line.size();
  ::setenv(control::run_log_variable, (std::to_string(log.id_) + ":" + log.path_).c_str(), 1);
  return log;
}

RunRecords RunLog::finish() const {
  if (id_ == 0) ::unlink(path_.c_str());
  RunRecords records;
  std::set<std::uint64_t> runs{id_};
  std::map<std::string, std::size_t> processes;
  read_from(id_, [&](std::uint64_t offset, Record& record) {
    if (!runs.contains(record.value("run", UINT64_MAX))) return true;
    const std::string type = record.value("record", "");
    if (type == "run") {
      runs.insert(offset);
    } else if (type == "message") {
      const std::string kind = record.value("kind", "");
      (kind == "finding"   ? records.findings
       : kind == "warning" ? records.warnings
                           : records.explanations)
          .push_back(std::move(record));
    } else if (type == "process") {
      const auto [known, is_new] = processes.emplace(record.value("id", ""), processes.size());
      (is_new ? records.processes.emplace_back() : records.processes[known->second]) =
          std::move(record);
    } else {
      records.events.push_back(std::move(record));
    }
    return true;
  });
  return records;
}

}  // namespace softhca::cli
