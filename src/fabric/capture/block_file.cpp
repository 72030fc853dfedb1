#include "fabric/capture/block_file.hpp"

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <sys/uio.h>

#include <tuple>

#include "base/packing.hpp"

namespace softhca::fabric {
namespace {

/// Every real page size is a multiple.
constexpr std::size_t page = 4096;
/// A type, and the length twice.
constexpr std::size_t least_block = 12;
constexpr std::uint32_t private_block = 0x80000001;
constexpr std::uint16_t private_option = 0x8001;
/// Enough to move a block's end from just before a boundary to well after it.
constexpr std::uint16_t filler_size = 20;

/// Whether a block that ends there leaves a piece too small for a guise, of its own or the next's.
bool ends_badly(std::uint64_t end) {
  const std::size_t offset = end % page;
  return offset != 0 && (offset < least_block || offset > page - least_block);
}

}  // namespace

Result<BlockFile> BlockFile::create(const std::string& path) {
  // A fabric that is about to end may still be writing to the old one.
  struct stat old {};
  if (::lstat(path.c_str(), &old) == 0 && S_ISREG(old.st_mode)) ::unlink(path.c_str());
  BlockFile created;
  // Packets hold the programs' data.
  created.file_ =
      UniqueFd(::open(path.c_str(), O_RDWR | O_CREAT | O_CLOEXEC | O_NONBLOCK | O_NOCTTY, 0600));
  if (!created.file_ || ::ftruncate(created.file_.get(), 0) != 0) return refuse_with_errno();
  return created;
}

void BlockFile::add(std::uint32_t type, ByteView body, ByteView options) {
  constexpr std::uint32_t end_of_options = 0;
  const std::size_t begin = pending_.size();
  append_bytes(pending_, bytes_in(std::array<std::uint32_t, 2>{type, 0}));
  append_bytes(pending_, body);
  append_bytes(pending_, options);
  if (ends_badly(size_ + pending_.size() + sizeof end_of_options + sizeof(std::uint32_t))) {
    append_bytes(pending_, bytes_in(std::array{private_option, filler_size}));
    pending_.resize(pending_.size() + filler_size);
  }
  append_bytes(pending_, bytes_in(end_of_options));
  const auto length = static_cast<std::uint32_t>(pending_.size() + sizeof(std::uint32_t) - begin);
  append_bytes(pending_, bytes_in(length));
  store(&pending_[begin + sizeof type], length);

  if ((size_ + begin) % page + length <= page) return;
  for (std::size_t at = begin, end = 0; at < pending_.size(); at = end) {
    end = std::min(pending_.size(), at + page - (size_ + at) % page);
    disguise(at, end);
  }
}

void BlockFile::disguise(std::size_t begin, std::size_t end) {
  const auto length = static_cast<std::uint32_t>(end - begin);
  for (const Patch guise : {Patch{begin, private_block}, {begin + 4, length}, {end - 4, length}}) {
    patches_.push_back({guise.offset, load<std::uint32_t>(&pending_[guise.offset])});
    store(&pending_[guise.offset], guise.word);
  }
}

Result<> BlockFile::write_pending() const {
  for (std::size_t done = 0; done < pending_.size();) {
    const ssize_t written = ::pwrite(file_.get(), &pending_[done], pending_.size() - done,
                                     static_cast<off_t>(size_ + done));
    if (written < 0) return refuse_with_errno();
    done += written;
  }
  return {};
}

/// The kernel heeds no signal while it copies from one page to pages that are present. And where a
/// store to a file that somebody has truncated would raise SIGBUS, this only fails.
Result<> BlockFile::reveal() const {
  if (patches_.empty()) return {};
  const std::uint64_t start = page_floor(size_);
  const std::size_t lead = size_ - start;
  const auto mapping = Mapping::of_file(file_.get(), start, lead + pending_.size());
  alignas(page) std::array<std::uint32_t, page / sizeof(std::uint32_t)> words;
  if (mapping && patches_.size() <= words.size()) {
    ::madvise(mapping->data(), mapping->size(), MADV_POPULATE_WRITE);
    std::vector<iovec> places;
    for (const Patch& patch : patches_) {
      words[places.size()] = patch.word;
      places.push_back({mapping->data() + lead + patch.offset, sizeof patch.word});
    }
    const iovec source{words.data(), places.size() * sizeof words[0]};
    const ssize_t copied =
        ::process_vm_readv(::getpid(), places.data(), places.size(), &source, 1, 0);
    if (copied == static_cast<ssize_t>(source.iov_len)) return {};
  }
  // A sandbox may forbid that call, and not every file can be mapped.
  for (const Patch& patch : patches_) {
    const auto offset = static_cast<off_t>(size_ + patch.offset);
    if (::pwrite(file_.get(), &patch.word, sizeof patch.word, offset) < 0)
      return refuse_with_errno();
  }
  return {};
}

Result<> BlockFile::flush() {
  const Result<> written = write_pending().and_then([&] { return reveal(); });
  if (written) {
    size_ += pending_.size();
  } else {
    std::ignore = ::ftruncate(file_.get(), static_cast<off_t>(size_));
  }
  pending_.clear();
  patches_.clear();
  return written;
}

}  // namespace softhca::fabric
