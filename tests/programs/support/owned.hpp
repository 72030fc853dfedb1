// Owners of libibverbs' objects, and the checks that end a test whose preparation has failed.
#pragma once

#include <infiniband/verbs.h>

#include <chrono>
#include <functional>
#include <memory>
#include <string>

namespace programs {

using namespace std::chrono_literals;

/// Like std::source_location, which clang-tidy 14 lacks.
class Caller {
 public:
  static Caller current(const char* file = __builtin_FILE(), unsigned line = __builtin_LINE()) {
    return {file, line};
  }
  const char* file_name() const { return file_; }
  unsigned line() const { return line_; }

 private:
  Caller(const char* file, unsigned line) : file_(file), line_(line) {}

  const char* file_;
  unsigned line_;
};

/// How long a test waits for what must happen: long, because a pass never waits it out.
constexpr std::chrono::milliseconds patience = 20s;
/// How long a test watches for what must not happen.
constexpr std::chrono::milliseconds moment = 10ms;

/// Fails the test and leaves it, through an exception that GoogleTest catches.
[[noreturn]] void give_up(const std::string& why, Caller caller = Caller::current());

/// For calls that return 0, or else an error number or -1.
void must(int result, Caller caller = Caller::current());

/// Whether the condition came true in time.
bool eventually(const std::function<bool()>& condition, std::chrono::milliseconds limit = patience);

bool readable(int descriptor, std::chrono::milliseconds limit = patience);
void set_non_blocking(int descriptor);

/// A destruction that fails also fails the test.
struct Release {
  void operator()(ibv_context*) const;
  void operator()(ibv_pd*) const;
  void operator()(ibv_mr*) const;
  void operator()(ibv_mw*) const;
  void operator()(ibv_ah*) const;
  void operator()(ibv_comp_channel*) const;
  void operator()(ibv_cq*) const;
  void operator()(ibv_srq*) const;
  void operator()(ibv_qp*) const;
  void operator()(ibv_xrcd*) const;
  void operator()(ibv_flow*) const;
  void operator()(ibv_wq*) const;
  void operator()(ibv_rwq_ind_table*) const;
};

template <class Object>
using Owned = std::unique_ptr<Object, Release>;

/// As in `auto pd = own(ibv_alloc_pd(context))`.
template <class Object>
Owned<Object> own(Object* object, Caller caller = Caller::current()) {
  must(object == nullptr ? -1 : 0, caller);
  return Owned<Object>(object);
}

/// The errno of a creation that failed, or 0. An object that was made is destroyed.
template <class Object>
int error_of(Object* object) {
  return Owned<Object>(object) ? 0 : errno;
}

}  // namespace programs

// GoogleTest prints these by name.
void PrintTo(ibv_wc_status status, std::ostream* out);
void PrintTo(ibv_event_type type, std::ostream* out);
