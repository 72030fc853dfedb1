// An adapter as its driver manages it. It lives in the fabric's owner, on one thread.
#pragma once

#include <deque>
#include <functional>
#include <map>
#include <memory>
#include <set>
#include <string>
#include <unordered_map>

#include "adapter/multicast_groups.hpp"
#include "adapter/port.hpp"

namespace softhca::adapter {

class CompletionQueue;
class Context;
class Object;
class QpCore;
class SharedReceiveQueue;
struct EventsDelivered;
struct XrcDomainCore;

/// A file's device and inode.
using FileIdentity = std::pair<std::uint64_t, std::uint64_t>;

class Adapter {
 public:
  Adapter(const Site& site, AdapterState& state, const Model& model, std::string name,
          std::span<const LinkLayer> ports);
  Adapter(const Adapter&) = delete;
  Adapter& operator=(const Adapter&) = delete;

  [[nodiscard]] const Site& site() const { return site_; }
  [[nodiscard]] AdapterState& state() const { return state_; }
  [[nodiscard]] const Model& model() const { return model_; }
  [[nodiscard]] const Limits& limits() const { return model_.limits(); }
  [[nodiscard]] const std::string& name() const { return name_; }
  [[nodiscard]] std::uint16_t pci_device() const;
  /// The same for all functions of an adapter.
  [[nodiscard]] Guid system_image_guid() const;

  std::deque<Port>& ports() { return ports_; }
  Result<Port*> port(std::uint32_t number);
  /// Checks an address vector against the port that it names.
  Result<> check(const Address& address);

  /// Refuses once the adapter has failed.
  [[nodiscard]] Result<> check_alive() const;
  /// A fatal error: every QP is flushed, and only destroying still works.
  void fail();
  // Virtual functions coming and going: functions.cpp.
  /// False for a virtual function that has been removed, or not made yet. It counts as failed.
  [[nodiscard]] bool present() const { return present_; }
  [[nodiscard]] std::uint32_t virtual_functions_present() const;
  /// Whether `set_virtual_functions` would agree.
  [[nodiscard]] Result<> check_virtual_functions(std::uint32_t count) const;
  Result<> set_virtual_functions(std::uint32_t count);
  void remove();
  /// Brings a physical function back that has been removed, as a new device.
  void restore_as(std::string name);
  /// Takes the numbers back that programs have held since before a removal. Until somebody needs
  /// them they stay, so that those programs' requests are flushed and not ignored.
  /// False if there were none.
  Result<bool> reclaim();

  void broadcast(EventType type, PortNumber port = 0);

  // What the engine has flagged. Numbers that name nothing are ignored.
  void report_qp_events(std::uint32_t index);
  void report_overrun(Cqn number);
  void report_limit_reached(Srqn number);

  /// Of a physical function, present or not. They follow its ports, and fail with it.
  std::vector<Adapter*> virtual_functions;
  /// Of a virtual function.
  Adapter* physical_function = nullptr;

  AllocationGate gate;
  NumberPool domain_numbers, xrc_domain_numbers, key_numbers, cq_numbers, srq_numbers;
  NumberPool qp_numbers, steering_qp_numbers;
  RecordMemory key_memory, cq_memory, srq_memory, qp_memory;
  NumberPool address_numbers;
  RecordMemory address_memory;
  MulticastGroups multicast;
  NumberPool device_pages, key_parts, spreading_rows;
  /// See AdapterSpec.
  bool takes_firmware_commands = true;
  std::uint64_t cq_overruns = 0;
  /// Set when a port's state or tables change, and reset by whoever shows them.
  bool ports_changed = false;
  std::uint32_t contexts_opened = 0;
  /// What netlink and rdma_cm call it.
  std::uint32_t kernel_index = 0;

  // For whoever keeps the history of objects. Each may be empty.
  std::function<void(const Object&, const EventsDelivered&)> on_destroy;
  std::function<void(const QpCore&, const QpChange&asked)> before_modify, on_modify;

  // Objects enter and leave these themselves.
  std::set<Context*> contexts;
  /// By index.
  std::unordered_map<std::uint32_t, QpCore*> qps;
  std::unordered_map<Cqn, CompletionQueue*> cqs;
  std::unordered_map<Srqn, SharedReceiveQueue*> srqs;
  std::map<FileIdentity, std::weak_ptr<XrcDomainCore>> xrc_domains;

 private:
  void restore();

  const Site& site_;
  AdapterState& state_;
  const Model& model_;
  std::string name_;
  std::deque<Port> ports_;
  bool failed_ = false;
  bool present_ = true;
};

}  // namespace softhca::adapter
