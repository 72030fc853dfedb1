// A seeded random walk over the verbs finds no difference from the reference model, and no leak.
#include "programs/walk/walk.hpp"

#include <filesystem>
#include <fstream>

#include "programs/support/features.hpp"

namespace programs::walk {
namespace {

SCENARIO_SUITE(RandomWalk, ScenarioTest);

unsigned setting(const char* name, unsigned fallback) {
  const char* text = std::getenv(name);
  return text != nullptr ? static_cast<unsigned>(std::stoul(text)) : fallback;
}

/// The number after the first `key` of a JSON text.
std::size_t number_in(const std::string& json, const std::string& key) {
  return std::stoul(json.substr(json.find(':', json.find('"' + key + '"')) + 1));
}

/// What `softhca status` says that this process has.
std::vector<std::size_t> objects_in_status() {
  std::string status = softhca({"status", "--json"});
  std::erase_if(status, [](char letter) { return std::isspace(letter) != 0; });
  const std::size_t own = status.find("\"pid\":" + std::to_string(::getpid()) + ",");
  std::vector<std::size_t> counts;
  for (const char* key : {"protection_domains", "xrc_domains", "regions", "windows",
                          "completion_queues", "shared_receive_queues", "queue_pairs", "flows"}) {
    counts.push_back(number_in(status.substr(own), key));
  }
  return counts;
}

std::vector<std::size_t> objects_in(const Walk& walk, const Port& port,
                                    std::vector<std::size_t> before) {
  // The Device has a domain of its own. libmthca takes another, and a region for each queue.
  const bool mthca = port.device.starts_with("mthca");
  const std::size_t queues = walk.count(Kind::cq) + walk.count(Kind::srq) + walk.count(Kind::qp) +
                             walk.count(Kind::other_qp);
  const std::vector made{walk.count(Kind::pd) + (mthca ? 2 : 1),
                         walk.count(Kind::xrcd),
                         walk.count(Kind::region) + (mthca ? queues : 0),
                         walk.count(Kind::window),
                         walk.count(Kind::cq),
                         walk.count(Kind::srq) + walk.count(Kind::xrc_srq),
                         walk.count(Kind::qp) + walk.count(Kind::other_qp),
                         walk.count(Kind::flow)};
  for (std::size_t at = 0; at < made.size(); ++at) before[at] += made[at];
  return before;
}

std::ptrdiff_t descriptors_of(const std::string& process) {
  return std::distance(std::filesystem::directory_iterator("/proc/" + process + "/fd"), {});
}

std::ptrdiff_t shared_mappings() {
  std::ifstream maps("/proc/self/maps");
  std::ptrdiff_t count = 0;
  // How many of the large windows onto a process's memory it takes depends on where things lie.
  constexpr std::uint64_t window = 512 * MiB;
  for (std::string line; std::getline(maps, line);) {
    const std::uint64_t size =
        std::stoull(line.substr(line.find('-') + 1), nullptr, 16) - std::stoull(line, nullptr, 16);
    count += line.find("memfd:") != line.npos && size < window;
  }
  return count;
}

TEST_P(RandomWalk, FindsNoDifferenceAndNoLeak) {
  if (port.device.starts_with("qedr")) GTEST_SKIP() << "the reference lacks libqedr's own states";
  const unsigned first_seed = setting("SOFTHCA_WALK_SEED", link() == Link::roce ? 101 : 1);
  const unsigned walks = setting("SOFTHCA_WALKS", 8);
  const std::string daemon = std::to_string(number_in(softhca({"status", "--json"}), "daemon_pid"));
  // What a process keeps once it has moved a payload is no leak.
  {
    Pair pair(port);
    expect_delivery(pair.a, pair.b, 1);
    // A process that keeps finding a CQ empty maps its receive slots, once.
    ibv_wc none{};
    for (int poll = 0; poll < 1000; ++poll) ibv_poll_cq(pair.b.qp->recv_cq, 1, &none);
  }
  const std::ptrdiff_t own_descriptors = descriptors_of("self"), mappings = shared_mappings();
  const std::ptrdiff_t daemon_descriptors = descriptors_of(daemon);
  // librdmacm keeps its contexts open.
  const std::vector<std::size_t> before = objects_in_status();

  std::map<ibv_wc_status, int> statuses;
  std::set<ibv_event_type> events;
  for (unsigned seed = first_seed; seed < first_seed + walks; ++seed) {
    SCOPED_TRACE("SOFTHCA_WALK_SEED=" + std::to_string(seed));
    Walk walk(port, seed);
    for (int step = 1; step <= 4000; ++step) {
      ASSERT_NO_THROW(walk.step()) << "at step " << step;
      if (step % 2000 == 0) {
        EXPECT_EQ(objects_in_status(), objects_in(walk, port, before));
      }
      ASSERT_FALSE(HasFailure()) << "at step " << step;
    }
    for (const auto& [status, count] : walk.statuses) statuses[status] += count;
    events.merge(walk.events);
  }
  EXPECT_GT(statuses[IBV_WC_SUCCESS], 100 * static_cast<int>(walks));
  EXPECT_GE(statuses.size(), 9U) << testing::PrintToString(statuses);
  EXPECT_GE(events.size(), 5U) << testing::PrintToString(events);

  EXPECT_EQ(objects_in_status(), before);
  EXPECT_EQ(descriptors_of("self"), own_descriptors);
  EXPECT_EQ(shared_mappings(), mappings);
  EXPECT_TRUE(eventually([&] { return descriptors_of(daemon) <= daemon_descriptors; }));
}

}  // namespace
}  // namespace programs::walk
