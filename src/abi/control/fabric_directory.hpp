// Where fabrics live: each in a private directory, inside one runtime directory per user.
#pragma once

#include <optional>
#include <string>
#include <string_view>

#include "base/complaint.hpp"
#include "base/system.hpp"

namespace softhca::control {

/// Of the environment; empty if it is not set.
std::string variable(const char* name);

class FabricDirectory {
 public:
  /// In the runtime directory that the environment names.
  static Outcome<FabricDirectory> named(std::string_view name);
  /// With a name that nobody else has.
  static Outcome<FabricDirectory> unique();
  static Outcome<FabricDirectory> at(std::string_view path);

  [[nodiscard]] const std::string& name() const { return name_; }
  /// Absolute, and without symbolic links above the runtime directory.
  [[nodiscard]] const std::string& runtime() const { return runtime_; }
  [[nodiscard]] std::string path() const { return (runtime_ == "/" ? "" : runtime_) + "/" + name_; }

 private:
  FabricDirectory(std::string runtime, std::string name)
      : runtime_(std::move(runtime)), name_(std::move(name)) {}
  static Outcome<FabricDirectory> in(std::string_view runtime, std::string_view name);

  std::string runtime_;
  std::string name_;
};

/// A connection to a fabric whose directory is mounted here by itself, as in a container. Nothing
/// can take its place, so what lies around it need not be ours. None if it is not mounted.
Outcome<UniqueFd> connect_if_mounted(const FabricDirectory& fabric);

/// The runtime directory, checked and locked. Fabrics start, end and are found only under this
/// lock, so whoever connects while holding it has a daemon that will see the connection.
class RuntimeLock {
 public:
  enum class IfMissing : std::uint8_t { create, give_up };

  /// Nothing, if the runtime directory is missing and stays so.
  static Outcome<std::optional<RuntimeLock>> acquire(const FabricDirectory& fabric,
                                                     IfMissing if_missing, Duration patience);
  RuntimeLock(RuntimeLock&&) = default;
  RuntimeLock& operator=(RuntimeLock&&) = default;
  /// Also removes the runtime directory, if it is empty and the user did not choose it.
  ~RuntimeLock();

  /// A connection to the fabric's daemon, or none if it has no daemon.
  [[nodiscard]] Outcome<UniqueFd> connect() const;
  /// Makes the fabric's directory afresh, and returns the socket for its daemon to listen on.
  [[nodiscard]] Outcome<UniqueFd> create_fabric() const;
  void remove_fabric() const;
  /// Removes what killed daemons have left, of any fabric.
  void sweep() const;

 private:
  RuntimeLock(FabricDirectory fabric, UniqueFd runtime)
      : fabric_(std::move(fabric)), runtime_(std::move(runtime)) {}

  FabricDirectory fabric_;
  UniqueFd runtime_;
};

}  // namespace softhca::control
