// Other processes: a forked child with a line to its parent, and commands.
#pragma once

#include <sys/types.h>

#include <type_traits>
#include <vector>

#include "programs/support/owned.hpp"

namespace programs {

/// One end of a two-way pipe.
class Pipe {
 public:
  template <class Value>
  void send(const Value& value) const {
    static_assert(std::is_trivially_copyable_v<Value>);
    write(&value, sizeof value);
  }
  template <class Value>
  Value receive(Caller caller = Caller::current()) const {
    Value value{};
    read(&value, sizeof value, caller);
    return value;
  }
  void notify() const { send('.'); }
  void await(Caller caller = Caller::current()) const { receive<char>(caller); }

  void write(const void* data, std::size_t size) const;
  void read(void* data, std::size_t size, Caller caller = Caller::current()) const;

  int descriptor = -1;
};

/// Runs `body` in a forked process, which opens its own devices. An expectation that fails there
/// fails the test. A child that has been neither joined nor killed is joined at the end.
class Child : public Pipe {
 public:
  explicit Child(const std::function<void(Pipe& parent)>& body);
  Child(const Child&) = delete;
  ~Child();

  pid_t pid() const { return pid_; }
  /// Each returns once it has happened.
  void stop() const;
  void resume() const;
  void kill();
  /// Closes the pipe, and expects the child to exit with status 0.
  void join();

 private:
  pid_t pid_ = 0;
};

/// Runs `body` in a process of its own, which starts with one thread and no device.
void in_child(const std::function<void()>& body);

/// A test whose body runs `in_child`.
#define TEST_IN_CHILD(Suite, Name)                       \
  void Suite##Name();                                    \
  TEST(Suite, Name) { programs::in_child(Suite##Name); } \
  void Suite##Name()

/// Runs the `softhca` command of this build, expects it to succeed, and gives its output.
std::string softhca(std::vector<std::string> arguments);

pid_t daemon_pid();

/// Runs the current test again in a new fabric with these options of `softhca run`, and is true
/// only there: `if (!in_own_fabric()) return;`.
bool in_own_fabric(std::vector<std::string> options = {"--adapter", "mlx4"});

/// Whether `--memory` lets memory be reached by pointer.
bool fast_path_is_on();

}  // namespace programs
