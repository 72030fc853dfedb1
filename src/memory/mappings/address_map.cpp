#include "memory/mappings/address_map.hpp"

#include <fcntl.h>
#include <sys/ioctl.h>
#include <sys/mman.h>
#include <sys/sysmacros.h>

#include <charconv>
#include <climits>
#include <span>
#include <string>
#include <string_view>

#include "base/bytes.hpp"
#include "base/result.hpp"

namespace softhca::memory {
namespace {

/// PROCMAP_QUERY, of Linux 6.11.
struct MapQuery {
  static constexpr std::uint64_t readable = 1, writable = 2, executable = 4, shared = 8;
  static constexpr std::uint64_t covering_or_next = 0x10;

  std::uint64_t size, flags, address;
  std::uint64_t begin, end, permissions, page_size, offset, inode;
  std::uint32_t major, minor, name_size, build_id_size;
  std::uint64_t name, build_id;
};
static_assert(sizeof(MapQuery) == 104);
constexpr unsigned long map_query_request = _IOWR('f', 17, MapQuery);

int protection_of(bool readable, bool writable, bool executable) {
  return (readable ? PROT_READ : 0) | (writable ? PROT_WRITE : 0) | (executable ? PROT_EXEC : 0);
}

void add_part(Area area, AddressRange wanted, std::vector<Area>& areas) {
  if (!area.range.overlaps(wanted)) return;
  const std::uint64_t begin = std::max(area.range.begin, wanted.begin);
  area.offset += begin - area.range.begin;
  area.range = {begin, std::min(area.range.end, wanted.end)};
  areas.push_back(std::move(area));
}

/// Takes a number and the character after it off the front of `text`.
std::uint64_t take_number(std::string_view& text, int base) {
  std::uint64_t number = 0;
  const char* end = std::from_chars(text.data(), text.data() + text.size(), number, base).ptr;
  text.remove_prefix(std::min<std::size_t>(end - text.data() + 1, text.size()));
  return number;
}

Area area_on(std::string_view line) {
  Area area;
  area.range.begin = take_number(line, 16);
  area.range.end = take_number(line, 16);
  if (line.size() < 5) return {};
  area.protection = protection_of(line[0] == 'r', line[1] == 'w', line[2] == 'x');
  area.shared = line[3] == 's';
  line.remove_prefix(5);
  area.offset = take_number(line, 16);
  const auto major = static_cast<unsigned>(take_number(line, 16));
  const auto minor = static_cast<unsigned>(take_number(line, 16));
  area.device = makedev(major, minor);
  area.inode = take_number(line, 10);
  area.name = line.substr(std::min(line.find_first_not_of(' '), line.size()));
  return area;
}

/// Visits lines until the visitor returns false.
template <class Visitor>
void for_each_line(int file, Visitor visit) {
  std::string text;
  std::vector<char> block(4000);
  for (long offset = 0, size = 0;
       (size = ::syscall(SYS_pread64, file, block.data(), block.size(), offset)) > 0;
       offset += size) {
    text.append(block.data(), size);
    std::size_t start = 0;
    for (std::size_t end = 0; (end = text.find('\n', start)) != std::string::npos;
         start = end + 1) {
      if (!visit(std::string_view(text).substr(start, end - start))) return;
    }
    text.erase(0, start);
  }
}

void look_up_touched(AddressRange range, const std::function<void(AddressRange)>& visit) {
  constexpr std::uint64_t present_or_swapped = 3ULL << 62;
  const std::uint64_t page = page_size();
  const UniqueFd pagemap = open_file("/proc/thread-self/pagemap", O_RDONLY);
  std::vector<std::uint64_t> entries(1000);
  AddressRange run{range.begin, range.begin};
  while (pagemap && run.end < range.end) {
    const std::size_t count = std::min(entries.size(), (range.end - run.end) / page);
    const std::size_t size = count * sizeof entries[0];
    if (::syscall(SYS_pread64, pagemap.get(), entries.data(), size,
                  run.end / page * sizeof entries[0]) != static_cast<long>(size)) {
      break;
    }
    for (const std::uint64_t entry : std::span(entries).first(count)) {
      if ((entry & present_or_swapped) == 0) {
        if (!run.empty()) visit(run);
        run.begin = run.end + page;
      }
      run.end += page;
    }
  }
  if (run.begin < range.end) visit({run.begin, range.end});
}

}  // namespace

std::vector<Area> AddressMap::areas_in(AddressRange range) {
  std::vector<Area> areas;
  if (!can_query_ || !query(range, areas)) {
    if (errno == ENOTTY) can_query_ = false;
    areas.clear();
    parse(range, areas);
  }
  return areas;
}

Result<std::vector<Area>> AddressMap::pinnable_areas(AddressRange bytes, bool writable,
                                                     int memory_file) {
  using Cause = reasons::NoPages::Cause;
  const AddressRange pages = pages_around(bytes);
  std::vector<Area> areas = areas_in(pages);
  std::uint64_t at = pages.begin;
  for (const Area& area : areas) {
    if (area.range.begin != at) break;
    if (area.protection == PROT_NONE) {
      return refuse(reasons::NoPages{at, uses_a_gpu() ? Cause::gpu : Cause::inaccessible});
    }
    if ((area.protection & (writable ? PROT_WRITE : PROT_READ | PROT_WRITE)) == 0) {
      return refuse(reasons::BadMemory{at, true});
    }
    std::byte last{};
    if (area.inode != 0 &&
        ::syscall(SYS_pread64, memory_file, &last, 1L, area.range.end - 1) != 1) {
      const bool device = area.name.starts_with("/sys/") || area.name.starts_with("/dmabuf") ||
                          (area.name.starts_with("/dev/") && !area.name.starts_with("/dev/shm/") &&
                           !area.name.starts_with("/dev/huge"));
      return refuse(device ? reasons::NoPages{at, Cause::device}
                           : reasons::NoPages{area.range.end - 1, Cause::beyond_file});
    }
    at = area.range.end;
  }
  if (at != pages.end) return refuse(reasons::BadMemory{at, false});
  return areas;
}

/// CUDA and ROCm reserve the addresses of a GPU's memory with a mapping that has no access.
bool AddressMap::uses_a_gpu() {
  return std::ranges::any_of(areas_in(all_addresses), [](const Area& area) {
    return area.name.starts_with("/dev/nvidia") || area.name == "/dev/kfd" ||
           area.name.find("/libcuda.so") != std::string::npos;
  });
}

bool AddressMap::query(AddressRange range, std::vector<Area>& areas) {
  // Not on the stack, which may be a small one.
  std::vector<char> name(PATH_MAX - 64);
  for (std::uint64_t at = range.begin; at < range.end;) {
    name[0] = '\0';
    MapQuery found{.size = sizeof found,
                   .flags = MapQuery::covering_or_next,
                   .address = at,
                   .name_size = static_cast<std::uint32_t>(name.size()),
                   .name = address_of(name.data())};
    if (::syscall(SYS_ioctl, maps_.get(), map_query_request, &found) != 0) return errno == ENOENT;
    const auto has = [&](std::uint64_t permission) {
      return (found.permissions & permission) != 0;
    };
    add_part({.range = {found.begin, found.end},
              .protection = protection_of(has(MapQuery::readable), has(MapQuery::writable),
                                          has(MapQuery::executable)),
              .shared = has(MapQuery::shared),
              .offset = found.offset,
              .device = makedev(found.major, found.minor),
              .inode = found.inode,
              .name = name.data()},
             range, areas);
    at = found.end;
  }
  return true;
}

void AddressMap::parse(AddressRange range, std::vector<Area>& areas) {
  for_each_line(maps_.get(), [&](std::string_view line) {
    Area area = area_on(line);
    const std::uint64_t end = area.range.end;
    // While other threads change the map, the listing may go back a little.
    add_part(std::move(area), {areas.empty() ? range.begin : areas.back().range.end, range.end},
             areas);
    return end < range.end;
  });
}

void for_each_touched(AddressRange range, const std::function<void(AddressRange)>& visit) {
  constexpr std::uint64_t few_pages = 16;
  if (range.size() > few_pages * page_size()) {
    look_up_touched(range, visit);
  } else if (!range.empty()) {
    visit(range);
  }
}

}  // namespace softhca::memory
