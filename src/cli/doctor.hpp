// `softhca doctor`: whether softhca can work on this machine, and what to change if not.
#pragma once

#include <string>
#include <vector>

namespace softhca::cli {

struct Finding {
  enum class Level : std::uint8_t {
    fine,
    /// Something optional will not work, or will be slow.
    warning,
    problem,
  };

  Level level{};
  std::string subject;
  std::string text;
  std::string remedy;
};

/// Of libraries, memory paths, limits and the UDP port. They change nothing and send nothing.
std::vector<Finding> examine_machine();

int doctor();
/// The hidden command that `doctor` runs in a fabric: two processes exchange data through
/// rdma-core.
int self_test();

}  // namespace softhca::cli
