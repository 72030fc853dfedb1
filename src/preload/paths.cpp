#include "preload/paths.hpp"

#include <algorithm>
#include <cerrno>
#include <charconv>
#include <cstring>
#include <utility>

#include "abi/control/device_nodes.hpp"
#include "abi/control/hosts.hpp"
#include "abi/control/tree_layout.hpp"
#include "base/placement.hpp"
#include "base/system.hpp"
#include "preload/environment.hpp"

namespace softhca::preload {
namespace {

using control::Junction;
using control::junctions;

/// Every path that needs our attention has a part that starts with one of these.
constexpr std::array<std::string_view, 9> telltales{"infiniband",
                                                    control::uverbs_node_prefix,
                                                    control::umad_node_prefix,
                                                    control::issm_node_prefix,
                                                    control::rdma_cm_node,
                                                    control::pci_domain_prefix,
                                                    control::pci_host_bridge,
                                                    "pci/drivers/",
                                                    "net/"};

/// The directories that lie on the way to a junction. A path that starts with none of them, and
/// with no telltale, stays where it is.
constexpr std::array<std::string_view, 8> waypoints{".",   "sys/", "class/", "misc/",
                                                    "dev", "bus/", "pci/",   "drivers/"};

/// Spelt out for each word, so that nearly always only a letter or two are compared.
template <const auto& Words, std::size_t Index = 0>
bool starts_with_one_of(const char* text) {
  if constexpr (Index == Words.size()) {
    return false;
  } else {
    constexpr std::string_view word = Words[Index];
    return (text[0] == word[0] &&
            (word.size() == 1 ||
             (text[1] == word[1] && std::strncmp(text, word.data(), word.size()) == 0))) ||
           starts_with_one_of<Words, Index + 1>(text);
  }
}

bool starts_towards_fabric(const char* path) {
  const char* part = path;
  while (*part == '/') ++part;
  if (starts_with_one_of<waypoints>(part)) return true;
  if (part == path) return starts_with_one_of<telltales>(part);
  const char* fabric = fabric_directory();
  return fabric != nullptr && path[1] == fabric[1] &&
         std::strncmp(path, fabric, std::strlen(fabric)) == 0;
}

bool is_within(std::string_view path, std::string_view directory) {
  return path.starts_with(directory) &&
         (path.size() == directory.size() || path[directory.size()] == '/');
}

/// The length of the tree's location if `path` starts with it, or 0.
std::size_t tree_prefix_of(std::string_view path) {
  const char* fabric = fabric_directory();
  if (fabric == nullptr || !path.starts_with(fabric)) return 0;
  std::size_t size = std::strlen(fabric);
  if (!path.substr(size).starts_with(host_folder())) return 0;
  size += host_folder().size();
  if (!path.substr(size).starts_with(control::tree_root)) return 0;
  size += control::tree_root.size();
  // A view's links lead into the whole tree.
  if (is_within(path.substr(size), device_view())) return size + device_view().size();
  return is_within(path.substr(size), "") ? size : 0;
}

/// The length of the start of `path` that is an interface's link to its device, or 0.
std::size_t interface_link_in(std::string_view path) {
  constexpr std::string_view interfaces = "/net/", link = "/device";
  const std::size_t start = path.find(interfaces);
  if (!path.starts_with("/sys/") || start == path.npos) return 0;
  const std::size_t end = std::min(path.find('/', start + interfaces.size()), path.size());
  return is_within(path.substr(end), link) ? end + link.size() : 0;
}

/// The length of the start of `path` that names an entry of the fabric, or 0.
std::size_t fabric_entry_in(std::string_view path) {
  for (const Junction& junction : junctions) {
    const std::string_view directory = junction.directory;
    if (path.size() > directory.size() + 1 && is_within(path, directory) &&
        path.substr(directory.size() + 1).starts_with(junction.prefix)) {
      return std::min(path.find('/', directory.size() + 1), path.size());
    }
  }
  return interface_link_in(path);
}

/// Whether `path` is known to be no symbolic link, so that ".." after it can be taken literally.
bool is_plain_directory(std::string_view path) {
  if (const std::size_t entry = fabric_entry_in(path); entry != 0) {
    return entry == path.size() && !is_within(path, control::pci_links) &&
           interface_link_in(path) == 0;
  }
  return std::any_of(junctions.begin(), junctions.end(),
                     [&](const Junction& junction) { return is_within(junction.directory, path); });
}

bool is_claimed_only_if_present(std::string_view path) {
  if (interface_link_in(path) != 0) return true;
  return std::any_of(junctions.begin(), junctions.end(), [&](const Junction& junction) {
    return junction.prefix.empty() && is_within(path, junction.directory);
  });
}

/// What a host without namespaces has in place of this file of the machine; empty for any other.
std::string_view host_file_for(const char* path) {
  if (!shares_machine()) return {};
  for (const control::HostFile& file : control::host_files) {
    if (std::strcmp(path, file.path) == 0) return file.own;
  }
  return {};
}

std::string_view parent_of(std::string_view path) { return path.substr(0, path.rfind('/')); }

[[gnu::noinline]] bool is_in_fabric(int directory, const char* path) {
  return Place(directory, path).in_fabric();
}

}  // namespace

void PathBuffer::append(std::string_view part) {
  valid_ = valid_ && size_ + part.size() < text_.size();
  if (!valid_) return;
  part.copy(text_.data() + size_, part.size());
  shorten_to(size_ + part.size());
}

void PathBuffer::shorten_to(std::size_t size) {
  size_ = size;
  text_[size] = '\0';
}

std::size_t PathBuffer::move_into_tree() {
  const std::string_view fabric = fabric_directory();
  const std::string_view host = host_folder(), view = device_view();
  const std::size_t added = fabric.size() + host.size() + control::tree_root.size() + view.size();
  valid_ = valid_ && size_ + added < text_.size();
  if (!valid_) return 0;
  std::memmove(text_.data() + added, text_.data(), size_);
  char* end = text_.data();
  for (const std::string_view part : {fabric, host, control::tree_root, view}) {
    end += part.copy(end, part.size());
  }
  shorten_to(size_ + added);
  return added;
}

void PathBuffer::assign_directory(int directory) {
  long size = 0;
  if (directory == AT_FDCWD) {
    size = ::syscall(SYS_getcwd, text_.data(), text_.size()) - 1;
  } else {
    constexpr std::string_view descriptors = "/proc/thread-self/fd/";
    std::array<char, descriptors.size() + 12> link{};
    descriptors.copy(link.data(), descriptors.size());
    std::to_chars(link.data() + descriptors.size(), &link.back(), directory);
    size = ::syscall(SYS_readlinkat, AT_FDCWD, link.data(), text_.data(), text_.size() - 1);
  }
  valid_ = size > 0 && text_[0] == '/';
  shorten_to(valid_ && size > 1 ? hide_tree(text_.data(), size) : 0);
}

Place::Place(int directory, const char* path) : original_(path) {
  if (const std::string_view own = host_file_for(path); !own.empty()) {
    for (const std::string_view part : {std::string_view(fabric_directory()), host_folder(), own}) {
      real_.append(part);
    }
    rewritten_ = real_.valid();
    return;
  }
  const int saved = errno;
  std::string_view rest = path;
  if (rest.starts_with('/')) {
    rest.remove_prefix(tree_prefix_of(rest));
  } else {
    real_.assign_directory(directory);
  }
  const bool passed_through_fabric = follow(rest);
  if (fabric_entry_in(real_.view()) != 0) {
    const bool must_exist = is_claimed_only_if_present(real_.view());
    root_size_ = real_.move_into_tree();
    in_fabric_ = real_.valid() &&
                 (!must_exist || ::syscall(SYS_faccessat, AT_FDCWD, real_.c_str(), F_OK) == 0);
    rewritten_ = in_fabric_;
  } else {
    rewritten_ = passed_through_fabric && real_.valid();
  }
  errno = saved;
}

bool Place::follow(std::string_view rest) {
  const bool wants_directory = rest.ends_with('/') || rest.ends_with("/.") || rest == ".";
  bool passed_through_fabric = false;
  // The directory at which it starts has no links in its path.
  bool at_start = true;
  while (!rest.empty()) {
    const std::string_view part = rest.substr(0, rest.find('/'));
    rest.remove_prefix(std::min(part.size() + 1, rest.size()));
    if (part.empty() || part == ".") continue;
    if (part == ".." && (at_start || is_plain_directory(real_.view()))) {
      passed_through_fabric = passed_through_fabric || fabric_entry_in(real_.view()) != 0;
      real_.shorten_to(parent_of(real_.view()).size());
    } else {
      at_start = false;
      real_.append("/");
      real_.append(part);
    }
  }
  if (wants_directory || real_.view().empty()) real_.append("/");
  return passed_through_fabric;
}

std::string_view Place::device_node() const {
  if (!in_fabric_ || parent_of(shown()) != "/dev/infiniband") return {};
  return shown().substr(shown().rfind('/') + 1);
}

bool Place::is_counter() const {
  const std::string_view parent = parent_of(shown());
  return in_fabric_ && (parent.ends_with("/counters") || parent.ends_with("/hw_counters"));
}

bool Place::is_function_count() const {
  return in_fabric_ && shown().substr(shown().rfind('/') + 1) == control::function_count_file;
}

SOFTHCA_EVERYDAY LinkedPath::LinkedPath(int directory, const char* path) {
  if (path == nullptr || fabric_directory() == nullptr) return;
  const int saved = errno;
  text_[0] = '\0';
  leads_to_fabric_ = replace(0, 0, path) && resolve(directory) &&
                     is_in_fabric(directory, c_str()) &&
                     !(may_lead_to_fabric(path) && is_in_fabric(directory, path));
  errno = saved;
}

/// Works backwards to the last part that exists, which mostly takes two calls. False if the path
/// is just missing.
SOFTHCA_EVERYDAY bool LinkedPath::resolve(int directory) {
  constexpr int most_links = 40;
  std::size_t end = size_;
  for (int links = 0; end != 0 && links < most_links;) {
    Text target;
    const char after = std::exchange(text_[end], '\0');
    const long size = ::syscall(SYS_readlinkat, directory, c_str(), target.data(), target.size());
    text_[end] = after;
    const std::size_t start = std::string_view(c_str(), end).rfind('/') + 1;
    if (size > 0) {
      if (!replace(target[0] == '/' ? 0 : start, end, std::string_view(target.data(), size))) break;
      if (may_lead_to_fabric(c_str()) && is_in_fabric(directory, c_str())) return true;
      end = size_;
      ++links;
    } else if (errno == ENOENT) {
      end = start == 0 ? 0 : start - 1;
    } else {
      // The link may lie further up, as one to /sys does.
      return after != '\0' && starts_with_one_of<telltales>(&text_[end + 1]) &&
             resolve_directory(directory, end);
    }
  }
  return false;
}

[[gnu::noinline]] bool LinkedPath::resolve_directory(int directory, std::size_t end) {
  text_[end] = '\0';
  const UniqueFd found(::syscall(SYS_openat, directory, c_str(), O_PATH | O_CLOEXEC));
  text_[end] = '/';
  PathBuffer real;
  real.assign_directory(found.get());
  return real.valid() && replace(0, end, real.view());
}

SOFTHCA_EVERYDAY bool LinkedPath::replace(std::size_t begin, std::size_t end,
                                          std::string_view with) {
  const std::size_t rest = size_ - end, size = begin + with.size() + rest;
  if (size >= text_.size()) return false;
  std::memmove(&text_[size - rest], &text_[end], rest + 1);
  with.copy(&text_[begin], with.size());
  size_ = size;
  return true;
}

[[gnu::flatten]] SOFTHCA_EVERYDAY bool may_lead_to_fabric(const char* path) {
  if (path == nullptr) return false;
  if (!starts_towards_fabric(path)) return !host_file_for(path).empty();
  for (const char* part = path; part != nullptr; part = std::strchr(part, '/')) {
    while (*part == '/') ++part;
    if (starts_with_one_of<telltales>(part)) return fabric_directory() != nullptr;
  }
  return false;
}

SOFTHCA_EVERYDAY bool may_name_counter(const char* path) {
  if (path == nullptr || path[0] == '/') return false;
  const char* slash = std::strrchr(path, '/');
  const char* name = slash != nullptr ? slash + 1 : path;
  return std::strchr(name, '.') == nullptr && std::strchr(name, '_') != nullptr &&
         fabric_directory() != nullptr;
}

[[gnu::flatten]] SOFTHCA_EVERYDAY std::size_t hide_tree(char* path, std::size_t length) {
  const std::size_t prefix = tree_prefix_of({path, length});
  if (prefix == 0 || prefix == length) return length;
  std::memmove(path, path + prefix, length - prefix);
  return length - prefix;
}

}  // namespace softhca::preload
