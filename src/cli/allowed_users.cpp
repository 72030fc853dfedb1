#include "cli/allowed_users.hpp"

#include <linux/posix_acl.h>
#include <linux/posix_acl_xattr.h>
#include <sys/stat.h>
#include <sys/xattr.h>

#include <filesystem>
#include <map>

#include "abi/control/version.hpp"
#include "base/bytes.hpp"
#include "base/packing.hpp"
#include "cli/commands.hpp"

namespace softhca::cli {
namespace {

constexpr const char* acl_attribute = "system.posix_acl_access";
constexpr auto no_id = static_cast<std::uint32_t>(ACL_UNDEFINED_ID);

/// Permissions by tag and id, which is the order that Linux demands.
using Acl = std::map<std::pair<std::uint16_t, std::uint32_t>, std::uint16_t>;

Outcome<Acl> read_acl(const std::string& path) {
  struct stat status {};
  if (::stat(path.c_str(), &status) != 0) return cannot("use the directory", path);
  const auto bits = [&](int shift) {
    return static_cast<std::uint16_t>(status.st_mode >> shift & 7);
  };
  Acl acl{{{ACL_USER_OBJ, no_id}, bits(6)},
          {{ACL_GROUP_OBJ, no_id}, bits(3)},
          {{ACL_MASK, no_id}, bits(3)},
          {{ACL_OTHER, no_id}, bits(0)}};
  Bytes stored(std::size_t{64} * 1024);
  const ssize_t size = ::getxattr(path.c_str(), acl_attribute, stored.data(), stored.size());
  for (ssize_t at = sizeof(posix_acl_xattr_header); at < size;
       at += sizeof(posix_acl_xattr_entry)) {
    const auto entry = load<posix_acl_xattr_entry>(stored.data() + at);
    acl[{entry.e_tag, entry.e_id}] = entry.e_perm;
  }
  return acl;
}

Outcome<> let_pass(const std::string& directory, std::span<const std::uint32_t> users) {
  SOFTHCA_LET(acl, read_acl(directory));
  for (const std::uint32_t user : users) acl[{ACL_USER, user}] |= ACL_EXECUTE;
  acl[{ACL_MASK, no_id}] |= ACL_EXECUTE;
  Bytes stored = to_bytes(posix_acl_xattr_header{POSIX_ACL_XATTR_VERSION});
  for (const auto& [who, permissions] : acl) {
    append_bytes(stored, bytes_in(posix_acl_xattr_entry{who.first, permissions, who.second}));
  }
  if (::setxattr(directory.c_str(), acl_attribute, stored.data(), stored.size(), 0) == 0) return {};
  return cannot("set an ACL for --allow-user on", directory);
}

/// What lies above the runtime directory is not ours to change.
void warn_of_closed_parent(std::filesystem::path directory) {
  while (directory.has_relative_path()) {
    directory = directory.parent_path();
    struct stat status {};
    if (::stat(directory.c_str(), &status) != 0 || (status.st_mode & S_IXOTH) != 0) continue;
    warn("other users may be unable to pass through " + in_quotes(directory.native()) +
         "; set SOFTHCA_RUNTIME_DIR to a directory that they can reach");
    return;
  }
}

}  // namespace

Outcome<> open_to_users(const control::FabricDirectory& fabric,
                        std::span<const std::uint32_t> users) {
  if (users.empty()) return {};
  warn_of_closed_parent(fabric.runtime());
  SOFTHCA_TRY(let_pass(fabric.runtime(), users));
  SOFTHCA_TRY(let_pass(fabric.path(), users));
  // Nobody else can get as far as these.
  const std::array<std::pair<const char*, mode_t>, 3> files{
      {{"/socket", 0666}, {"/lease", 0644}, {control::version_file, 0644}}};
  for (const auto& [name, mode] : files) {
    const std::string path = fabric.path() + name;
    if (::chmod(path.c_str(), mode) != 0) return cannot("change the mode of", path);
  }
  return {};
}

}  // namespace softhca::cli
