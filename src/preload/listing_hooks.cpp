// Hooks for reading directories. Listings of the junctions gain the fabric's entries.
#include <dirent.h>
#include <dlfcn.h>
#include <glob.h>
#include <sys/stat.h>

#include <algorithm>
#include <atomic>
#include <bit>
#include <cstddef>
#include <cstdlib>
#include <cstring>

#include "abi/control/device_nodes.hpp"
#include "abi/control/tree_layout.hpp"
#include "base/system.hpp"
#include "preload/environment.hpp"
#include "preload/next.hpp"
#include "preload/paths.hpp"

// So the `64` twins can share all code.
static_assert(sizeof(dirent) == sizeof(dirent64) && sizeof(glob_t) == sizeof(glob64_t));

namespace softhca::preload {
namespace {

using control::Junction;

/// An open stream of a junction, in which the fabric's entries follow the machine's. Or without a
/// junction one of the devices, which come by name: libibumad's tools use the first that they find,
/// and that must not be up to the file system.
struct MergedListing {
  std::atomic<DIR*> stream;
  const Junction* junction;
  DIR* additions;
  std::array<char, NAME_MAX + 1> last_name;
};

/// Streams beyond these list the machine's entries only.
SOFTHCA_BULKY constinit std::array<MergedListing, 64> listings{};
constinit std::atomic<int> listings_open{0};

SOFTHCA_EVERYDAY MergedListing* merged_listing_of(DIR* stream) {
  if (listings_open.load(std::memory_order_relaxed) == 0 || stream == nullptr) return nullptr;
  for (MergedListing& listing : listings) {
    if (listing.stream.load(std::memory_order_relaxed) == stream) return &listing;
  }
  return nullptr;
}

/// A number that stands for the file, or 0 if there is none. Keeps errno.
std::uint64_t identity_of(int directory, const char* path) {
  const int saved = errno;
  struct stat status {};
  const bool found = ::syscall(SYS_newfstatat, directory, path, &status, AT_EMPTY_PATH) == 0;
  errno = saved;
  return found ? std::rotl(std::uint64_t{status.st_dev}, 40) ^ status.st_ino : 0;
}

/// The junction that is this directory, however its path was spelled.
const Junction* junction_with(std::uint64_t asked) {
  constexpr std::uint64_t missing = 1;
  static constinit std::array<std::atomic<std::uint64_t>, control::junctions.size()> identities{};
  for (std::size_t i = 0; asked != 0 && i < identities.size(); ++i) {
    const Junction& junction = control::junctions[i];
    if (junction.prefix.empty()) continue;
    if (identities[i] == 0) {
      identities[i] = std::max<std::uint64_t>(identity_of(AT_FDCWD, junction.directory), missing);
    }
    if (identities[i] == asked) return &junction;
  }
  return nullptr;
}

bool lists_devices(std::uint64_t asked) {
  static constinit std::atomic<std::uint64_t> identity{0};
  if (identity == 0) {
    identity = with_real_path("/sys/class/infiniband",
                              [](const char* real) { return identity_of(AT_FDCWD, real); });
  }
  return asked != 0 && asked == identity;
}

[[gnu::noinline]] DIR* open_additions(const Junction& junction) {
  PathBuffer path;
  path.append(junction.directory);
  path.move_into_tree();
  const int saved = errno;
  DIR* additions = path.valid() ? SOFTHCA_NEXT(opendir)(path.c_str()) : nullptr;
  errno = saved;
  return additions;
}

DIR* merged_if_junction(DIR* stream) {
  if (stream == nullptr || fabric_directory() == nullptr) return stream;
  const std::uint64_t identity = identity_of(::dirfd(stream), "");
  const Junction* junction = junction_with(identity);
  if (junction == nullptr && !lists_devices(identity)) return stream;
  for (MergedListing& listing : listings) {
    DIR* vacant = nullptr;
    if (!listing.stream.compare_exchange_strong(vacant, stream)) continue;
    listing.junction = junction;
    listing.additions = junction != nullptr ? open_additions(*junction) : nullptr;
    listing.last_name[0] = '\0';
    ++listings_open;
    break;
  }
  return stream;
}

/// From the start of the stream.
template <class Wanted>
dirent* find_entry(DIR* stream, Wanted wanted) {
  SOFTHCA_NEXT(rewinddir)(stream);
  dirent* entry = SOFTHCA_NEXT(readdir)(stream);
  while (entry != nullptr && !wanted(*entry)) entry = SOFTHCA_NEXT(readdir)(stream);
  return entry;
}

/// There are few devices, and no memory to sort them in.
dirent* read_next_by_name(MergedListing& listing) {
  for (;;) {
    decltype(listing.last_name) next{};
    find_entry(listing.stream, [&](const dirent& entry) {
      if (::strverscmp(entry.d_name, listing.last_name.data()) > 0 &&
          (next[0] == '\0' || ::strverscmp(entry.d_name, next.data()) < 0)) {
        next[std::string_view(entry.d_name).copy(next.data(), NAME_MAX)] = '\0';
      }
      return false;
    });
    if (next[0] == '\0') return nullptr;
    listing.last_name = next;
    const auto named = [&](const dirent& entry) {
      return std::strcmp(entry.d_name, next.data()) == 0;
    };
    // It may have been removed meanwhile.
    if (dirent* entry = find_entry(listing.stream, named)) return entry;
  }
}

dirent* read_merged(MergedListing& listing) {
  if (listing.junction == nullptr) return read_next_by_name(listing);
  const auto next_where = [&](DIR* stream, bool fabrics) {
    dirent* entry = nullptr;
    do {
      entry = SOFTHCA_NEXT(readdir)(stream);
    } while (entry != nullptr &&
             std::string_view(entry->d_name).starts_with(listing.junction->prefix) != fabrics);
    return entry;
  };
  dirent* entry = next_where(listing.stream, false);
  return entry != nullptr || listing.additions == nullptr ? entry
                                                          : next_where(listing.additions, true);
}

template <class Entry, class Read>
Entry* read_entry(DIR* stream, Read read) {
  if (MergedListing* listing = merged_listing_of(stream)) {
    return reinterpret_cast<Entry*>(read_merged(*listing));
  }
  Entry* entry = read(stream);
  if (entry != nullptr && entry->d_type == DT_REG && fabric_directory() != nullptr &&
      control::device_number_of_node(entry->d_name) &&
      with_place(::dirfd(stream), entry->d_name,
                 [](const Place& place) { return !place.device_node().empty(); })) {
    entry->d_type = DT_CHR;
  }
  return entry;
}

template <class Entry, class Read>
int read_into(DIR* stream, Entry* entry, Entry** result, Read read) {
  MergedListing* listing = merged_listing_of(stream);
  if (listing == nullptr) return read(stream, entry, result);
  const dirent* next = read_merged(*listing);
  if (next != nullptr) {
    std::memcpy(entry, next, offsetof(dirent, d_name) + std::strlen(next->d_name) + 1);
  }
  *result = next != nullptr ? entry : nullptr;
  return 0;
}

/// `position` is 0, or what `telldir` has given.
void prepare_to_seek(DIR* stream, long position) {
  MergedListing* listing = merged_listing_of(stream);
  if (listing == nullptr) return;
  if (listing->additions != nullptr) SOFTHCA_NEXT(rewinddir)(listing->additions);
  if (listing->junction != nullptr) return;
  listing->last_name = {};
  const auto ends_there = [&](const dirent& entry) { return entry.d_off == position; };
  if (const dirent* last = position != 0 ? find_entry(stream, ends_there) : nullptr) {
    std::string_view(last->d_name).copy(listing->last_name.data(), NAME_MAX);
  }
}

/// Appends a copy of `entry` to an array that the program will free. It may have an allocator of
/// its own, which a call of `realloc` or `free` from here would pass by, since those are our hooks.
template <class Entry>
bool append_copy(Entry**& entries, int& count, const Entry& entry) {
  auto* grown = static_cast<Entry**>(::reallocarray(entries, count + 1, sizeof(void*)));
  if (grown == nullptr) return false;
  entries = grown;
  entries[count] = static_cast<Entry*>(std::malloc(entry.d_reclen));
  if (entries[count] == nullptr) return false;
  std::memcpy(entries[count++], &entry, entry.d_reclen);
  return true;
}

/// libc's scandir does not read through the hooks.
template <class Entry>
int scan_junction(const Junction& junction, Entry*** result, int (*wanted)(const Entry*),
                  int (*compare)(const Entry**, const Entry**)) {
  DIR* stream = ::opendir(junction.directory);
  if (stream == nullptr) return -1;
  Entry** entries = nullptr;
  int count = 0;
  bool complete = true;
  while (const auto* entry = reinterpret_cast<const Entry*>(::readdir(stream))) {
    if (wanted == nullptr || wanted(entry) != 0) {
      complete = complete && append_copy(entries, count, *entry);
    }
  }
  ::closedir(stream);
  if (!complete) {
    const auto release = reinterpret_cast<void (*)(void*)>(::dlsym(RTLD_DEFAULT, "free"));
    while (count > 0) release(entries[--count]);
    release(entries);
    errno = ENOMEM;
    return -1;
  }
  if (compare != nullptr && count > 0) {
    std::qsort(entries, count, sizeof(void*), reinterpret_cast<comparison_fn_t>(compare));
  }
  *result = entries;
  return count;
}

template <class Entry, class Scan>
int scan(int directory, const char* path, Entry*** result, int (*wanted)(const Entry*),
         int (*compare)(const Entry**, const Entry**), Scan scan_plainly) {
  return with_real_path(directory, path, [&](const char* real) {
    const bool may_be_junction = real[0] != '\0' && fabric_directory() != nullptr;
    const Junction* junction =
        may_be_junction ? junction_with(identity_of(directory, real)) : nullptr;
    return junction != nullptr ? scan_junction(*junction, result, wanted, compare)
                               : scan_plainly(real);
  });
}

/// Nor does libc's glob, unless it is handed the functions to use.
template <class Matches, class Glob>
int glob_through_hooks(int flags, Matches* matches, Glob glob) {
  if (fabric_directory() == nullptr || (flags & GLOB_ALTDIRFUNC) != 0 || matches == nullptr) {
    return glob(flags);
  }
  matches->gl_opendir = [](const char* path) -> void* { return ::opendir(path); };
  matches->gl_closedir = [](void* stream) { ::closedir(static_cast<DIR*>(stream)); };
  matches->gl_readdir = reinterpret_cast<decltype(matches->gl_readdir)>(&::readdir);
  matches->gl_stat = reinterpret_cast<decltype(matches->gl_stat)>(&::stat);
  matches->gl_lstat = reinterpret_cast<decltype(matches->gl_lstat)>(&::lstat);
  const int result = glob(flags | GLOB_ALTDIRFUNC);
  matches->gl_flags &= ~GLOB_ALTDIRFUNC;
  return result;
}

}  // namespace
}  // namespace softhca::preload

using namespace softhca::preload;

SOFTHCA_HOOK DIR* opendir(const char* path) {
  return merged_if_junction(with_real_path(path, SOFTHCA_NEXT(opendir)));
}

SOFTHCA_HOOK DIR* fdopendir(int fd) { return merged_if_junction(SOFTHCA_NEXT(fdopendir)(fd)); }

SOFTHCA_HOOK int closedir(DIR* stream) {
  if (MergedListing* listing = merged_listing_of(stream)) {
    if (listing->additions != nullptr) SOFTHCA_NEXT(closedir)(listing->additions);
    listing->stream = nullptr;
    --listings_open;
  }
  return SOFTHCA_NEXT(closedir)(stream);
}

SOFTHCA_HOOK void rewinddir(DIR* stream) noexcept {
  prepare_to_seek(stream, 0);
  SOFTHCA_NEXT(rewinddir)(stream);
}

SOFTHCA_HOOK void seekdir(DIR* stream, long position) noexcept {
  prepare_to_seek(stream, position);
  SOFTHCA_NEXT(seekdir)(stream, position);
}

// NOLINTBEGIN(bugprone-macro-parentheses)
#define SOFTHCA_LISTING_HOOKS(readdir, scandir, scandirat, glob, Entry, Matches)           \
  SOFTHCA_HOOK Entry* readdir(DIR* stream) {                                               \
    return read_entry<Entry>(stream, SOFTHCA_NEXT(readdir));                               \
  }                                                                                        \
  SOFTHCA_HOOK int scandir(const char* path, Entry*** result, int (*wanted)(const Entry*), \
                           int (*compare)(const Entry**, const Entry**)) {                 \
    return scan(AT_FDCWD, path, result, wanted, compare, [&](const char* real) {           \
      return SOFTHCA_NEXT(scandir)(real, result, wanted, compare);                         \
    });                                                                                    \
  }                                                                                        \
  SOFTHCA_HOOK int scandirat(int directory, const char* path, Entry*** result,             \
                             int (*wanted)(const Entry*),                                  \
                             int (*compare)(const Entry**, const Entry**)) {               \
    return scan(directory, path, result, wanted, compare, [&](const char* real) {          \
      return SOFTHCA_NEXT(scandirat)(directory, real, result, wanted, compare);            \
    });                                                                                    \
  }                                                                                        \
  SOFTHCA_HOOK int glob(const char* pattern, int flags, int (*on_error)(const char*, int), \
                        Matches* matches) noexcept {                                       \
    return glob_through_hooks(flags, matches, [&](int all_flags) {                         \
      return SOFTHCA_NEXT(glob)(pattern, all_flags, on_error, matches);                    \
    });                                                                                    \
  }
// NOLINTEND(bugprone-macro-parentheses)

#pragma GCC diagnostic ignored "-Wdeprecated-declarations"
SOFTHCA_HOOK int readdir_r(DIR* stream, dirent* entry, dirent** result) {
  return read_into(stream, entry, result, SOFTHCA_NEXT(readdir_r));
}

SOFTHCA_HOOK int readdir64_r(DIR* stream, dirent64* entry, dirent64** result) {
  return read_into(stream, entry, result, SOFTHCA_NEXT(readdir64_r));
}

SOFTHCA_LISTING_HOOKS(readdir, scandir, scandirat, glob, dirent, glob_t)
SOFTHCA_LISTING_HOOKS(readdir64, scandir64, scandirat64, glob64, dirent64, glob64_t)
