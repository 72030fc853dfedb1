// UCX's direct transports post with no call at all, and spin. So each of its workers gets a
// progress callback that carries their work out, which would otherwise wait for the daemon to get a
// core.
#include <dlfcn.h>

#include "preload/direct_verbs.hpp"
#include "preload/interposer/by_address.hpp"
#include "preload/next.hpp"

namespace softhca::preload {
namespace {

// From uct/api/uct.h, whose pointers are opaque here.
using Create = int(void* async, int thread_mode, void** worker);
using Destroy = void(void* worker);
using Register = void(void* worker, unsigned (*callback)(void*), void* argument, unsigned flags,
                      int* id);
using Unregister = void(void* worker, int* id);
constexpr int no_callback = -1;
constexpr unsigned fast_callback = 1;
constexpr int status_unsupported = -22;

struct Worker {
  DirectPoller poller;
  int callback = no_callback;
  Destroy* destroy = nullptr;
  Unregister* unregister = nullptr;
};

SOFTHCA_BULKY constinit interposer::ByAddress<Worker> workers;

/// What `caller` would have been bound to. A plug-in may have brought UCX along with RTLD_LOCAL.
template <class Function>
Function* find_for(void* caller, const char* name) {
  void* found = ::dlsym(RTLD_NEXT, name);
  Dl_info from{};
  ::dladdr(caller, &from);
  for (const char* library : {from.dli_fname, "libuct.so.0"}) {
    void* handle = found == nullptr && library != nullptr && *library != '\0'
                       ? ::dlopen(library, RTLD_LAZY | RTLD_NOLOAD)
                       : nullptr;
    if (handle == nullptr) continue;
    found = ::dlsym(handle, name);
    ::dlclose(handle);
  }
  return reinterpret_cast<Function*>(found);
}

unsigned progress(void* worker) { return static_cast<Worker*>(worker)->poller.poll(); }

}  // namespace

SOFTHCA_HOOK int uct_worker_create(void* async, int thread_mode, void** made) {
  void* caller = __builtin_return_address(0);
  auto* create = find_for<Create>(caller, "uct_worker_create");
  const int status = create != nullptr ? create(async, thread_mode, made) : status_unsupported;
  if (status != 0) return status;
  Worker& worker = workers.add(*made) = {
      .destroy = find_for<Destroy>(caller, "uct_worker_destroy"),
      .unregister = find_for<Unregister>(caller, "uct_worker_progress_unregister_safe")};
  if (auto* add = find_for<Register>(caller, "uct_worker_progress_register_safe");
      add != nullptr && worker.unregister != nullptr) {
    add(*made, progress, &worker, fast_callback, &worker.callback);
  }
  return status;
}

/// UCX warns of callbacks that are left.
SOFTHCA_HOOK void uct_worker_destroy(void* handle) {
  Worker* worker = workers.find(handle);
  Destroy* destroy = worker != nullptr ? std::exchange(worker->destroy, nullptr) : nullptr;
  if (destroy == nullptr) {
    destroy = find_for<Destroy>(__builtin_return_address(0), "uct_worker_destroy");
  } else if (worker->callback != no_callback) {
    worker->unregister(handle, &worker->callback);
  }
  if (destroy != nullptr) destroy(handle);
}

}  // namespace softhca::preload
