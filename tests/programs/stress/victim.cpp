#include "programs/stress/victim.hpp"

#include <gtest/gtest.h>
#include <sys/wait.h>

#include <algorithm>
#include <bit>
#include <csignal>
#include <filesystem>

#include "programs/support/pair.hpp"

namespace programs {
namespace {

unsigned setting(const char* name, unsigned otherwise) {
  const char* value = std::getenv(name);
  return value != nullptr ? static_cast<unsigned>(std::stoul(value)) : otherwise;
}

void signal_after(int number, std::chrono::nanoseconds delay) {
  sigevent event{.sigev_signo = number, .sigev_notify = SIGEV_SIGNAL};
  timer_t timer{};
  must(::timer_create(CLOCK_MONOTONIC, &event, &timer));
  const itimerspec once{.it_value = {delay / 1s, (delay % 1s).count()}};
  must(::timer_settime(timer, 0, &once, nullptr));
}

/// The sum of the numbers that follow `key`, and how many there are.
std::pair<long, long> values_in(const std::string& status, const std::string& key) {
  const std::string quoted = '"' + key + "\":";
  long sum = 0;
  long count = 0;
  for (std::size_t at = 0; (at = status.find(quoted, at)) != std::string::npos; ++count) {
    at += quoted.size();
    sum += std::strtol(status.c_str() + at, nullptr, 10);
  }
  return {sum, count};
}

std::map<std::string, long> holdings() {
  const std::string status = softhca({"status", "--json"});
  const std::string daemon = std::to_string(values_in(status, "daemon_pid").first);
  std::map<std::string, long> held{
      {"descriptors",
       std::distance(std::filesystem::directory_iterator("/proc/" + daemon + "/fd"), {})},
      {"processes", values_in(status, "pid").second}};
  for (const char* key : {"contexts", "regions", "completion_queues", "queue_pairs", "ids"}) {
    held[key] = values_in(status, key).first;
  }
  return held;
}

}  // namespace

unsigned stress_rounds(unsigned usual) { return setting("SOFTHCA_STRESS_ROUNDS", usual); }

Dice::Dice() : engine_(setting("SOFTHCA_STRESS_SEED", 1)) {}

std::chrono::nanoseconds Dice::delay(std::chrono::nanoseconds most) {
  constexpr unsigned octaves = 8;
  const std::size_t floor = static_cast<std::size_t>(most.count()) >> (1 + below(octaves));
  return std::chrono::nanoseconds(floor + below(floor));
}

Fate::Fate(Dice& dice, std::chrono::nanoseconds latest)
    : delay(dice.delay(latest)), stops(dice.below(2) == 0), resumes(dice.below(2) == 0) {}

void Fate::arm() const { signal_after(stops ? SIGSTOP : SIGKILL, delay); }

bool has_met(const Fate& fate, Child& victim, const std::function<void()>& while_stopped) {
  siginfo_t change{};
  must(::waitid(P_PID, victim.pid(), &change, WEXITED | WSTOPPED | WNOHANG | WNOWAIT));
  if (change.si_pid == 0) return false;
  if (change.si_code == CLD_STOPPED) {
    while_stopped();
    if (fate.resumes) {
      victim.resume();
      const timespec again{.tv_nsec = fate.delay.count()};
      ::nanosleep(&again, nullptr);
    }
    ::kill(victim.pid(), SIGKILL);
    must(::waitid(P_PID, victim.pid(), &change, WEXITED | WNOWAIT));
  }
  EXPECT_TRUE(change.si_code == CLD_KILLED && change.si_status == SIGKILL)
      << "the victim ended by itself, with " << change.si_status;
  victim.kill();
  return true;
}

void expect_others_unhindered() {
  Pair pair;
  expect_delivery(pair.a, pair.b, 1);
}

void expect_all_given_back(const std::function<void()>& body) {
  auto before = holdings();
  Child child([&](Pipe& parent) {
    body();
    parent.notify();
  });
  // Its own waits are bounded, and there may be thousands.
  readable(child.descriptor, 1h);
  child.join();
  const auto is_no_more = [&](const auto& held) { return held.second <= before[held.first]; };
  EXPECT_TRUE(eventually([&] { return std::ranges::all_of(holdings(), is_no_more); }))
      << testing::PrintToString(holdings()) << " after " << testing::PrintToString(before);
}

}  // namespace programs
