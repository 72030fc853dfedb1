// An open /dev/infiniband/rdma_cm. prefetched_answers.hpp has the form of a reply's body.
#pragma once

#include "abi/control/device_file.hpp"
#include "abi/control/readiness.hpp"
#include "abi/ucma/device.hpp"

namespace softhca::ucma {

class File final : public control::DeviceFile, private Channel {
 public:
  /// Adds the program's descriptor to `reply`.
  static Result<std::unique_ptr<File>> open(Device& device, control::FileTable& files,
                                            control::Message& reply);
  File(Device& device, control::FileTable& files, control::Readiness readiness);
  File(const File&) = delete;
  File& operator=(const File&) = delete;
  ~File() override;

  Result<> write(control::Message& request, control::Message& reply) override;

 private:
  void event_queued() override { readiness_.added(); }
  void events_removed() override { readiness_.removed(events_queued()); }

  Device& device_;
  control::FileTable& files_;
  control::Readiness readiness_;
};

}  // namespace softhca::ucma
