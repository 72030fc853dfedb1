// Which paths belong to the fabric, and where their files really are.
#pragma once

#include <fcntl.h>

#include <array>
#include <climits>
#include <string_view>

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

/// Calls `use` with the path to give the system.
template <class Use>
auto with_real_path(int directory, const char* path, Use use) {
  if (!may_lead_to_fabric(path)) return use(path);
  return with_place(directory, path, [=](const Place& place) { return use(place.path()); });
}

template <class Use>
auto with_real_path(const char* path, Use use) {
  return with_real_path(AT_FDCWD, path, use);
}

}  // namespace softhca::preload
