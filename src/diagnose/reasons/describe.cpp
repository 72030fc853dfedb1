// One line for each reason.
#include <fmt/format.h>

#include <cstring>
#include <utility>

#include "base/complaint.hpp"
#include "diagnose/reasons/names.hpp"

namespace softhca {
namespace {

using namespace reasons;
using explain::name_of;
using std::string;

/// An object, so that a string among the arguments does not bring `std::format` in too.
constexpr auto format = []<class... Values>(fmt::format_string<Values...> text,
                                            Values&&... values) {
  return fmt::format(text, std::forward<Values>(values)...);
};

string words(None /*r*/) { return "no reason"; }
string words(Injected r) {
  return format("injected by fault {} ({}); see 'softhca fault list'", r.fault,
                std::string_view(r.kind.data(), ::strnlen(r.kind.data(), r.kind.size())));
}
string words(AboveLimit r) {
  return format("{} is {}, and the limit is {}", name_of(r.what), r.asked, r.limit);
}
string words(InvalidValue r) { return format("{} cannot be {}", name_of(r.what), r.value); }
string words(Unsupported r) {
  return format("the adapter does not support {} {}", name_of(r.what), r.value);
}
string words(PrivilegedOnly r) {
  return format("{} {} is for privileged consumers only", name_of(r.what), r.value);
}
string words(Exhausted r) { return format("no {} is left of {}", name_of(r.what), r.limit); }
string words(NoSuchObject r) {
  return format("there is no such {} ({:#x})", name_of(r.what), r.number);
}
string words(InUse r) { return format("the {} is in use ({} users)", name_of(r.what), r.users); }
string words(BadTransition r) {
  return format("{} QPs cannot go from {} to {}", name_of(r.type), name_of(r.from), name_of(r.to));
}
string words(WrongAttributes r) {
  string text = format("from {} to {}, {} QPs", name_of(r.from), name_of(r.to), name_of(r.type));
  if (r.missing != 0) text += " need " + explain::attribute_names(r.missing);
  if (r.missing != 0 && r.surplus != 0) text += " and";
  if (r.surplus != 0) text += " do not take " + explain::attribute_names(r.surplus);
  return text;
}
string words(WrongCurrentState r) {
  return format("the QP is in {}, not in {}", name_of(r.actual), name_of(r.stated));
}
string words(StillDraining /*r*/) { return "the send queue has not drained yet"; }
string words(PortsDiffer r) {
  return format("the address is on port {}, and the QP on port {}", r.of_address, r.of_qp);
}
string words(GrhRequired r) {
  return format("port {} is Ethernet, so the address needs a GRH", r.port);
}
string words(EmptyGidEntry r) { return format("GID {} of port {} is empty", r.index, r.port); }
string words(WrongLinkLayer r) {
  return format("port {} would have to be {}", r.port, name_of(r.needed));
}
string words(BadMemory r) {
  return format("the memory at {:#x} {}", r.address,
                r.mapped ? "does not allow that access" : "is not mapped");
}
string words(NoPages r) {
  constexpr std::array<std::string_view, 4> causes{
      "is mapped without any access (PROT_NONE)",
      "has no access from the CPU, as is the case with GPU memory",
      "lies beyond the end of its file", "belongs to a device, and has no pages"};
  return format("the memory at {:#x} {}", r.address, causes[raw(r.cause) % causes.size()]);
}
string words(StaleKey r) {
  constexpr std::array<std::string_view, 4> causes{"given up", "unmapped",
                                                   "replaced by a new mapping (MAP_FIXED)",
                                                   "discarded with madvise (MADV_DONTNEED)"};
  return format("the region with lkey {:#x} was used at {:#x}, after that memory was {}",
                raw(r.key), r.address, causes[raw(r.cause) % causes.size()]);
}
string words(NoXrcDomain /*r*/) { return "the file has no XRC domain, and O_CREAT is not set"; }
string words(XrcDomainExists /*r*/) { return "the file has an XRC domain, and O_EXCL is set"; }
string words(QueueFull r) { return format("the queue is full at {} requests", r.depth); }
string words(ShortCommand r) {
  return format("the command has {} bytes and needs {}", r.given, r.needed);
}
string words(DeviceFailed /*r*/) { return "the adapter has failed"; }
string words(FirmwareCommandsOff /*r*/) { return "the adapter has 'devx=off'"; }
string words(TooManyFunctions r) {
  return "it has room for " + std::to_string(r.total) + " virtual functions, not " +
         std::to_string(r.asked);
}
string words(FunctionsEnabled r) {
  return "it has " + std::to_string(r.count) + " virtual functions, which must be removed first";
}
string words(TransactionMarked /*r*/) {
  return "on an adapter with virtual functions, the top byte of a transaction id must be 0";
}
string words(TunnelClosed r) {
  return "the physical function's QP1 on port " + std::to_string(r.port) + " is not ready";
}
string words(SystemError r) { return std::strerror(r.number); }
string words(Busy /*r*/) { return "the object is being used this instant"; }
string words(KeyRefused r) {
  return format("{} {:#x} {} ({} bytes at {:#x}, needing {})",
                r.use == KeyUse::remote ? "rkey" : "lkey", r.key, name_of(r.fault), r.length,
                r.address, explain::names_in(r.wanted));
}
string words(MemoryUnreachable r) {
  return format("the registered memory at {:#x} is no longer there", r.address);
}
string words(MalformedEntry r) { return format("send queue entry {} is malformed", r.index); }
string words(OpcodeNotAllowed r) {
  return format("{} QPs do not have {}", name_of(r.type), name_of(r.opcode));
}
string words(BadMessageLength r) {
  return format("a message of {} bytes, where the bound is {}", r.length, r.limit);
}
string words(WindowRefused r) {
  return format("{} of key {:#x}: {}", name_of(r.opcode), r.key, name_of(r.fault));
}
string words(ReceiveTooSmall r) {
  return format("the receive has {} bytes and needs {}", r.posted, r.needed);
}
string words(OperationDisabled r) {
  return format("the responding QP needs {}, and has {}", explain::names_in(r.needed),
                explain::names_in(r.enabled));
}
string words(OpcodeOutOfSequence r) {
  return format("packet {:#x} does not continue the message before it", r.psn);
}
string words(MtuMismatch r) {
  return format("the peer's path MTU is {}, and this QP's is {}", r.theirs, r.ours);
}
string words(LengthMismatch r) {
  return format("a write announced {} bytes and carried {}", r.announced, r.carried);
}
string words(MisalignedAtomic r) {
  return format("the atomic's address {:#x} is no multiple of 8", r.address);
}
string words(BadXrcSrq r) {
  return format("SRQ {:#x} is not in the target's XRC domain", raw(r.srq));
}
string words(RefusedByPeer r) {
  return format("the peer refused the request with {}", name_of(r.status));
}
string words(BadResponse r) { return format("response {:#x} does not fit its request", r.psn); }
string words(RetriesExceeded r) { return format("no answer after {} retries", r.retries); }
string words(RnrRetriesExceeded r) {
  return format("the peer had no receive after {} retries", r.retries);
}
string words(NoResponse r) {
  return r.answered_before ? "the peer has stopped answering" : "the peer has never answered";
}
string words(UnknownPeer /*r*/) { return "the target has no address handle for the sender"; }
string words(CqOverrun r) { return format("the CQ overran its {} entries", r.capacity); }
string words(PortDown r) { return format("port {} is down", r.port); }
string words(NoRoute r) {
  return format("no active port has LID {} and GID {}", raw(r.lid), explain::text_of(r.gid));
}
string words(HostSilent r) { return r.frozen ? "the host is frozen" : "the host has crashed"; }
string words(RouteBroken r) {
  if (r.switch_lid == Lid{}) return format("no cable or route leads to LID {}", raw(r.lid));
  if (r.port == UINT8_MAX) {
    return format("the switch with LID {} has no route to LID {}", raw(r.switch_lid), raw(r.lid));
  }
  return format("the switch with LID {} forwards LID {} to its port {}, which is not active",
                raw(r.switch_lid), raw(r.lid), r.port);
}
string words(NoSuchQp r) { return format("there is no QP {:#x}", raw(r.qp)); }
string words(PeerNotReady r) { return format("the peer QP is in {}", name_of(r.state)); }
string words(PeerOnOtherPort r) {
  return format("the packet reached port {}, and the peer QP is on port {}", r.arrived, r.expected);
}
string words(ServiceMismatch r) {
  return format("the sender is {} and the peer {}", name_of(r.sender), name_of(r.receiver));
}
string words(PkeyMismatch r) {
  return format("P_Key {:#x} does not match the peer's {:#x}", raw(r.sent), raw(r.expected));
}
string words(QkeyMismatch r) {
  return format("Q_Key {:#x} is not the peer's {:#x}", raw(r.sent), raw(r.expected));
}
string words(DcKeyMismatch r) {
  return format("DC key {:#x} is not the target's {:#x}", r.sent, r.expected);
}
string words(DcLeavesFabric /*r*/) {
  return "its target is on another machine, and DC works only within a fabric: use RC between "
         "machines";
}
string words(OutOfSequence r) {
  return format("PSN {:#x} arrived where {:#x} was expected", r.psn, r.expected);
}
string words(NoReceive /*r*/) { return "no receive was posted"; }
string words(AnswerMisdirected r) {
  return format("the peer answers to QP {:#x} on its own path, not to this one", raw(r.sent_to));
}
string words(UnknownHandle r) { return words(NoSuchObject{r.what, r.number}); }
string words(UnknownOption r) {
  return format("there is no option {} at level {}", r.name, r.level);
}
string words(OutOfTurn r) { return string(explain::precondition_of(r.call)); }
string words(AlreadyConnected /*r*/) { return "the connection is established already"; }
string words(NoEvent /*r*/) { return "no event is waiting"; }
string words(FamiliesDiffer /*r*/) {
  return "the source and the destination are of different families";
}
string words(WrongPortSpace r) {
  return format("service id {:#x} is not in the id's port space {:#x}", r.service, r.space);
}
string words(PortInUse r) { return format("another id has port {} of this address", r.port); }
string words(PortOverlapsWildcard r) {
  return format(
      "another id has port {}, and a wildcard or loopback address shares it with no other", r.port);
}
string words(NoFreePort r) { return format("all {} ephemeral ports are taken", r.count); }
string words(ForeignAddress r) {
  return format("{} is not an address of this machine", explain::address_text(r.address));
}
string words(NoPortForAddress r) {
  return format("no port of an adapter serves {}", explain::address_text(r.address));
}
string words(AddressUnreachable r) {
  return format("no active port of the fabric reaches {}", explain::address_text(r.address));
}
string words(CannotListen r) {
  const string where = r.address.empty() ? "" : " of " + explain::address_text(r.address);
  string why = std::strerror(r.number);
  if (r.number == EADDRINUSE) {
    why =
        "it is in use, probably by Soft-RoCE (see 'rdma link') or by another fabric; end that, "
        "join it with --fabric, or give each its own address with --listen ADDRESS";
  } else if (r.number == EADDRNOTAVAIL) {
    why = "no interface that is up has this address";
  }
  return format("cannot listen on UDP port 4791{}: {}", where, why);
}
string words(NoSuchInterface r) {
  return format("netdev={} names no network interface of this machine",
                printable({r.name.data(), ::strnlen(r.name.data(), r.name.size())}));
}
string words(NotListening r) {
  return format(
      "{} is not an address of this fabric, which reaches other machines only if it is "
      "started with --listen",
      explain::address_text(r.address));
}
string words(NotRoceV2 r) {
  return format(
      "{} is not an address of this fabric, and RoCE v1 does not leave it: other "
      "machines take a RoCE v2 GID index (see ibv_devinfo -v) and --listen",
      explain::address_text(r.address));
}
string words(SendFailed r) {
  return format(
      "the machine's network cannot send to {}: {}", explain::address_text(r.address),
      r.number == EMSGSIZE ? "the packet is larger than the route's MTU" : std::strerror(r.number));
}
string words(NoAnswer r) {
  return format(
      "{} does not answer on UDP port 4791: its softhca may lack --listen, a firewall may be in "
      "the way, or its QP may be gone or connected to another",
      explain::address_text(r.address));
}
string words(WrongSender r) {
  return format("a packet from {} did not come by the QP's path", explain::address_text(r.address));
}
string words(NoListener r) {
  return format("nobody in this fabric listens on port {} of {}", r.port,
                explain::address_text(r.address));
}

}  // namespace

std::string describe(const Reason& reason) {
  std::string text;
  reason.visit([&](const auto& kind) { text = words(kind); });
  return text;
}

}  // namespace softhca
