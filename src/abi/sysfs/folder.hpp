// An open directory of the tree, and the ways in which its entries are written.
#pragma once

#include <sys/types.h>

#include <string>
#include <string_view>

#include "abi/sysfs/attributes.hpp"
#include "base/system.hpp"

namespace softhca::sysfs {

class Folder {
 public:
  static Result<Folder> open(const std::string& path);

  /// The folder at a relative `path`, made with its parents if it is missing.
  [[nodiscard]] Result<Folder> enter(const std::string& path) const;

  [[nodiscard]] Result<> add_file(const std::string& name, std::string_view text,
                                  mode_t mode = 0444) const;
  [[nodiscard]] Result<> add_link(const std::string& name, const std::string& target) const;
  void remove(const std::string& name) const;
  /// With all that is below it.
  void remove_all(const std::string& path) const;
  /// 0 if there is no such file.
  [[nodiscard]] ino_t inode_of(const std::string& path) const;

  /// Keeps the file's identity, for readers that hold it open.
  [[nodiscard]] Result<> overwrite(const std::string& name, std::string_view text) const;

  /// Writes what differs from `before`, which is empty at first.
  [[nodiscard]] Result<> write(const Attributes& before, const Attributes& now) const;
  [[nodiscard]] Result<> write(const Table& before, const Table& now) const;

 private:
  explicit Folder(UniqueFd directory) : directory_(std::move(directory)) {}
  [[nodiscard]] UniqueFd open_for_writing(const std::string& name) const;
  [[nodiscard]] Result<> add_row(const std::string& name, std::string_view text) const;
  [[nodiscard]] Result<> change_row(const std::string& name, std::string_view text) const;

  UniqueFd directory_;
};

}  // namespace softhca::sysfs
