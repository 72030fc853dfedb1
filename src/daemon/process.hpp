// A program that has opened a device, and its files.
#pragma once

#include <map>
#include <memory>
#include <string>

#include "abi/control/device_file.hpp"

namespace softhca::daemon {

class Process final : public control::FileTable {
 public:
  /// File ids are counted in `last_file`, for the whole fabric.
  Process(ProcessId id, int pid, std::string name, std::uint32_t& last_file)
      : id_(id), pid_(pid), name_(std::move(name)), last_file_(last_file) {}

  [[nodiscard]] ProcessId process() const override { return id_; }
  [[nodiscard]] DeviceSet devices() const override { return devices_; }
  void confine_to(const DeviceSet& devices, std::string_view host) {
    devices_ = devices;
    host_ = host;
  }
  /// Empty in a fabric without hosts.
  [[nodiscard]] const std::string& host() const { return host_; }
  [[nodiscard]] int pid() const { return pid_; }
  [[nodiscard]] const std::string& name() const { return name_; }

  control::FileId add(std::unique_ptr<control::DeviceFile> file) override {
    const control::FileId id{++last_file_};
    files_.emplace(id, std::move(file));
    return id;
  }

  control::DeviceFile* find(control::FileId id) override {
    const auto found = files_.find(id);
    return found != files_.end() ? found->second.get() : nullptr;
  }

  /// False while something of the file is busy.
  bool close(control::FileId id) {
    control::DeviceFile* file = find(id);
    if (file != nullptr && !file->close()) return false;
    files_.erase(id);
    return true;
  }

  void adapter_removed(std::uint32_t index) {
    for (const auto& [id, file] : files_) file->adapter_removed(index);
  }

  bool close_all() {
    for (auto at = files_.begin(); at != files_.end();) close((at++)->first);
    return files_.empty();
  }

 private:
  ProcessId id_;
  int pid_;
  std::string name_;
  DeviceSet devices_;
  std::string host_;
  std::uint32_t& last_file_;
  std::map<control::FileId, std::unique_ptr<control::DeviceFile>> files_;
};

}  // namespace softhca::daemon
