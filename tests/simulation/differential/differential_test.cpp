// The same work must give the same results, whichever path through the adapter carries it.
// tools/test-differential runs this for many more seeds.
#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <cstdlib>
#include <map>

#include "simulation/differential/comparison.hpp"
#include "simulation/differential/describe.hpp"

namespace softhca::differential {
namespace {

using testing::IsSupersetOf;

constexpr std::uint64_t brief_seeds = 100;

std::optional<std::uint64_t> number_in(const char* variable) {
  const char* text = std::getenv(variable);
  return text != nullptr ? std::optional(std::stoull(text)) : std::nullopt;
}

/// Reports the first difference of each kind in full, and names more seeds for it.
void expect_no_difference(Comparison& comparison, std::uint64_t first, std::uint64_t count) {
  std::map<std::string, std::pair<std::string, std::vector<std::uint64_t>>> kinds;
  for (std::uint64_t seed = first; seed != first + count; ++seed) {
    for (const Difference& difference : comparison.run(seed)) {
      auto& [report, seeds] = kinds[difference.way + ": " + difference.gist];
      if (seeds.empty()) report = difference.report;
      seeds.push_back(seed);
    }
  }
  for (const auto& [kind, found] : kinds) {
    const auto& [report, seeds] = found;
    ADD_FAILURE() << report << "\nSeeds that differ in this kind (" << kind << "): " << seeds.size()
                  << ' ' << testing::PrintToString(seeds);
  }
}

void expect_all_was_reached(const Model& model, const Coverage& reached) {
  using enum Status;
  using enum EventType;
  SCOPED_TRACE(text_of(model));
  for (std::uint8_t code = 0; code <= raw(Opcode::flush); ++code) {
    const Opcode opcode{code};
    EXPECT_TRUE(!model.has(opcode) || reached.opcodes.contains(opcode)) << word_for(opcode);
  }
  EXPECT_THAT(reached.qp_types,
              IsSupersetOf(std::set(model.qp_types.begin(), model.qp_types.end())));
  if (model.only_datagrams) {
    EXPECT_THAT(reached.send_statuses,
                IsSupersetOf({success, local_length_error, local_protection_error, flushed,
                              remote_invalid_request, remote_access_error, no_remote_qp,
                              bad_response, rnr_retries_exceeded}));
    EXPECT_THAT(reached.receive_statuses,
                IsSupersetOf({success, local_length_error, flushed, local_protection_error}));
    return;
  }
  std::vector of_sends{success,
                       local_length_error,
                       local_protection_error,
                       flushed,
                       remote_invalid_request,
                       remote_access_error,
                       remote_operation_error,
                       retries_exceeded,
                       rnr_retries_exceeded};
  if (model.has(Opcode::bind_window)) of_sends.push_back(window_bind_error);
  EXPECT_THAT(reached.send_statuses, IsSupersetOf(of_sends));
  EXPECT_THAT(reached.receive_statuses, IsSupersetOf({success, local_length_error, flushed,
                                                      local_protection_error, local_access_error}));
  EXPECT_THAT(reached.events,
              IsSupersetOf({qp_invalid_request, qp_access_error, communication_established,
                            send_queue_drained, srq_limit_reached, last_wqe_reached}));
}

TEST(Differential, AllWaysGiveTheSameResults) {
  const auto first = number_in("SOFTHCA_TEST_FIRST_SEED");
  const auto count = number_in("SOFTHCA_TEST_SEEDS");
  for (const Model& model : all_models()) {
    Comparison comparison(model, all_ways());
    expect_no_difference(comparison, first.value_or(1), count.value_or(brief_seeds));
    if (!first && !count) expect_all_was_reached(model, comparison.coverage());
  }
}

/// The kinds of fact that differ when `meddle` runs before each post.
std::set<std::string> noticed(const std::function<void(Network&)>& meddle) {
  Comparison comparison(all_models().front(), {{"plain"}, {"meddled with", one_fabric, meddle}});
  std::set<std::string> facts;
  for (std::uint64_t seed = 1; seed <= 8; ++seed) {
    for (const Difference& difference : comparison.run(seed)) facts.insert(difference.fact);
  }
  return facts;
}

/// Adds the fault, unless it is there.
std::function<void(Network&)> with_fault(const char* spec) {
  return [spec](Network& network) {
    ASSERT_TRUE(!network.fabric(0).faults().empty() || network.fabric(0).add_fault(spec));
  };
}

TEST(Differential, NoticesEachKindOfDifference) {
  using testing::Contains;
  using testing::ElementsAre;
  EXPECT_THAT(noticed([](Network&) {}), ElementsAre());
  EXPECT_THAT(noticed([](Network& network) { network.node(1).write(100, "?"); }),
              ElementsAre("memory"));
  EXPECT_THAT(noticed([pkey = std::uint16_t{0x8000}](Network& network) mutable {
                testbed::must(network.node(1).port().set_pkey(5, Pkey{++pkey}));
              }),
              ElementsAre("event"));
  EXPECT_THAT(noticed(with_fault("drop=100%")), Contains("completion"));
  EXPECT_THAT(noticed(with_fault("duplicate=100%")), Contains("counters"));
}

TEST(Differential, ASeedGivesTheSameTraceAloneAsAfterOthers) {
  const Model& model = all_models()[1];
  for (const Way& way : all_ways()) {
    const std::unique_ptr<Network> used = way.build(model);
    for (std::uint64_t seed = 1; seed <= 3; ++seed) {
      const Script script = make_script(model, seed);
      if (!used->carries(script)) continue;
      EXPECT_EQ(play(model, script, way, *used), play(model, script, way, *way.build(model)))
          << way.name << ", seed " << seed;
    }
  }
}

}  // namespace
}  // namespace softhca::differential
