// Appends pcapng blocks to a file so that it is valid at every instant.
//
// SIGKILL can cut a write short, though only at a page boundary. So each piece of a block that lies
// across one is first written in the guise of a whole block of a private type, which readers skip.
// One copy by the kernel then puts the true bytes in place of all those guises.
#pragma once

#include <string>

#include "base/bytes.hpp"
#include "base/result.hpp"
#include "base/system.hpp"

namespace softhca::fabric {

class BlockFile {
 public:
  /// Replaces whatever regular file has that name.
  static Result<BlockFile> create(const std::string& path);

  /// `body` and `options` are what lies between the lengths. Both are padded, and the options have
  /// no end yet.
  void add(std::uint32_t type, ByteView body, ByteView options);
  /// Writes what has been added. After a failure the file ends with the last flush.
  Result<> flush();

  [[nodiscard]] std::size_t pending() const { return pending_.size(); }

 private:
  /// True bytes that a guise covers.
  struct Patch {
    std::size_t offset;
    std::uint32_t word;
  };

  void disguise(std::size_t begin, std::size_t end);
  Result<> write_pending() const;
  Result<> reveal() const;

  UniqueFd file_;
  std::uint64_t size_ = 0;
  Bytes pending_;
  std::vector<Patch> patches_;
};

}  // namespace softhca::fabric
