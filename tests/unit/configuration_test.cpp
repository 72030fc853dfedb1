// Configuration files: what they describe, and what a mistake in one is told.
#include <gmock/gmock.h>

#include "config/cabling.hpp"
#include "config/file.hpp"

namespace softhca::config::configuration_test {
namespace {

using testing::ElementsAre;

const std::string two_adapters = "[[adapter]]\nmodel = 'mlx4'\nvfs = 1\ncount = 2\n";
const std::string one_switch = "[[switch]]\nname = 'leaf'\nports = 4\n";

Description described_by(const std::string& text) {
  const auto wanted = parse_file(text, "f.toml");
  EXPECT_TRUE(wanted) << wanted.error().text;
  return wanted.value_or(Wanted{}).description;
}

std::string complaint_about(const std::string& text) {
  const auto wanted = parse_file(text, "f.toml");
  return wanted ? "accepted" : wanted.error().text;
}

std::string with_cable(const std::string& from, const std::string& to) {
  return two_adapters + one_switch + "[[cable]]\nfrom = '" + from + "'\nto = '" + to + "'\n";
}

TEST(Configuration, DescribesHardwareAndOptions) {
  const AdapterSpec adapter{"mlx4", {LinkLayer::infiniband, LinkLayer::ethernet}, 1};
  EXPECT_EQ(described_by("version = 1\nseed = 0x10\nsubnet-manager = 'none'\nlisten = true\n"
                         "strict = false\ncapture = '/c'\nfaults = ['drop=2%']\n" +
                         with_cable("mlx4_2:1", "leaf:4")),
            (Description{.adapters = {adapter, adapter},
                         .topology = {.switches = {{"leaf", 4}},
                                      .cables = {{{"mlx4_2", 1}, {"leaf", 4}}},
                                      .subnet_manager = SubnetManager::none},
                         .listen = "",
                         .capture = "/c",
                         .faults = {"drop=2%"},
                         .seed = 16}));
}

TEST(Configuration, ReadsTheSameWithCrlfAByteOrderMarkAndCapitals) {
  EXPECT_EQ(described_by("\xef\xbb\xbf[[adapter]]\r\nmodel = 'MLX4'\r\nports = 'IB+Ib'\r\n"
                         "[[cable]]\r\nfrom = 'MLX4_0:1'\r\nto = 'Mlx4_0:2'"),
            described_by("[[adapter]]\nmodel = 'mlx4'\nports = ['ib', 'ib']\n"
                         "[[cable]]\nfrom = 'mlx4_0:1'\nto = 'mlx4_0:2'\n"));
}

TEST(Configuration, RangesCountAsInAShell) {
  EXPECT_THAT(*expand_ranges("a{9..10}:{1..2}"), ElementsAre("a9:1", "a9:2", "a10:1", "a10:2"));
}

TEST(Configuration, AMistakeNamesTheFileTheLineAndTheCause) {
  const std::vector<std::pair<std::string, std::string>> mistakes{
      {"\nsead = 1", "2: unknown key 'sead'; did you mean 'seed'?"},
      {"subnet_manager = 'none'",
       "1: unknown key 'subnet_manager'; did you mean 'subnet-manager'?"},
      {"[[adapters]]", "1: unknown key 'adapters'; did you mean 'adapter'?"},
      {"[[adapter]]\nmodle = 'mlx4'",
       "2: unknown key 'modle' in [[adapter]]; did you mean 'model'?"},
      {"[[cable]]\ncolour = 1", "2: unknown key 'colour' in [[cable]]; the keys are: from, to"},
      {two_adapters + "seed = 1", "5: 'seed' must stand before the first table"},
      {"\"\\u001b\" = 1", "1: unknown key '\\x1b'"},
      {"version = 2\nnovelty = 1", "1: this softhca reads only files of version 1"},
      {"\n\n[[adapter]\n", "3: bad TOML"},
      {"seed = é", "1: bad TOML"},
      {"\xff\xfes", "1: the file is in UTF-16"},
      {"\n#" + std::string(max_line_length, 'x'), "2: a line has at most 4096 bytes"},
      {"seed = -1", "1: the seed takes a number from 0"},
      {"seed = 1.5", "1: 'seed' takes a string or an integer"},
      {"capture = \"a\\u0000\"", "1: 'a\\x00' holds a null character"},
      {"adapter = 'mlx4'", "1: each adapter is a table"},
      {"\n[[adapter]]\nvfs = 1", "2: this table needs the key 'model'"},
      {"[[adapter]]\nmodel = 'mlx9'", "2: unknown adapter model 'mlx9'"},
      {"[[adapter]]\nmodel = 'qedr'\nports = 'ib'", "3: cannot build the adapter"},
      {"[[adapter]]\nmodel = 'rxe'\nvfs = 1", "3: cannot build the adapter"},
      {"[[adapter]]\nmodel = 'mlx4'\nvfs = 64", "3: 'vfs' takes a number from 0 to 63"},
      {"[[adapter]]\nmodel = 'mlx4'\ncount = 257", "3: 'count' takes a number from 1 to 256"},
      {"[[adapter]]\nmodel = 'mlx4'\nvfs = 1\ncount = 129", "1: too many adapters"},
      {"[[switch]]\nname = 's{0..256}'", "2: too many switches"},
      {"[[switch]]\nname = 's{2..1}'", "2: this range's end takes a number from 2"},
      {"[[switch]]\nname = 's{1,2}'", "2: bad range"},
      {"[[switch]]\nname = '{0..999}{0..999}'", "2: the ranges stand for more than"},
      {"[[switch]]\nname = 'a b'", "2: bad switch name 'a b'"},
      {"[[switch]]\nname = 's'\nports = 255", "3: 'ports' takes a number from 1 to 254"},
      {one_switch + one_switch, "5: there is already a switch or a device called 'leaf'"},
      {with_cable("mlx4_0:1", "laef:1"),
       "10: this file has no switch or device 'laef'; did you mean 'leaf'?"},
      {with_cable("mlx4_0", "leaf:1"), "9: bad end of a cable"},
      {with_cable("mlx4_0:1", "leaf:5"), "10: a port of leaf takes a number from 1 to 4"},
      {with_cable("mlx4_0:2", "leaf:1"), "9: 'mlx4_0:2' is an Ethernet port"},
      {with_cable("mlx4_1:1", "leaf:1"), "9: mlx4_1 is a virtual function"},
      {with_cable("leaf:1", "leaf:1"), "10: 'leaf:1' already has the cable of line 8"},
      {with_cable("mlx4_0:1", "leaf:{1..2}"), "8: 'from' names 1 ports, and 'to' names 2"},
  };
  for (const auto& [text, expected] : mistakes) {
    EXPECT_THAT(complaint_about(text), testing::StartsWith("f.toml:" + expected)) << text;
  }
}

TEST(Configuration, TheLargestFabricIsAccepted) {
  const Description largest = described_by(
      "[[adapter]]\nmodel = 'mlx4'\ncount = 256\n[[switch]]\nname = 's{0..255}'\nports = 254\n"
      "[[cable]]\nfrom = 's{0..127}:{1..254}'\nto = 's{128..255}:{1..254}'");
  EXPECT_EQ(largest.adapters.size(), 256U);
  EXPECT_EQ(largest.topology.cables.size(), 128U * 254);
}

TEST(Configuration, OnlyWhatWasNamedCanContradictARunningFabric) {
  const Description running = described_by("seed = 7\n" + with_cable("mlx4_0:1", "leaf:1"));
  const auto against = [&](const std::string& text) {
    return contradiction(*parse_file(text, ""), running).value_or("none");
  };
  EXPECT_EQ(against(""), "none");
  EXPECT_EQ(against(with_cable("mlx4_0:1", "leaf:1")), "none");
  EXPECT_EQ(against("seed = 8"), "with --seed 7");
  EXPECT_EQ(against("listen = true"), "without --listen");
  EXPECT_EQ(against(two_adapters), "with other switches");
  EXPECT_EQ(against(with_cable("mlx4_0:1", "leaf:2")), "with other cables");
}

}  // namespace
}  // namespace softhca::config::configuration_test
