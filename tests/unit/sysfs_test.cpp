// The sysfs tree, and the GID table that the machine's addresses make.
#include <arpa/inet.h>
#include <fcntl.h>
#include <gtest/gtest.h>

#include <filesystem>

#include "abi/sysfs/tree.hpp"
#include "host/machine_addresses.hpp"

namespace softhca::sysfs_test {
namespace {

using host::HostAddress;
using host::InterfaceRole;

Gid gid(const std::string& text) {
  Gid result;
  EXPECT_EQ(::inet_pton(AF_INET6, text.c_str(), result.bytes.data()), 1);
  return result;
}

std::string text_of(const UniqueFd& file) {
  std::string text(256, '\0');
  const ssize_t size = ::pread(file.get(), text.data(), text.size(), 0);
  return size < 0 ? "unreadable" : text.substr(0, size);
}

class SysfsTree : public testing::Test {
 protected:
  void SetUp() override {
    ASSERT_NE(::mkdtemp(directory_.data()), nullptr);
    tree_ = sysfs::Tree::create(directory_).value();
    ASSERT_TRUE(tree_->update(device_));
  }
  void TearDown() override { std::filesystem::remove_all(directory_); }

  std::string path(const std::string& name) {
    return directory_ + "/root/sys/class/infiniband/test_3/" + name;
  }
  UniqueFd open(const std::string& name) { return open_file(path(name).c_str(), O_RDONLY); }
  std::string read(const std::string& name) { return text_of(open(name)); }

  std::string directory_ = testing::TempDir() + "softhca-test-XXXXXX";
  std::optional<sysfs::Tree> tree_;
  sysfs::Device device_{
      .name = "test_3",
      .index = 3,
      .pci_vendor = 0x15b3,
      .pci_device = 0x1007,
      .driver = "test_core",
      .node_guid = Guid{0x0002c90300a1b2c3},
      .ports = {{.lid = Lid{26}, .gids = std::vector<GidEntry>(4), .pkeys = {default_pkey}}}};
};

TEST_F(SysfsTree, UsesTheFormatsOfLinux) {
  EXPECT_EQ(read("node_guid"), "0002:c903:00a1:b2c3\n");
  EXPECT_EQ(read("ports/1/lid"), "0x1a\n");
  EXPECT_EQ(read("ports/1/rate"), "56 Gb/sec (4X FDR)\n");
  EXPECT_EQ(read("ports/1/state"), "4: ACTIVE\n");
  EXPECT_EQ(read("ports/1/pkeys/0"), "0xffff\n");
  EXPECT_EQ(read("device/infiniband_verbs/uverbs3/dev"), "231:195\n");
  EXPECT_TRUE(read("device/modalias").starts_with("pci:v000015B3d00001007sv"));
}

TEST_F(SysfsTree, AChangedRowLeavesTheRowsThatWereEqualAlone) {
  device_.ports[0].gids[1] = {
      .gid = gid("::ffff:192.0.2.1"), .type = GidType::roce_v2, .interface = {'e', 't', 'h', '7'}};
  ASSERT_TRUE(tree_->update(device_));
  EXPECT_EQ(read("ports/1/gids/1"), "0000:0000:0000:0000:0000:ffff:c000:0201\n");
  EXPECT_EQ(read("ports/1/gid_attrs/types/1"), "RoCE v2\n");
  EXPECT_EQ(read("ports/1/gid_attrs/ndevs/1"), "eth7\n");
  EXPECT_TRUE(std::filesystem::is_symlink(path("device/net/eth7")));
  EXPECT_EQ(read("ports/1/gids/2"), "0000:0000:0000:0000:0000:0000:0000:0000\n");
  EXPECT_EQ(read("ports/1/gid_attrs/ndevs/0"), "unreadable");

  device_.ports[0].gids[1] = {};
  ASSERT_TRUE(tree_->update(device_));
  EXPECT_EQ(read("ports/1/gids/1"), read("ports/1/gids/0"));
  EXPECT_EQ(read("ports/1/gid_attrs/ndevs/1"), "unreadable");
  EXPECT_FALSE(std::filesystem::exists(path("device/net")));
}

TEST_F(SysfsTree, AnOpenCounterFileShowsEachNewValue) {
  const auto set = [&](std::uint64_t value) {
    const std::array counters{sysfs::Counter{"port_xmit_data", value}};
    ASSERT_TRUE(tree_->update_counters(3, 1, counters, {}));
  };
  set(0);
  const UniqueFd file = open("ports/1/counters/port_xmit_data");
  set(123456);
  EXPECT_EQ(text_of(file), "123456\n");
  set(7);
  EXPECT_EQ(text_of(file), "7\n");
}

HostAddress address(const std::string& text, InterfaceRole role) {
  return {.entry = {.gid = gid(text)}, .role = role};
}

TEST(HostGids, ThePrimaryInterfaceHasTheUsualFirstFourRows) {
  const auto table = host::gid_table({address("::ffff:127.0.0.1", InterfaceRole::loopback),
                                      address("::ffff:192.0.2.9", InterfaceRole::other),
                                      address("2001:db8::1", InterfaceRole::primary),
                                      address("::ffff:192.0.2.1", InterfaceRole::primary),
                                      address("fe80::1", InterfaceRole::primary)},
                                     {});
  const std::array expected{"fe80::1", "::ffff:192.0.2.1", "2001:db8::1", "::ffff:192.0.2.9",
                            "::ffff:127.0.0.1"};
  ASSERT_EQ(table.size(), 2 * expected.size());
  for (std::size_t row = 0; row < table.size(); ++row) {
    EXPECT_EQ(table[row].gid, gid(expected[row / 2]));
    EXPECT_EQ(table[row].type, row % 2 == 0 ? GidType::roce_v1 : GidType::roce_v2);
  }
}

TEST(HostGids, RowsKeepTheirIndexWhileOtherAddressesComeAndGo) {
  const HostAddress stays = address("::ffff:127.0.0.1", InterfaceRole::loopback);
  auto table = host::gid_table({address("2001:db8::1", InterfaceRole::primary), stays}, {});
  table = host::gid_table({stays}, table);
  EXPECT_TRUE(table.at(0).gid.empty());
  EXPECT_EQ(table.at(2).gid, stays.entry.gid);
  table = host::gid_table({stays, address("2001:db8::2", InterfaceRole::other)}, table);
  EXPECT_EQ(table.at(0).gid, gid("2001:db8::2"));
  EXPECT_EQ(table.at(2).gid, stays.entry.gid);
}

TEST(HostGids, TheTableHasALimit) {
  std::vector<HostAddress> many;
  for (int i = 1; i <= 100; ++i) {
    many.push_back(address("2001:db8::" + std::to_string(i), InterfaceRole::other));
  }
  EXPECT_EQ(host::gid_table(many, {}).size(), host::max_host_gids);
}

}  // namespace
}  // namespace softhca::sysfs_test
