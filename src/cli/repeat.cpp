// `run --repeat`: the same run under one seed after another.
#include <sys/wait.h>

#include <csignal>

#include "cli/commands.hpp"
#include "cli/shell_words.hpp"
#include "cli/supervise.hpp"

namespace softhca::cli {

int run_repeatedly(RunOptions options, std::uint64_t runs, std::vector<std::string> words) {
  options.is_private = true;
  std::optional<std::uint64_t>& seed = options.wanted.description.seed;
  const std::uint64_t first = seed.value_or(1);
  sigset_t users_mask;
  ::sigprocmask(SIG_BLOCK, nullptr, &users_mask);
  for (std::uint64_t done = 0; done < runs; ++done) {
    seed = first + done;
    const auto ending = supervise(std::nullopt);
    if (!ending) return fail(ending.error());
    if (!*ending) return run(options);
    const int status = (*ending)->status;
    if ((*ending)->interrupted && status == 0) {
      return fail({"interrupted after " + std::to_string(done + 1) + " of " + std::to_string(runs) +
                   " runs"});
    }
    if (status != 0) {
      words.insert(words.begin() + 2, {"--private", "--seed", std::to_string(*seed)});
      // A run that hangs is ended by a signal, and its seed is wanted too.
      std::fprintf(stderr, "softhca: run %s of %s %s; to repeat it:\n  %s\n",
                   std::to_string(done + 1).c_str(), std::to_string(runs).c_str(),
                   ending_of(status).c_str(), shell_command(words).c_str());
      end_as(status);
    }
    ::sigprocmask(SIG_SETMASK, &users_mask, nullptr);
  }
  const std::string seeds = runs == 1 ? "1 run passed, with the seed " + std::to_string(first)
                                      : std::to_string(runs) + " runs passed, with the seeds " +
                                            std::to_string(first) + " to " + std::to_string(*seed);
  std::fprintf(stderr, "softhca: %s\n", seeds.c_str());
  return 0;
}

}  // namespace softhca::cli
