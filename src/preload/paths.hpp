// Which paths belong to the fabric, and where their files really are.
#pragma once

#include <fcntl.h>

#include <array>
#include <cerrno>
#include <climits>
#include <string_view>
#include <type_traits>

namespace softhca::preload {

/// A path of bounded length that needs no heap. What does not fit makes it invalid.
class PathBuffer {
 public:
  PathBuffer() { text_[0] = '\0'; }

  void append(std::string_view part);
  void shorten_to(std::size_t size);
  /// Puts the location of the fabric's tree in front, and returns the length of that.
  std::size_t move_into_tree();
  /// Becomes the path of a directory descriptor or of AT_FDCWD, as programs see it; "" for "/".
  void assign_directory(int directory);

  [[nodiscard]] bool valid() const { return valid_; }
  [[nodiscard]] const char* c_str() const { return text_.data(); }
  [[nodiscard]] std::string_view view() const { return {text_.data(), size_}; }

 private:
  std::array<char, PATH_MAX> text_;
  std::size_t size_ = 0;
  bool valid_ = true;
};

/// Where a path leads. Finding out keeps errno.
class Place {
 public:
  Place(int directory, const char* path);

  [[nodiscard]] bool in_fabric() const { return in_fabric_; }
  /// What to give the system in place of the original, with the same directory descriptor.
  [[nodiscard]] const char* path() const { return rewritten_ ? real_.c_str() : original_; }
  /// NAME, if this is /dev/infiniband/NAME; otherwise empty.
  [[nodiscard]] std::string_view device_node() const;
  [[nodiscard]] bool is_counter() const;
  [[nodiscard]] bool is_function_count() const;

 private:
  /// Returns whether ".." led out of one of the fabric's entries, which the system cannot follow.
  bool follow(std::string_view rest);
  [[nodiscard]] std::string_view shown() const { return real_.view().substr(root_size_); }

  const char* original_;
  PathBuffer real_;
  std::size_t root_size_ = 0;
  bool in_fabric_ = false;
  bool rewritten_ = false;
};

/// A path that the system has not found, with the program's own symbolic links resolved: to the
/// system, one that leads to the fabric dangles. Finding out keeps errno.
class LinkedPath {
 public:
  LinkedPath(int directory, const char* path);

  /// False also if only the original path was needed for that.
  [[nodiscard]] bool leads_to_fabric() const { return leads_to_fabric_; }
  [[nodiscard]] const char* c_str() const { return text_.data(); }

 private:
  /// Every missing file comes this way, also on a small stack. Longer paths stay missing.
  using Text = std::array<char, 512>;

  bool resolve(int directory);
  bool resolve_directory(int directory, std::size_t end);
  bool replace(std::size_t begin, std::size_t end, std::string_view with);

  Text text_;
  std::size_t size_ = 0;
  bool leads_to_fabric_ = false;
};

/// A quick look at the text alone, which rules out nearly every other path.
bool may_lead_to_fabric(const char* path);
/// Whether a relative path's last part is spelled as counters are.
bool may_name_counter(const char* path);

/// Takes the tree's own location off the front of a real path, in place. Returns the new length.
std::size_t hide_tree(char* path, std::size_t length);

/// Apart, so that other paths do not pay for its large stack frame.
template <class Use>
[[gnu::noinline]] auto with_place(int directory, const char* path, Use use) {
  return use(Place(directory, path));
}

template <class Use, class Failure>
[[gnu::noinline]] Failure try_through_links(int directory, const char* path, Use use,
                                            Failure failure) {
  const LinkedPath linked(directory, path);
  return linked.leads_to_fabric() ? with_place(directory, linked.c_str(), use) : failure;
}

/// Calls `use` with the place of a path that is `suspect`, and `plain` with any other. If that
/// finds nothing, and links lead from there to the fabric, `use` gets their target.
template <class Plain, class Use>
auto at_path(int directory, const char* path, bool suspect, Plain plain, Use use) {
  const auto result = suspect ? with_place(directory, path, use) : plain(path);
  using Outcome = std::remove_const_t<decltype(result)>;
  Outcome failure{};
  if constexpr (!std::is_pointer_v<Outcome>) --failure;
  if (result != failure || errno != ENOENT) return result;
  return try_through_links(directory, path, use, failure);
}

/// Calls `use` with the path to give the system.
template <class Use>
auto with_real_path(int directory, const char* path, Use use) {
  return at_path(directory, path, may_lead_to_fabric(path), use,
                 [=](const Place& place) { return use(place.path()); });
}

template <class Use>
auto with_real_path(const char* path, Use use) {
  return with_real_path(AT_FDCWD, path, use);
}

}  // namespace softhca::preload
