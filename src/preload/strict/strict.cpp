// A process's sanitizer begins with its first command. The child of a fork starts without one.
#include "preload/strict/strict.hpp"

#include <dlfcn.h>
#include <infiniband/verbs.h>

#include "preload/explanations.hpp"
#include "preload/strict/sanitizer.hpp"

namespace softhca::preload::strict {
namespace {

constinit std::atomic<Sanitizer*> own_sanitizer{nullptr};
/// Stands in if the program has lost the second library.
constinit heapwatch::Watch no_watch{};

Result<Sanitizer*> start() {
  if (Sanitizer* known = Sanitizer::current()) return known;
  auto* watch = static_cast<heapwatch::Watch*>(::dlsym(RTLD_DEFAULT, heapwatch::watch_symbol));
  if (watch == nullptr) watch = &no_watch;
  const std::lock_guard lock(Session::mutex());
  SOFTHCA_LET(session, Session::join());
  if (Sanitizer::current() == nullptr) {
    // Never destroyed, like the session.
    own_sanitizer.store(new Sanitizer(*session, *watch));
    watch->listener.store(Sanitizer::current());
  }
  return Sanitizer::current();
}

}  // namespace

Sanitizer* Sanitizer::current() {
  Sanitizer* latest = own_sanitizer.load(std::memory_order_acquire);
  return latest != nullptr && latest->is_own() ? latest : nullptr;
}

Result<> oversee_command(int fd, const OpenFile& file, const uverbs::Command& command,
                         const std::function<Result<>()>& execute) {
  SOFTHCA_LET(sanitizer, start());
  Sanitizer::Call call{command, sanitizer->adapter(file.adapter), CallSite::here(), file.id};
  if (Result<> allowed = sanitizer->before(call); !allowed) {
    explanations::count_failed_command();
    return allowed;
  }
  SOFTHCA_TRY(execute());
  // A context that came by fork has only now got its id.
  if (call.file == control::FileId::none) call.file = descriptors::find(fd).value_or(file).id;
  sanitizer->after(call);
  return {};
}

void forget(control::FileId file) {
  if (Sanitizer* sanitizer = Sanitizer::current()) sanitizer->forget(file);
}

void note_cq_size(const ibv_cq& cq, int entries) {
  if (Sanitizer* sanitizer = Sanitizer::current())
    sanitizer->note_cq_size(Handle{cq.handle}, entries);
}

void found_direct_posts(adapter::AdapterState& adapter, adapter::QpRecord& qp) {
  if (Sanitizer* sanitizer = Sanitizer::current()) sanitizer->admit_direct_posts(adapter, qp);
}

void polled_directly() {
  if (Sanitizer* sanitizer = Sanitizer::current()) sanitizer->polled_directly();
}

void destroying_address(const void* handle) {
  const int saved = errno;
  if (Sanitizer* sanitizer = Sanitizer::current())
    sanitizer->destroying_address(handle, CallSite::here());
  errno = saved;
}

void discarded(memory::AddressRange range) {
  if (Sanitizer* sanitizer = Sanitizer::current())
    sanitizer->unmapped(range.begin, range.end, UINT64_MAX);
}

}  // namespace softhca::preload::strict
