// The state that a fabric's processes share: one sparse file, with offsets and no pointers.
#pragma once

#include "adapter/closed_network.hpp"
#include "adapter/network_state.hpp"
#include "adapter/records.hpp"
#include "adapter/strict_records.hpp"
#include "base/flag_set.hpp"
#include "base/system.hpp"
#include "memory/copy_offer.hpp"
#include "memory/reach.hpp"
#include "softhca/topology.hpp"

namespace softhca::adapter {

inline constexpr std::uint32_t max_adapters = 256;
inline constexpr std::uint32_t qp_capacity = 1U << 17;
inline constexpr std::uint32_t cq_capacity = 1U << 16;
inline constexpr std::uint32_t srq_capacity = 1U << 16;
inline constexpr std::uint32_t address_capacity = 1U << 15;

/// Below this lie the firmware's QP numbers; then come the special QPs.
inline constexpr std::uint32_t first_special_qp = 64;
inline constexpr std::uint32_t special_qp_block = 8;
inline constexpr std::uint32_t xrc_qp_bit = 1U << 23;

/// Adapters that share an IP address or a LID are told apart by the top of a QPN, which providers
/// ignore when they look a QP up. So beyond 64 adapters each has fewer QPs.
constexpr std::uint8_t qp_index_bits_for(std::uint32_t adapters) {
  const std::uint32_t room = xrc_qp_bit / std::bit_ceil(adapters);
  return static_cast<std::uint8_t>(std::countr_zero(std::min(room, qp_capacity)));
}

constexpr memory::Claim claim_on_srq(std::uint32_t adapter, Srqn srq) {
  return memory::Claim{adapter << 24 | memory::key_capacity | raw(srq) % srq_capacity};
}

inline constexpr std::size_t table_alignment = 4096;

/// Of an adapter's host. Unless it is running, the adapter neither sends nor hears.
enum class HostState : std::uint8_t { running, frozen, crashed };

/// Only the fabric's owner writes what lies before `qps_to_attend`, apart from the ports' counters.
struct AdapterState {
  std::uint8_t index;
  ModelId model;
  std::uint8_t port_count;
  /// The index of its physical function, which may be itself. The virtual ones follow that.
  std::uint8_t physical;
  /// How many the physical function has room for.
  std::uint8_t virtual_functions;
  /// Hosts are counted from 0.
  std::uint8_t host;
  std::atomic<HostState> host_state;
  /// See Identity.
  bool closed_network;
  /// The low bits of a QPN, which are an index into `qps`. The same for a fabric's adapters.
  std::uint32_t qp_index_mask;
  Guid guid;
  /// A bit for each index, so that a packet for no QP touches no record, which would take memory.
  alignas(64) std::array<std::atomic<std::uint64_t>, qp_capacity / 64> qp_records;
  MulticastTable multicast;
  FlowTable steering;
  alignas(table_alignment) std::array<AddressRecord, address_capacity> addresses;
  PeerTable peers;
  std::array<PortRecord, max_ports> ports;

  /// Objects with something for the fabric's owner: an event, a flush or a timer.
  alignas(64) FlagSet<qp_capacity> qps_to_attend;
  FlagSet<cq_capacity> cqs_to_attend;
  FlagSet<srq_capacity> srqs_to_attend;
  alignas(64) std::atomic<std::uint64_t> event_tickets;
  /// Who has drawn them.
  std::array<std::atomic<Cqn>, 1024> recent_tickets;

  std::array<DestinationTable, max_ports> destinations;
  std::array<QpAnnex, closed_network_quota> annexes;
  alignas(table_alignment) std::array<QpRecord, qp_capacity> qps;
  alignas(table_alignment) std::array<transport::rc::AtomicHistory, qp_capacity> atomic_histories;
  alignas(table_alignment) std::array<CqRecord, cq_capacity> cqs;
  alignas(table_alignment) std::array<SrqRecord, srq_capacity> srqs;
  alignas(table_alignment) memory::KeyTable keys;

  /// 0 for a physical function.
  [[nodiscard]] std::uint32_t function() const { return index - physical; }
  [[nodiscard]] bool is_virtual() const { return index != physical; }
  [[nodiscard]] bool is_silent() const { return host_state.load() != HostState::running; }
  [[nodiscard]] reasons::HostSilent silence() const {
    return {index, host_state.load() == HostState::frozen};
  }
  [[nodiscard]] bool has_port(std::uint32_t number) const {
    return number >= 1 && number <= port_count;
  }
  PortRecord& port(PortNumber number) { return ports[(number - 1U) % max_ports]; }
  [[nodiscard]] std::uint32_t index_of_qp(std::uint32_t identity) const {
    return identity & qp_index_mask;
  }
  [[nodiscard]] std::uint32_t qp_number_base() const {
    return closed_network ? 0 : index * (qp_index_mask + 1);
  }
  QpRecord& qp(std::uint32_t identity) { return qps[index_of_qp(identity)]; }
  /// On a closed network.
  QpAnnex& annex_of(const QpRecord& record) {
    return annexes[raw(record.connection.parameters.number) % annexes.size()];
  }
  [[nodiscard]] bool has_qp_record(std::uint32_t at) const {
    return (qp_records[at / 64].load() >> at % 64 & 1) != 0;
  }
  void toggle_qp_record(std::uint32_t at) { qp_records[at / 64] ^= 1ULL << at % 64; }
  CqRecord& cq(Cqn number) { return cqs[raw(number) % cq_capacity]; }
  SrqRecord& srq(Srqn number) { return srqs[raw(number) % srq_capacity]; }
  [[nodiscard]] std::uint32_t index_of(const QpRecord& record) const {
    return static_cast<std::uint32_t>(&record - qps.data());
  }

  /// After the real special QPs come a block of proxy QPs for each function, which stand for them
  /// in a virtual one, and then a block of tunnel QPs for each.
  [[nodiscard]] std::uint32_t special_qp_index(QpType type, PortNumber port) const {
    const std::uint32_t block = is_virtual() ? 1 + function() : 0;
    return first_special_qp + block * special_qp_block +
           raw(type) * static_cast<std::uint32_t>(max_ports) + (port - 1U);
  }
  [[nodiscard]] std::uint32_t first_ordinary_qp() const {
    const std::uint32_t blocks = virtual_functions == 0 ? 1 : 1 + 2 * (1U + virtual_functions);
    return first_special_qp + blocks * special_qp_block;
  }

  /// The identity of the QP that a packet for `number` reaches through `port`.
  [[nodiscard]] std::uint32_t identity_of(Qpn number, PortNumber through) const {
    if (raw(number) > raw(QpType::gsi)) return raw(number);
    return qp_number_base() + special_qp_index(static_cast<QpType>(number), through);
  }
};

/// Only the fabric's owner writes what lies before `adapters_to_attend`.
struct alignas(table_alignment) FabricState {
  std::uint32_t adapter_count;
  /// Changes whenever a route may have.
  std::atomic<std::uint32_t> topology;
  /// Bits of fabric::Tap: what capture and faults want to see. Set before `topology` changes.
  std::atomic<std::uint32_t> taps;
  /// All that is left to chance comes from it.
  std::uint64_t seed;
  alignas(64) std::uint32_t last_handle;
  SubnetManager subnet_manager;
  std::array<SwitchRecord, max_switches> switches;

  alignas(table_alignment) FlagSet<max_adapters> adapters_to_attend;
  std::atomic<std::uint32_t> last_pairing;
  NetworkState network;
  memory::Commons commons;
  StrictState strict;
  /// Room for fabric::TapState. Without capture and faults none of it is touched.
  alignas(table_alignment) std::array<std::byte, 52 << 20> tap_state;
};

class SharedFabric {
 public:
  static Result<SharedFabric> create(std::uint32_t adapter_count);
  static Result<SharedFabric> open(UniqueFd file);

  [[nodiscard]] FabricState& state() const {
    return *reinterpret_cast<FabricState*>(mapping_.data());
  }
  [[nodiscard]] std::span<AdapterState> adapters() const {
    return {reinterpret_cast<AdapterState*>(mapping_.data() + sizeof(FabricState)), adapter_count_};
  }
  /// The adapter that gives out this QPN. Null if there is none, or all do, as with QP0 and QP1.
  [[nodiscard]] AdapterState* adapter_of(Qpn number) const {
    const std::uint32_t index =
        raw(number) % xrc_qp_bit >> qp_index_bits_for(static_cast<std::uint32_t>(adapter_count_));
    return raw(number) > raw(QpType::gsi) && index < adapter_count_ ? &adapters()[index] : nullptr;
  }
  [[nodiscard]] DestinationTable& destinations_of(PortAddress port) const {
    return adapters()[port.node].destinations[(port.port - 1U) % max_ports];
  }
  [[nodiscard]] ProcessTable& processes() const { return state().commons.processes; }
  [[nodiscard]] int file() const { return file_.get(); }
  /// For a process that has to give it another number.
  [[nodiscard]] UniqueFd& owned_file() { return file_; }

  /// For a program, so that a stray pointer of its cannot change what others rely on.
  void protect_owners_parts() const;

  /// Backs a part of the state with memory, so that running out is an error and not a SIGBUS.
  [[nodiscard]] Result<> reserve(ByteView part) const;
  /// Gives a part's memory back. It reads as zero afterwards.
  void give_back(ByteView part) const;
  [[nodiscard]] std::uint64_t resident_bytes() const;

 private:
  UniqueFd file_;
  Mapping mapping_;
  std::size_t adapter_count_ = 0;
};

/// This process's place in a fabric.
struct Site {
  SharedFabric& fabric;
  memory::Spaces& spaces;
  Locker locker;

  [[nodiscard]] RingView view(ProcessId owner, const Ring& ring) const {
    return view_of(ring, spaces.find(owner));
  }

  /// See Space::place_waiting.
  [[nodiscard]] bool place_waiting(ProcessId process) const {
    if (process == ProcessId::none) return true;
    memory::Space* space = spaces.find(process);
    return space != nullptr && space->place_waiting();
  }
  /// The same, before the process is given a buffer back that a sender which has died was using.
  [[nodiscard]] bool finish_copies(ProcessId process) const {
    return place_waiting(process) &&
           (process == ProcessId::none || memory::settle_offer(*spaces.find(process)));
  }

  // Somebody must still wake the fabric's owner, unless this is it.
  void attend(AdapterState& adapter, const QpRecord& qp) const {
    adapter.qps_to_attend.add(adapter.index_of(qp));
    attend(adapter);
  }
  void attend(AdapterState& adapter) const { fabric.state().adapters_to_attend.add(adapter.index); }
};

}  // namespace softhca::adapter
