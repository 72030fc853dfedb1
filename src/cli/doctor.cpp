// Running the self-test on each model, and printing what was found.
#include "cli/doctor.hpp"

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/wait.h>

#include <algorithm>
#include <csignal>
#include <cstdio>

#include "base/text.hpp"
#include "cli/commands.hpp"
#include "cli/inspection.hpp"
#include "cli/join.hpp"
#include "model/catalog.hpp"

namespace softhca::cli {
namespace {

using Level = Finding::Level;

/// Runs softhca itself. A complaint is the last line that it printed.
Outcome<> run_self(const std::vector<std::string>& words) {
  SOFTHCA_LET(installation, find_installation());
  const UniqueFd output(::memfd_create("softhca-doctor", MFD_CLOEXEC));
  const pid_t child = output ? ::fork() : -1;
  if (child < 0) return cannot("start", installation.executable);
  if (child == 0) {
    for (const int stream : {STDOUT_FILENO, STDERR_FILENO}) ::dup2(output.get(), stream);
    ::execv(installation.executable.c_str(), exec_arguments(words).data());
    ::_exit(exit_not_found);
  }
  int status = -1;
  ::waitpid(child, &status, 0);
  if (status == 0) return {};
  if (WIFSIGNALED(status))
    return complain(std::string("ended by: ") + ::strsignal(WTERMSIG(status)));
  std::string text = whole_text_of(output);
  text.erase(text.find_last_not_of('\n') + 1);
  std::string_view last = split(text, '\n').back();
  if (last.starts_with("softhca: ")) last.remove_prefix(last.find(' ') + 1);
  return complain(printable(last));
}

Finding try_model(const std::string& executable, std::string_view model, const char* memory) {
  const bool is_default = model == model::names().front();
  const std::string subject = std::string(model) + (memory == std::string("copy") ? ", copy" : "");
  const auto tested = run_self({"softhca", "run", "--private", "--adapter", std::string(model),
                                "--memory", memory, "--", executable, "self-test"});
  if (tested) return {Level::fine, subject, "two processes wrote, read and sent through it"};
  const bool lacks_provider = tested.error().text.find("no device") != std::string::npos;
  return {is_default ? Level::problem : Level::warning, subject, tested.error().text,
          lacks_provider ? "install rdma-core's " + std::string(model) +
                               " provider (Debian: apt install ibverbs-providers)"
                         : ""};
}

std::vector<Finding> examine_product() {
  const auto installation = find_installation();
  if (!installation) {
    return {{Level::problem, "installation", installation.error().text,
             "keep bin/ and lib/ side by side, as they were installed"}};
  }
  std::vector<Finding> findings{{Level::fine, "installation", printable(installation->library)}};
  const std::string& executable = installation->executable;
  if (const auto started = run_self({"softhca", "run", "--private", executable, "--version"});
      !started) {
    findings.push_back(
        {Level::problem, "fabric", started.error().text,
         "mend any problem above, or set SOFTHCA_RUNTIME_DIR to a directory of your own"});
    return findings;
  }
  findings.push_back({Level::fine, "fabric", "a private one starts"});
  for (const std::string_view model : model::names()) {
    findings.push_back(try_model(executable, model, "auto"));
  }
  findings.push_back(try_model(executable, model::names().front(), "copy"));
  return findings;
}

/// Returns how many were problems.
std::size_t print_findings(const std::vector<Finding>& findings) {
  constexpr std::array labels{"ok", "warning", "PROBLEM"};
  for (const Finding& finding : findings) {
    std::printf("%-8s %-14s %s\n", labels[raw(finding.level)], finding.subject.c_str(),
                finding.text.c_str());
    if (finding.level != Level::fine && !finding.remedy.empty()) {
      std::printf("%23s to fix: %s\n", "", finding.remedy.c_str());
    }
  }
  std::fflush(stdout);
  return std::ranges::count(findings, Level::problem, &Finding::level);
}

}  // namespace

int doctor() {
  // Ignored, it would leave nothing to wait for.
  std::signal(SIGCHLD, SIG_DFL);
  std::size_t problems = print_findings(examine_machine());
  problems += print_findings(examine_product());
  if (problems == 0) {
    std::puts("softhca works on this machine.");
    return 0;
  }
  std::printf("%s. Mend the first one first.\n", count_of(problems, "problem").c_str());
  return exit_failure;
}

}  // namespace softhca::cli
