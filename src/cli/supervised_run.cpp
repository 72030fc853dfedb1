#include "cli/supervised_run.hpp"

#include <fcntl.h>
#include <sys/stat.h>
#include <sys/wait.h>

#include <csignal>
#include <filesystem>

#include "base/text.hpp"
#include "cli/inspection.hpp"
#include "cli/report.hpp"
#include "cli/supervise.hpp"
#include "cli/trace.hpp"
#include "config/files.hpp"
#include "config/strict_option.hpp"

namespace softhca::cli {
namespace {

/// It is emptied at once, so that a run that is killed leaves no older one's file.
Outcome<UniqueFd> open_output(const std::optional<std::string>& path) {
  if (!path) return UniqueFd();
  // What the program writes there comes first.
  const bool is_stream = *path == "/dev/stdout" || *path == "/dev/stderr";
  UniqueFd file = above_standard_streams(
      is_stream ? duplicate(*path == "/dev/stdout" ? STDOUT_FILENO : STDERR_FILENO)
                : UniqueFd(::open(path->c_str(), O_WRONLY | O_CREAT | O_TRUNC | O_CLOEXEC, 0666)));
  if (!file) return cannot("write", *path);
  return file;
}

/// Has the daemon write what it still knows. Returns the fabric's seed, unless that has ended.
std::optional<std::uint64_t> flush_run_logs(const FabricDirectory& fabric) {
  const auto answer = inspect(fabric, {control::Inspection::Subject::run_logs});
  if (!answer || !*answer) return std::nullopt;
  return parse_number("", (*answer)->contents, 0, UINT64_MAX).value_or(0);
}

/// Not because somebody has asked it to end.
bool has_failed(int status) {
  if (WIFEXITED(status)) return WEXITSTATUS(status) != 0;
  return WTERMSIG(status) == SIGABRT || WTERMSIG(status) == SIGSEGV || WTERMSIG(status) == SIGBUS;
}

std::string_view effect_of(Check check) {
  switch (check) {
    case Check::delay: return "let requests start late";
    case Check::shuffle: return "held completions back";
    case Check::write_order: return "placed the last word of a write first";
    case Check::relaxed_order: return "let a write pass another, in a region with relaxed ordering";
    case Check::fence: return "let a send or a write pass a read";
    case Check::poison: return "overwrote receive and read buffers when they were posted";
    case Check::notify: return "gave no event for completions from before the arming";
    case Check::error_fields: return "filled the undefined fields of a failed completion";
    default: return "acted";
  }
}

void sum_up(const RunResult& result) {
  const std::vector<Record>& findings = result.records.findings;
  // Unkind timing can fail a program without any finding, and the seed repeats that.
  if (findings.empty() &&
      !(result.strict && has_failed(result.status) && !result.records.processes.empty())) {
    return;
  }
  const std::uint64_t seed =
      result.strict ? *result.seed : findings.front().value("seed", std::uint64_t{0});
  std::string text = "softhca: strict mode ran with --seed " + std::to_string(seed) + ", and has " +
                     (findings.empty() ? "no" : std::to_string(findings.size())) +
                     (findings.size() == 1 ? " finding\n" : " findings\n");
  if (const auto silent = result.silent_checks(); findings.empty() && !silent.empty()) {
    text += "  these checks changed what the program saw, and may be why it failed:\n";
    for (const std::string& check : silent) {
      text += "    " + check + " " + std::string(effect_of(*config::parse_check(check))) +
              "; --strict=no-" + check + " switches it off\n";
    }
  }
  std::fputs(text.c_str(), stderr);
}

}  // namespace

Outcome<> check_outputs(const RunOptions& options) {
  namespace fs = std::filesystem;
  std::vector<fs::path> taken;
  std::error_code error;
  for (const auto& path : {options.wanted.description.capture, options.suppressions_file,
                           options.report, options.trace}) {
    if (!path) continue;
    const fs::path whole = fs::weakly_canonical(fs::absolute(*path, error), error);
    if (!error && !whole.native().starts_with("/dev/") && std::ranges::count(taken, whole) != 0) {
      return complain("two options name the file " + in_quotes(*path));
    }
    taken.push_back(whole);
  }
  for (const auto& path : {options.report, options.trace}) {
    if (!path) continue;
    if (path->empty() || *path == "-") {
      return complain("--report and --trace need a file's name, which may be /dev/stdout");
    }
    if (fs::is_directory(*path, error)) return cannot("write", *path, EISDIR);
    if (::access(path->c_str(), W_OK) == 0) continue;
    if (errno != ENOENT || ::access(fs::absolute(*path, error).parent_path().c_str(), W_OK) != 0) {
      return cannot("write", *path);
    }
  }
  return {};
}

Outcome<> fork_supervised(const FabricDirectory& fabric, const RunOptions& options,
                          std::optional<std::uint64_t> strict_seed) {
  SOFTHCA_LET(log, RunLog::open(fabric.path(), options.suppressions));
  std::optional<Trace> trace;
  if (options.trace) {
    SOFTHCA_LET(created, Trace::create(fabric.path()));
    trace = std::move(created);
  }
  SOFTHCA_LET(report_file, open_output(options.report));
  SOFTHCA_LET(trace_file, open_output(options.trace));
  const Instant began = monotonic_now();
  const std::array kept{log.descriptor(), report_file.get(), trace_file.get()};
  SOFTHCA_LET(ending, supervise(kept));
  if (!ending) return {};

  RunResult result{.command = options.command,
                   .status = ending->status,
                   .strict = strict_seed.has_value(),
                   .seconds = std::chrono::duration<double>(monotonic_now() - began).count()};
  result.seed = flush_run_logs(fabric);
  if (strict_seed) result.seed = strict_seed;
  result.records = log.finish();
  int status = result.status;
  const auto write = [&](const UniqueFd& file, const std::string& path, const std::string& text) {
    if (const Outcome<> written = config::write_all(file, path, text); !written) {
      const int failure = fail(written.error());
      if (status == 0) status = W_EXITCODE(failure, 0);
    }
  };
  if (status == 0 && !result.records.findings.empty()) status = W_EXITCODE(exit_findings, 0);
  if (options.report) {
    write(
        report_file, *options.report,
        lowercase(*options.report).ends_with(".xml") ? junit_report(result) : json_report(result));
  }
  if (trace) write(trace_file, *options.trace, trace->finish(result.records, began));
  sum_up(result);
  end_as(status);
}

}  // namespace softhca::cli
