// The daemon's side of a descriptor that a program holds.
//
// attach          Body: Attachment. Descriptors: shared file, /proc/self/mem; none if it resumes.
//                 Reply: the ProcessId.
// open_file       Body: the node's name in /dev/infiniband. Reply: other_file, its descriptor.
// write_file      Body: a command. The reply's body is for the command's response buffer.
// read_file       The program has taken a token. Reply: an event, or EAGAIN if it was purged.
// add_alarm       Body: where the program has mapped the doorbell page. Descriptor: its alarm.
// close_file      The program's last descriptor of it has gone.
// share_file      Body: FileTerms. Descriptor: O_PATH, of a file that regions lie in.
//                 Reply: its id.
// unshare_file    Body: that id.
// find_fabric     Reply: descriptors of the fabric's state, of the daemon's eventfd, and of the
//                 network's socket if there is one.
// find_file       Body: a shared file's id. Reply: FileTerms, and a descriptor.
// is_stopped      Body: a ProcessId. Reply: a bool, true if none of its threads can be running.
// empty_slots     Body: a ProcessId, whose receive slots are to be emptied. EBUSY: not now.
// find_process    Body: a ProcessId. Reply: an Attachment, with its two descriptors.
// signal_channel  Body: a completion channel's id, then those whose descriptors the caller keeps.
//                 Adds a token. Reply: the writing end, for next time, and the ids that have gone.
#pragma once

#include <memory>

#include "abi/control/protocol.hpp"
#include "base/device_set.hpp"
#include "base/process_table.hpp"
#include "softhca/reason.hpp"

namespace softhca::control {

struct Attachment {
  std::int32_t pid = 0;
  std::uint64_t canary = 0;
  std::array<char, 16> name{};
  DeviceSet devices;
  /// A process whose program has closed its connection comes back under its old id.
  ProcessId resumes{};
};

struct FileTerms {
  std::uint64_t size = 0;
  std::uint64_t writable = 0;
};

class DeviceFile {
 public:
  virtual ~DeviceFile() = default;

  /// After reasons::Busy the same request comes again shortly.
  virtual Result<> write(Message& /*request*/, Message& /*reply*/) {
    return refuse(reasons::SystemError{EINVAL});
  }
  virtual Result<> read(Message& /*reply*/) { return refuse(reasons::SystemError{EINVAL}); }
  virtual Result<> add_alarm(Message& /*request*/) { return refuse(reasons::SystemError{EINVAL}); }
  /// The adapter with this index has been removed. If the file is its, sleepers must wake.
  virtual void adapter_removed(std::uint32_t /*index*/) {}
  /// False until everything has been given back; then the file is destroyed.
  virtual bool close() { return true; }
};

/// The files of one process.
class FileTable {
 public:
  [[nodiscard]] virtual ProcessId process() const = 0;
  [[nodiscard]] virtual DeviceSet devices() const { return {}; }
  virtual FileId add(std::unique_ptr<DeviceFile> file) = 0;
  /// Null if the process has no such file.
  virtual DeviceFile* find(FileId id) = 0;

 protected:
  ~FileTable() = default;
};

}  // namespace softhca::control
