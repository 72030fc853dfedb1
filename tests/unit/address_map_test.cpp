// A process's view of its own mappings, by ioctl and by the text that older kernels give.
#include "memory/mappings/address_map.hpp"

#include <fcntl.h>
#include <gtest/gtest.h>
#include <sys/mman.h>

#include <fstream>
#include <sstream>

#include "base/bytes.hpp"

namespace softhca::memory::address_map_test {
namespace {

/// An ordinary file refuses the ioctl, as /proc/self/maps did before Linux 6.11.
UniqueFd maps_as_text() {
  std::stringstream text;
  text << std::ifstream("/proc/self/maps").rdbuf();
  UniqueFd file = make_shared_file("maps", text.str().size()).value();
  EXPECT_GT(::write(file.get(), text.str().data(), text.str().size()), 0);
  return file;
}

TEST(AddressMap, BothSourcesDescribeTheAreasOfARange) {
  const std::uint64_t page = page_size();
  const Mapping pages = Mapping::anonymous(6 * page).value();
  const UniqueFd file = make_shared_file("shared", 8 * page).value();
  const std::uint64_t start = address_of(pages.data());
  ASSERT_EQ(::mprotect(pages.data() + 2 * page, page, PROT_READ), 0);
  ASSERT_NE(::mmap(pages.data() + 3 * page, 2 * page, PROT_READ | PROT_WRITE,
                   MAP_SHARED | MAP_FIXED, file.get(), static_cast<off_t>(5 * page)),
            MAP_FAILED);

  for (const bool text : {false, true}) {
    AddressMap map(text ? maps_as_text() : open_file("/proc/self/maps", O_RDONLY));
    const std::vector<Area> areas = map.areas_in({start + page, start + 4 * page});
    ASSERT_EQ(areas.size(), 3U) << text;
    EXPECT_EQ(areas[0].range, (AddressRange{start + page, start + 2 * page}));
    EXPECT_TRUE(areas[0].inode == 0 && areas[0].protection == (PROT_READ | PROT_WRITE));
    EXPECT_EQ(areas[1].protection, PROT_READ);
    EXPECT_EQ(areas[2].range, (AddressRange{start + 3 * page, start + 4 * page}));
    EXPECT_TRUE(areas[2].shared && areas[2].inode != 0 && areas[2].device != 0);
    EXPECT_EQ(map.areas_in({start + 4 * page, start + 5 * page}).at(0).offset, 6 * page);

    const std::uint64_t frame = address_of(__builtin_frame_address(0));
    EXPECT_EQ(map.areas_in({frame, frame + 1}).at(0).name, "[stack]");
    EXPECT_EQ(areas[2].name, "/memfd:shared (deleted)");
    EXPECT_TRUE(map.areas_in({0, page}).empty());
  }
}

TEST(AddressMap, OnlyTouchedPagesOfALargeRangeAreVisited) {
  const std::uint64_t page = page_size();
  const Mapping pages = Mapping::anonymous(3000 * page).value();
  ::madvise(pages.data(), pages.size(), MADV_NOHUGEPAGE);
  for (const std::uint64_t index : {0, 1023, 1024, 2999}) pages.data()[index * page] = std::byte{1};
  const std::uint64_t start = address_of(pages.data());

  std::vector<std::pair<std::uint64_t, std::uint64_t>> runs;
  for_each_touched({start, start + pages.size()}, [&](AddressRange run) {
    runs.emplace_back((run.begin - start) / page, run.size() / page);
  });
  EXPECT_EQ(runs, (decltype(runs){{0, 1}, {1023, 2}, {2999, 1}}));
}

}  // namespace
}  // namespace softhca::memory::address_map_test
