// The privileged side of a model: what its kernel driver does where a program has the provider.
// It lays out the rings, writes requests and reads completions. Indices, request ids and the way
// from a completion to its queue are its own business. The caller rings the doorbells.
#pragma once

#include <memory>

#include "adapter/device.hpp"
#include "softhca/work.hpp"
#include "wire/datagram.hpp"

namespace softhca::adapter {

/// Zeroed, on a page boundary, and within every executor's reach.
using Pages = std::shared_ptr<std::byte>;

class PageSource {
 public:
  virtual Result<Pages> allocate(std::size_t size) = 0;

 protected:
  ~PageSource() = default;
};

/// A completion as its entry tells it.
struct Polled {
  /// Its `qp` is the QP's identity. The caller fills in `reason` and `timestamp`.
  Completion completion;
  /// The low `clock_bits` bits of the time in nanoseconds. No bits: no timestamp.
  std::uint64_t clock = 0;
  std::uint8_t clock_bits = 0;
};

// Each queue is made first, and the adapter's object from its layout. It outlives that object.

class DriverCq {
 public:
  virtual ~DriverCq() = default;

  [[nodiscard]] virtual const CqLayout& layout() const = 0;
  /// Also frees the place of the request that has completed.
  virtual std::optional<Polled> poll() = 0;
  /// Records a request for notification, after `events` earlier notifications.
  virtual void arm(Notify notify, std::uint32_t events) = 0;

  /// A ring for the adapter to switch to, without a record.
  virtual Result<CqLayout> begin_resize(std::uint32_t entries) = 0;
  virtual void end_resize(bool switched) = 0;
};

class DriverSrq {
 public:
  /// Removes the unread completions that name it.
  virtual ~DriverSrq() = default;

  [[nodiscard]] virtual const SrqLayout& layout() const = 0;
  /// The adapter has created it.
  virtual void start(Srqn number) = 0;
  /// A refusal changes nothing, here and below.
  virtual Result<> post_receive(const ReceiveRequest& request) = 0;
  /// Frees a receive that a QP took from `position`, and will never complete.
  virtual void give_back(std::uint32_t position) = 0;
};

/// The headers of a special QP's datagram, for a model that does not build them in hardware.
struct BuiltHeaders {
  wire::DatagramHeaders fields;
  wire::PackedHeaders packed;
};

class DriverQp {
 public:
  /// Removes its unread completions, and gives their SRQ entries back.
  virtual ~DriverQp() = default;

  [[nodiscard]] virtual const QpLayout& layout() const = 0;
  /// The adapter has created it.
  virtual void start(std::uint32_t identity) = 0;
  /// It has gone to RESET: its completions go as above, and its queues are as new.
  virtual void reset() = 0;

  /// The opcode is an enumerator, the address is valid, and the segments are no more than were
  /// granted. `headers` is null except on a special QP. On a closed network, the address has the
  /// number of its handle in place of a LID, as a completion's sender does.
  virtual Result<> post_send(const SendRequest& request, const BuiltHeaders* headers) = 0;
  virtual Result<> post_receive(const ReceiveRequest& request) = 0;
};

struct DriverQpOptions {
  /// As the consumer asked, neither checked nor rounded. Never an XRC target.
  QpShape shape;
  bool large_send = false;
  /// The link layer of the adapter's first port.
  bool ethernet = false;
  // All made by the same driver, and they outlive the QP.
  DriverCq* send_cq = nullptr;
  DriverCq* receive_cq = nullptr;
  DriverSrq* srq = nullptr;
};

/// One adapter's. It outlives its queues.
class Driver {
 public:
  virtual ~Driver() = default;

  virtual Result<std::unique_ptr<DriverCq>> make_cq(std::uint32_t entries, bool timestamps) = 0;
  /// `xrc_cq` is null except for an XRC SRQ.
  virtual Result<std::unique_ptr<DriverSrq>> make_srq(std::uint32_t requests,
                                                      std::uint32_t segments, DriverCq* xrc_cq) = 0;
  virtual Result<std::unique_ptr<DriverQp>> make_qp(const DriverQpOptions& options) = 0;
};

}  // namespace softhca::adapter
