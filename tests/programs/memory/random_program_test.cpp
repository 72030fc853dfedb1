// A seeded random program changes its memory in every way that it can, and writes down what it
// sees. It runs twice. Once it opens no device, and pins buffers with io_uring, which really pins.
// Once it registers them instead, and reads and writes them by RDMA. It must see the same.
#include <fcntl.h>
#include <liburing.h>
#include <linux/futex.h>
#include <sys/prctl.h>
#include <sys/syscall.h>
#include <sys/wait.h>

#include <algorithm>
#include <atomic>
#include <fstream>
#include <random>
#include <sstream>
#include <thread>

#include "programs/support/target.hpp"
#include "programs/support/transcript.hpp"

namespace programs::random_program_test {
namespace {

constexpr std::size_t arena_pages = 96, most_pages = 12, pin_count = 6, steps = 250;
constexpr int read_write = PROT_READ | PROT_WRITE;
/// The same in both runs, and far from where the kernel would put anything.
// NOLINTNEXTLINE(performance-no-int-to-ptr)
auto* const arena = reinterpret_cast<std::uint8_t*>(0x2000'0000'0000);

std::size_t hash_of(Bytes bytes) {
  return std::hash<std::string_view>()({reinterpret_cast<const char*>(bytes.data()), bytes.size()});
}

/// Buffers that keep their pages, and a device that reads and writes them.
class Pins {
 public:
  virtual ~Pins() = default;
  /// An errno, or 0. Empty bytes free the slot.
  virtual int pin(std::size_t slot, Bytes bytes) = 0;
  /// `far` asks for another process to do it.
  virtual void write(std::size_t slot, Bytes bytes, std::size_t seed, bool far) = 0;
  virtual std::size_t read_hash(std::size_t slot, Bytes bytes, bool far) = 0;
};

class RingPins final : public Pins {
 public:
  RingPins() {
    must(-io_uring_queue_init(4, &ring_, 0));
    must(-io_uring_register_buffers_sparse(&ring_, pin_count));
  }
  ~RingPins() override { io_uring_queue_exit(&ring_); }

  int pin(std::size_t slot, Bytes bytes) override {
    const iovec buffer{bytes.empty() ? nullptr : bytes.data(), bytes.size()};
    return -std::min(0, io_uring_register_buffers_update_tag(&ring_, static_cast<unsigned>(slot),
                                                             &buffer, nullptr, 1));
  }
  void write(std::size_t slot, Bytes bytes, std::size_t seed, bool /*far*/) override {
    fill(staging_.bytes(0, bytes.size()), seed);
    transfer(IORING_OP_READ_FIXED, slot, bytes);
  }
  std::size_t read_hash(std::size_t slot, Bytes bytes, bool /*far*/) override {
    transfer(IORING_OP_WRITE_FIXED, slot, bytes);
    return hash_of(staging_.bytes(0, bytes.size()));
  }

 private:
  static int make_file() {
    const int file = ::memfd_create("staging", 0);
    must(::ftruncate(file, Side::buffer_size));
    return file;
  }
  void transfer(int operation, std::size_t slot, Bytes bytes) {
    io_uring_sqe* request = io_uring_get_sqe(&ring_);
    io_uring_prep_rw(operation, request, file_, bytes.data(), static_cast<unsigned>(bytes.size()),
                     0);
    request->buf_index = static_cast<std::uint16_t>(slot);
    io_uring_cqe* done = nullptr;
    io_uring_submit(&ring_);
    must(-io_uring_wait_cqe(&ring_, &done));
    EXPECT_EQ(done->res, std::ssize(bytes));
    io_uring_cqe_seen(&ring_, done);
  }

  io_uring ring_{};
  int file_ = make_file();
  Mapping staging_{Side::buffer_size, MAP_SHARED, file_};
};

class KeyPins final : public Pins {
 public:
  KeyPins() { connect(near_.qp, loop_); }

  int pin(std::size_t slot, Bytes bytes) override {
    regions_[slot].reset(bytes.empty() ? nullptr
                                       : ibv_reg_mr(target_.side.device.pd(), bytes.data(),
                                                    bytes.size(), full_access));
    return bytes.empty() || regions_[slot] ? 0 : errno;
  }
  void write(std::size_t slot, Bytes bytes, std::size_t seed, bool far) override {
    run(far, [=, to = remote_of(*regions_[slot]), size = bytes.size()](Side& side) {
      fill(side.buffer.bytes(0, size), seed);
      EXPECT_EQ(side.qp.execute({IBV_WR_RDMA_WRITE, {side.buffer.segment(0, size)}, to}),
                IBV_WC_SUCCESS);
      return std::size_t{};
    });
  }
  std::size_t read_hash(std::size_t slot, Bytes bytes, bool far) override {
    return run(far, [from = remote_of(*regions_[slot]), size = bytes.size()](Side& side) {
      EXPECT_EQ(side.qp.execute({IBV_WR_RDMA_READ, {side.buffer.segment(0, size)}, from}),
                IBV_WC_SUCCESS);
      return hash_of(side.buffer.bytes(0, size));
    });
  }

 private:
  template <class Action>
  std::size_t run(bool far, Action action) {
    return far ? target_.peer.run(action) : action(near_);
  }

  Target target_;
  Side near_;
  QueuePair loop_{target_.side.device};
  std::array<Owned<ibv_mr>, pin_count> regions_;
};

class Program {
 public:
  Program(unsigned seed, Pins& pins) : random_(seed), pins_(pins) {
    must(::ftruncate(shared_file_, static_cast<off_t>(arena_pages * page)));
    const Mapping block(most_pages * page);
    fill(block.bytes(), 77);
    EXPECT_EQ(::pwrite(disk_file_, block.data(), block.size(), 0), std::ssize(block.bytes()));
    // Not every file system has it.
    ::fcntl(disk_file_, F_SETFL, O_DIRECT);
  }

  std::string run() {
    static constexpr std::array actions{
        &Program::map,      &Program::map,       &Program::map,     &Program::unmap,
        &Program::remap,    &Program::advise,    &Program::advise,  &Program::protect,
        &Program::lock,     &Program::store,     &Program::fork,    &Program::sleep_and_wake,
        &Program::allocate, &Program::read_disk, &Program::pin,     &Program::pin,
        &Program::use_pin,  &Program::use_pin,   &Program::use_pin, &Program::use_own_ring};
    for (step_ = 0; step_ < steps; ++step_) {
      log_ << step_ << ' ';
      (this->*actions[below(actions.size())])();
      log_ << " contents " << contents();
      if (step_ % 10 == 9) log_ << " flags " << flags();
      log_ << '\n';
    }
    return log_.str();
  }

 private:
  std::size_t below(std::size_t limit) { return random_() % limit; }
  template <class Value>
  Value any_of(std::initializer_list<Value> values) {
    return std::data(values)[below(values.size())];
  }
  Bytes any_pages(const char* action) {
    const std::size_t first = below(arena_pages),
                      count = 1 + below(std::min(most_pages, arena_pages - first));
    log_ << action << ' ' << first << '+' << count;
    return {arena + first * page, count * page};
  }
  /// Pages that one call has mapped. How far the kernel joins others is its own affair.
  Bytes pages_of_one_mapping(const char* action) {
    const Bytes pages = any_pages(action);
    const std::span origins = origins_of(pages);
    return pages.first(
        (std::ranges::adjacent_find(origins, std::not_equal_to()) - origins.begin()) %
            origins.size() * page +
        page);
  }
  std::span<std::size_t> origins_of(Bytes pages) {
    return std::span(origins_).subspan((pages.data() - arena) / page, pages.size() / page);
  }
  bool note(long result) {
    log_ << " -> " << (result < 0 ? errno : 0);
    return result >= 0;
  }
  bool note(void* mapped) { return note(mapped == MAP_FAILED ? -1L : 0L); }

  /// By system call, so that a protected page fails the call and not the program.
  long put(Bytes bytes) {
    std::vector<std::uint8_t> pattern(bytes.size());
    fill(pattern, step_);
    const iovec from{pattern.data(), pattern.size()}, to{bytes.data(), bytes.size()};
    return ::process_vm_writev(::getpid(), &from, 1, &to, 1, 0);
  }

  std::size_t contents() const {
    const int memory = ::open("/proc/self/mem", O_RDONLY);
    std::vector<std::uint8_t> bytes(arena_pages * page, 0xee);
    for (std::size_t at = 0; at < bytes.size(); at += page) {
      const long size =
          ::pread(memory, &bytes[at], bytes.size() - at, reinterpret_cast<off_t>(arena + at));
      at += std::max(size, 0L);
    }
    ::close(memory);
    std::size_t hash = hash_of(bytes);
    for (const Bytes block : blocks_) hash = hash * 31 + hash_of(block);
    return hash;
  }

  /// For each page. Those that tell of the kernel's accounting are left out.
  static std::string flags() {
    std::vector<std::string> pages(arena_pages);
    std::ifstream smaps("/proc/self/smaps");
    const auto base = reinterpret_cast<std::size_t>(arena);
    std::size_t begin = 0, end = 0;
    for (std::string line; std::getline(smaps, line) && begin < base + arena_pages * page;) {
      if (!std::isupper(line[0])) {
        begin = std::stoul(line, nullptr, 16);
        end = std::stoul(line.substr(line.find('-') + 1), nullptr, 16);
      }
      if (!line.starts_with("VmFlags:") || begin < base) continue;
      for (const char* flag : {"rd", "wr", "sh", "lo", "lf", "dc", "dd", "wf", "nr", "rr"}) {
        if (line.find(flag) == std::string::npos) continue;
        for (std::size_t at = begin; at < end; at += page) pages[(at - base) / page] += flag;
      }
    }
    std::string all;
    for (const std::string& one : pages) all += one + ',';
    return all;
  }

  void map() {
    const Bytes pages = any_pages("map");
    const int anonymous = MAP_PRIVATE | MAP_ANONYMOUS;
    const int flags = any_of({anonymous, anonymous, anonymous | MAP_NORESERVE,
                              anonymous | MAP_LOCKED, MAP_SHARED | MAP_ANONYMOUS, MAP_SHARED});
    const int file = below(8) == 0 ? -1 : shared_file_;
    const auto offset = static_cast<off_t>(below(arena_pages - most_pages) * page);
    log_ << ' ' << flags;
    if (!note(::mmap(pages.data(), pages.size(), read_write, flags | MAP_FIXED, file, offset)))
      return;
    put(pages);
    std::ranges::fill(origins_of(pages), step_ + 1);
  }
  void unmap() {
    const Bytes pages = any_pages("unmap");
    if (note(::munmap(pages.data(), pages.size()))) std::ranges::fill(origins_of(pages), 0);
  }
  void remap() {
    const Bytes from = pages_of_one_mapping("remap");
    Bytes to = any_pages(" to");
    // A shared object does not grow with its mapping.
    to = to.first(std::min(to.size(), from.size()));
    if (origins_of(from)[0] == 0 ||
        (from.data() < to.data() + to.size() && to.data() < from.data() + from.size()))
      return;
    if (!note(::mremap(from.data(), from.size(), to.size(), MREMAP_MAYMOVE | MREMAP_FIXED,
                       to.data())))
      return;
    std::ranges::fill(origins_of(from), 0);
    std::ranges::fill(origins_of(to), step_ + 1);
  }
  /// Flags split a mapping.
  void mark_split(Bytes pages) {
    for (std::size_t& origin : origins_of(pages)) origin = origin == 0 ? 0 : origin * 1009 + step_;
  }
  void advise() {
    const Bytes pages = any_pages("advise");
    const int advice = any_of({MADV_DONTNEED, MADV_DONTNEED, MADV_DONTNEED, MADV_DONTFORK,
                               MADV_DOFORK, MADV_WIPEONFORK, MADV_DONTDUMP, MADV_RANDOM});
    log_ << ' ' << advice;
    note(::madvise(pages.data(), pages.size(), advice));
    if (advice != MADV_DONTNEED) mark_split(pages);
  }
  void protect() {
    const Bytes pages = any_pages("protect");
    note(::mprotect(pages.data(), pages.size(),
                    any_of({PROT_NONE, PROT_READ, read_write, read_write})));
    mark_split(pages);
  }
  void lock() {
    const Bytes pages = any_pages("lock");
    note(any_of({::mlock, ::munlock})(pages.data(), pages.size()));
    mark_split(pages);
  }
  void store() { note(put(any_pages("store"))); }
  void read_disk() {
    const Bytes pages = pages_of_one_mapping("read");
    note(::pread(disk_file_, pages.data(), pages.size(), 0));
  }

  void fork() {
    const Bytes pages = any_pages("fork");
    const Child child([&](const Pipe& parent) {
      parent.send(contents());
      put(pages);
      for (const Bytes block : blocks_) std::free(block.data());
      std::free(std::malloc(100'000));
    });
    log_ << " child " << child.receive<std::size_t>();
  }

  /// A thread sleeps on a word while buffers come and go.
  void sleep_and_wake() {
    log_ << "sleep ";
    const Bytes block = blocks_[below(blocks_.size())];
    if (block.empty()) return;
    auto* word = reinterpret_cast<int*>(block.data());
    const int value = *word;
    std::thread sleeper([=] { ::syscall(SYS_futex, word, FUTEX_WAIT_PRIVATE, value, nullptr); });
    pin();
    EXPECT_TRUE(eventually([=] { return ::syscall(SYS_futex, word, FUTEX_WAKE_PRIVATE, 1) == 1; }));
    sleeper.join();
  }

  void allocate() {
    Bytes& block = blocks_[below(blocks_.size())];
    const std::size_t size = 16 + below(any_of({500, 20'000, 200'000}));
    log_ << "allocate " << size;
    for (std::size_t slot = 0; slot < pin_count; ++slot) {
      if (pinned_[slot].data() == block.data()) pins_.pin(slot, pinned_[slot] = {});
    }
    block = {static_cast<std::uint8_t*>(std::realloc(block.data(), size)), size};
    fill(block, step_);
  }

  void pin() {
    const std::size_t slot = below(pin_count);
    Bytes bytes = pages_of_one_mapping("pin");
    bytes = below(4) == 0 ? blocks_[below(blocks_.size())] : bytes.subspan(any_of({0, 0, 100}));
    pins_.pin(slot, {});
    const int error = pins_.pin(slot, bytes);
    log_ << " as " << slot << " -> " << error;
    pinned_[slot] = error == 0 ? bytes : Bytes();
  }
  void use_pin() {
    const std::size_t slot = below(pin_count);
    const bool far = below(2) == 0, writes = below(2) == 0;
    log_ << (writes ? "write " : "read ") << slot << (far ? " from afar" : "");
    if (pinned_[slot].empty()) return;
    if (writes) pins_.write(slot, pinned_[slot], step_, far);
    log_ << ' ' << pins_.read_hash(slot, pinned_[slot], far);
  }
  /// The program's own fixed buffer, which must stay the same memory as its addresses.
  void use_own_ring() {
    if (!own_pinned_.empty()) ring_.write(0, own_pinned_, step_, false);
    const Bytes pages = pages_of_one_mapping("fix");
    ring_.pin(0, {});
    own_pinned_ = ring_.pin(0, pages) == 0 ? pages : Bytes();
  }

  std::mt19937_64 random_;
  Pins& pins_;
  RingPins ring_;
  std::ostringstream log_;
  std::size_t step_ = 0;
  int shared_file_ = ::memfd_create("arena", 0);
  int disk_file_ = ::open("/var/tmp", O_TMPFILE | O_RDWR, 0600);
  /// Pages with the same number lie in one mapping. 0: in none.
  std::array<std::size_t, arena_pages> origins_{};
  std::array<Bytes, 8> blocks_;
  std::array<Bytes, pin_count> pinned_;
  Bytes own_pinned_;
};

template <class Kind>
std::istringstream observations(unsigned seed) {
  const Child child([=](const Pipe& parent) {
    start_transcript();
    // A pin of a huge page counts all of it against the limit of locked memory.
    ::prctl(PR_SET_THP_DISABLE, 1, 0, 0, 0);
    Kind pins;
    const std::string log = Program(seed, pins).run();
    parent.send(log.size());
    parent.write(log.data(), log.size());
  });
  std::string log(child.receive<std::size_t>(), '\0');
  child.read(log.data(), log.size());
  return std::istringstream(log);
}

unsigned setting(const char* name, unsigned usual) {
  const char* value = std::getenv(name);
  return value != nullptr ? static_cast<unsigned>(std::stoul(value)) : usual;
}

TEST(ARandomProgram, SeesTheSameWithRegionsAsWithRealPins) {
  io_uring trial{};
  if (io_uring_queue_init(1, &trial, 0) != 0) GTEST_SKIP() << "io_uring is forbidden here";
  io_uring_queue_exit(&trial);
  const unsigned first = setting("SOFTHCA_STRESS_SEED", 1);
  for (unsigned seed = first; seed < first + setting("SOFTHCA_STRESS_ROUNDS", 4); ++seed) {
    auto pinned = observations<RingPins>(seed), registered = observations<KeyPins>(seed);
    std::string expected, seen, before;
    while (std::getline(pinned, expected)) {
      std::getline(registered, seen);
      ASSERT_EQ(seen, expected) << "with seed " << seed << ", after\n" << before;
      before += expected.substr(0, expected.find(" contents")) + '\n';
    }
    ASSERT_EQ(std::ranges::count(before, '\n'), steps);
  }
}

}  // namespace
}  // namespace programs::random_program_test
