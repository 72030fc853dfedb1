// A process that is killed or stopped at an instant of the test's choosing, and how often.
#pragma once

#include <random>

#include "programs/support/process.hpp"

namespace programs {

/// SOFTHCA_STRESS_ROUNDS, which tools/stress sets, or else `usual`.
unsigned stress_rounds(unsigned usual);

/// Seeded by SOFTHCA_STRESS_SEED, or else by 1.
class Dice {
 public:
  Dice();
  unsigned below(std::size_t limit) { return static_cast<unsigned>(engine_() % limit); }
  /// Each power of two up to `most` is equally likely.
  std::chrono::nanoseconds delay(std::chrono::nanoseconds most);
  /// For a child, whose throws must not depend on its parent's.
  Dice split() { return Dice(engine_()); }

 private:
  explicit Dice(std::uint64_t seed) : engine_(seed) {}
  std::mt19937_64 engine_;
};

/// What a round does to its victim.
struct Fate {
  Fate(Dice& dice, std::chrono::nanoseconds latest);
  /// For the victim. A timer's interrupt needs no other processor, and hits any instruction.
  void arm() const;

  std::chrono::nanoseconds delay;
  /// It is stopped first, and then either killed at once or allowed to go on for as long again.
  bool stops;
  bool resumes;
};

/// Whether a victim has been killed. One that has stopped gets `while_stopped`, and then the rest
/// of its fate. One that ends in any other way fails the test.
bool has_met(const Fate& fate, Child& victim, const std::function<void()>& while_stopped);

/// Two QPs and the daemon, which have nothing to do with a stopped victim, must not wait for it.
void expect_others_unhindered();

/// Runs `body` in a child, and expects the daemon to keep no process, descriptor or id of it.
void expect_all_given_back(const std::function<void()>& body);

}  // namespace programs
