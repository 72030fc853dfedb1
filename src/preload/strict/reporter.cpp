#include "preload/strict/reporter.hpp"

#include <fcntl.h>

#include "heapwatch/watch.hpp"

namespace softhca::preload::strict {

Reporter::Reporter(engine::Engine& engine, const char* findings_file)
    : engine_(engine), findings_file_(findings_file) {
  leave(heapwatch::process_mark);
}

void Reporter::leave(char mark) const {
  if (findings_file_ == nullptr) return;
  const UniqueFd tally = open_file(findings_file_, O_WRONLY | O_APPEND);
  ::syscall(SYS_write, tally.get(), &mark, sizeof mark);
}

void Reporter::publish(Severity severity, Check check, const std::string& text) const {
  const bool fails = severity == Severity::finding;
  if (fails) leave(heapwatch::finding_mark);
  const std::string label = std::string(fails ? "strict finding [" : "strict warning [")
                                .append(check_names[raw(check)])
                                .append("]: ");
  engine_.surroundings().tell(engine_.site().locker.self,
                              fails ? engine::Tone::finding : engine::Tone::explanation,
                              label + text);
}

}  // namespace softhca::preload::strict
