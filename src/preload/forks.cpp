#include "preload/forks.hpp"

#include <pthread.h>
#include <sys/mman.h>

#include "preload/descriptors.hpp"
#include "preload/heap.hpp"
#include "preload/inheritance.hpp"
#include "preload/session.hpp"

namespace softhca::preload::forks {
namespace {

constinit std::atomic<long> not_watching{-1};

}  // namespace

constinit std::atomic<std::atomic<long>*> marker{&not_watching};

void start_watching() {
  const int saved = errno;
  if (auto page = Mapping::anonymous(page_size())) {
    ::syscall(SYS_madvise, page->data(), page->size(), MADV_WIPEONFORK);
    auto* const fresh = new (page->data()) std::atomic<long>(::syscall(SYS_getpid));
    if (auto* none = &not_watching; marker.compare_exchange_strong(none, fresh)) page->release();
  }
  errno = saved;
}

[[gnu::cold, gnu::noinline]] void start_child() {
  if (marker.load()->exchange(::syscall(SYS_getpid)) != 0) return;
  const int saved = errno;
  reset_heap_in_child();
  Session::after_fork_in_child();
  inheritance::after_fork_in_child();
  descriptors::after_fork_in_child();
  errno = saved;
}

void notice_at_once() {
  static constinit bool registered = false;
  if (std::exchange(registered, true)) return;
  ::pthread_atfork(nullptr, nullptr, [] {
    // For sandboxes that do not wipe the page.
    if (marker.load()->load() != ::syscall(SYS_getpid)) marker.load()->store(0);
    notice();
  });
}

}  // namespace softhca::preload::forks
