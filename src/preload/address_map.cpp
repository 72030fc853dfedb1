#include "preload/address_map.hpp"

#include <dirent.h>
#include <fcntl.h>
#include <sys/auxv.h>
#include <sys/ioctl.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <sys/sysmacros.h>

#include <charconv>
#include <span>
#include <string>
#include <string_view>

#include "base/bytes.hpp"

namespace softhca::preload {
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
  const std::uint64_t on_first_stack = ::getauxval(AT_RANDOM);
  area.main_stack = area.range.overlaps({on_first_stack, on_first_stack + 1});
  const std::uint64_t begin = std::max(area.range.begin, wanted.begin);
  area.offset += begin - area.range.begin;
  area.range = {begin, std::min(area.range.end, wanted.end)};
  areas.push_back(area);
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
  return area;
}

/// Visits lines until the visitor returns false.
template <class Visitor>
void for_each_line(int file, Visitor visit) {
  std::string text;
  std::array<char, 4096> block;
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
  const UniqueFd pagemap = open_file("/proc/self/pagemap", O_RDONLY);
  std::array<std::uint64_t, 1024> entries;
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

bool is_asleep(std::string_view thread) {
  const std::string path = "/proc/self/task/" + std::string(thread) + "/status";
  bool asleep = false;
  for_each_line(open_file(path.c_str(), O_RDONLY).get(), [&](std::string_view line) {
    asleep = line.starts_with("State:\tS");
    return !line.starts_with("State:");
  });
  return asleep;
}

}  // namespace

std::vector<Area> AddressMap::areas_in(AddressRange range) {
  std::vector<Area> areas;
  can_query_ = can_query_ && query(range, areas);
  if (!can_query_) {
    areas.clear();
    parse(range, areas);
  }
  return areas;
}

bool AddressMap::above_a_guard(std::uint64_t address) {
  constexpr std::uint64_t deepest_stack = 64ULL << 20;
  constexpr std::uint64_t widest_guard = 64ULL << 10;
  const std::vector<Area> areas =
      areas_in({address - std::min(address, deepest_stack), address + 1});
  if (areas.size() < 2) return false;
  const Area& below = areas[areas.size() - 2];
  return below.protection == PROT_NONE && below.range.end == areas.back().range.begin &&
         below.range.size() <= widest_guard;
}

bool AddressMap::query(AddressRange range, std::vector<Area>& areas) {
  for (std::uint64_t at = range.begin; at < range.end;) {
    MapQuery found{.size = sizeof found, .flags = MapQuery::covering_or_next, .address = at};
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
              .inode = found.inode},
             range, areas);
    at = found.end;
  }
  return true;
}

void AddressMap::parse(AddressRange range, std::vector<Area>& areas) {
  for_each_line(maps_.get(), [&](std::string_view line) {
    const Area area = area_on(line);
    // While other threads change the map, the listing may go back a little.
    add_part(area, {areas.empty() ? range.begin : areas.back().range.end, range.end}, areas);
    return area.range.end < range.end;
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

bool never_touched(AddressRange range) {
  bool touched = false;
  look_up_touched(range, [&](AddressRange /*run*/) { touched = true; });
  return !touched;
}

bool single_threaded() {
  constexpr nlink_t links_with_one_thread = 3;
  struct stat status {};
  return ::syscall(SYS_newfstatat, AT_FDCWD, "/proc/self/task", &status, 0) == 0 &&
         status.st_nlink == links_with_one_thread;
}

bool other_threads_asleep() {
  const UniqueFd threads = open_file("/proc/self/task", O_RDONLY | O_DIRECTORY);
  std::array<char, 4096> listing;
  std::size_t awake = 0;
  long size = 0;
  while ((size = ::syscall(SYS_getdents64, threads.get(), listing.data(), listing.size())) > 0) {
    for (const char* entry = listing.data(); entry < listing.data() + size;) {
      const char* name = entry + offsetof(dirent64, d_name);
      if (*name != '.' && !is_asleep(name) && ++awake > 1) return false;
      entry += load<std::uint16_t>(
          reinterpret_cast<const std::byte*>(entry + offsetof(dirent64, d_reclen)));
    }
  }
  return size == 0;
}

bool has_pinned_pages() {
  bool pinned = false;
  for_each_line(open_file("/proc/self/status", O_RDONLY).get(), [&](std::string_view line) {
    if (line.starts_with("VmLck:") || line.starts_with("VmPin:")) pinned = !line.ends_with(" 0 kB");
    return !pinned && !line.starts_with("VmPin:");
  });
  return pinned;
}

}  // namespace softhca::preload
