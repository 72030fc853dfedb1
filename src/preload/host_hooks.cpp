// What a host's programs are told of their own name and of the other hosts'. The name service may
// ask a daemon of the machine, so the fabric's names are answered here even with namespaces.
#include <arpa/inet.h>
#include <fcntl.h>
#include <ifaddrs.h>
#include <net/if.h>
#include <netdb.h>
#include <strings.h>
#include <sys/mman.h>
#include <sys/utsname.h>

#include <algorithm>
#include <cstdio>
#include <cstring>
#include <optional>

#include "abi/control/hosts.hpp"
#include "base/bytes.hpp"
#include "base/host_names.hpp"
#include "base/system.hpp"
#include "preload/environment.hpp"
#include "preload/next.hpp"
#include "preload/paths.hpp"

namespace softhca::preload {
namespace {

struct KnownHost {
  std::array<char, INET_ADDRSTRLEN> address{};
  std::array<char, max_host_name + 1> name{};
};

/// The first row of the fabric's table that `matches`.
template <class Matches>
std::optional<KnownHost> find_known_host(Matches matches) {
  if (host_name().empty()) return std::nullopt;
  const int saved = errno;
  PathBuffer path;
  path.append(fabric_directory());
  path.append(control::host_table_file);
  const UniqueFd file = open_file(path.c_str(), O_RDONLY);
  std::optional<KnownHost> found;
  std::array<char, sizeof(KnownHost)> text{};
  for (long at = 0, size = 0;
       !found && (size = ::syscall(SYS_pread64, file.get(), text.data(), text.size(), at)) > 0;) {
    std::string_view line(text.data(), size);
    line = line.substr(0, line.find('\n'));
    const std::size_t space = line.find(' ');
    if (space >= INET_ADDRSTRLEN) break;
    KnownHost row;
    line.copy(row.address.data(), space);
    line.copy(row.name.data(), max_host_name, space + 1);
    if (matches(row)) found = row;
    at += std::ssize(line) + 1;
  }
  errno = saved;
  return found;
}

std::optional<KnownHost> host_named(const char* name) {
  if (name == nullptr) return std::nullopt;
  return find_known_host(
      [=](const KnownHost& row) { return ::strcasecmp(row.name.data(), name) == 0; });
}

std::optional<KnownHost> host_at(const void* address, int family) {
  std::array<char, INET_ADDRSTRLEN> text{};
  if (family != AF_INET || ::inet_ntop(AF_INET, address, text.data(), text.size()) == nullptr) {
    return std::nullopt;
  }
  return find_known_host([&](const KnownHost& row) { return row.address == text; });
}

/// libc makes an entry from an address in digits without asking anybody, and calls it by those.
hostent* with_name(hostent* entry, const KnownHost& host) {
  static constinit std::array<std::array<char, max_host_name + 1>, max_hosts + 1> names{};
  if (entry == nullptr) return nullptr;
  auto& name = names[static_cast<std::uint8_t>(entry->h_addr_list[0][3]) % names.size()];
  name = host.name;
  entry->h_name = name.data();
  return entry;
}

hostent* look_up(const KnownHost& host, int family) {
  return with_name(SOFTHCA_NEXT(gethostbyname2)(host.address.data(), family), host);
}

int look_up(const KnownHost& host, int family, hostent* entry, char* buffer, size_t size,
            hostent** result, int* error) {
  const int outcome = SOFTHCA_NEXT(gethostbyname2_r)(host.address.data(), family, entry, buffer,
                                                     size, result, error);
  if (outcome == 0) with_name(*result, host);
  return outcome;
}

}  // namespace
}  // namespace softhca::preload

using namespace softhca;
using namespace softhca::preload;

/// These are rarely called, so they keep off the pages that every program touches.
#define SOFTHCA_HOST_HOOK extern "C" __attribute__((visibility("default")))

SOFTHCA_HOOK int uname(utsname* about) noexcept {
  const int result = SOFTHCA_NEXT(uname)(about);
  if (result == 0 && shares_machine()) std::strcpy(about->nodename, host_name().data());
  return result;
}

SOFTHCA_HOOK int gethostname(char* name, size_t size) noexcept {
  if (!shares_machine()) return SOFTHCA_NEXT(gethostname)(name, size);
  std::memcpy(name, host_name().data(), std::min(size, host_name().size() + 1));
  if (size > host_name().size()) return 0;
  errno = ENAMETOOLONG;
  return -1;
}

SOFTHCA_HOST_HOOK int __gethostname_chk(char* name, size_t size, size_t capacity) noexcept {
  return size > capacity ? SOFTHCA_NEXT(__gethostname_chk)(name, size, capacity)
                         : gethostname(name, size);
}

SOFTHCA_HOST_HOOK int getaddrinfo(const char* name, const char* service, const addrinfo* hints,
                                  addrinfo** result) {
  const bool numeric = hints != nullptr && (hints->ai_flags & AI_NUMERICHOST) != 0;
  const auto host = numeric ? std::nullopt : host_named(name);
  if (!host) return SOFTHCA_NEXT(getaddrinfo)(name, service, hints, result);
  // libc gives a copy of the digits as the canonical name. With leading zeros that copy has room
  // for the host's name.
  std::array<char, max_host_name + 3> digits{};
  std::snprintf(digits.data(), digits.size(), "0x%0*x", static_cast<int>(max_host_name),
                ntohl(::inet_addr(host->address.data())));
  const int outcome = SOFTHCA_NEXT(getaddrinfo)(digits.data(), service, hints, result);
  if (outcome == 0 && (*result)->ai_canonname != nullptr &&
      std::strlen((*result)->ai_canonname) >= std::strlen(host->name.data())) {
    std::strcpy((*result)->ai_canonname, host->name.data());
  }
  return outcome;
}

SOFTHCA_HOST_HOOK int getnameinfo(const sockaddr* address, socklen_t address_size, char* name,
                                  socklen_t name_size, char* service, socklen_t service_size,
                                  int flags) {
  std::optional<KnownHost> host;
  if (address != nullptr && address_size >= sizeof(sockaddr_in) && name != nullptr &&
      name_size != 0 && (flags & NI_NUMERICHOST) == 0) {
    const auto ipv4 = load<sockaddr_in>(reinterpret_cast<const std::byte*>(address));
    host = host_at(&ipv4.sin_addr, ipv4.sin_family);
  }
  const auto next = SOFTHCA_NEXT(getnameinfo);
  if (!host) return next(address, address_size, name, name_size, service, service_size, flags);
  if (std::strlen(host->name.data()) >= name_size) return EAI_OVERFLOW;
  std::strcpy(name, host->name.data());
  return next(address, address_size, nullptr, 0, service, service_size, flags & ~NI_NAMEREQD);
}

SOFTHCA_HOST_HOOK hostent* gethostbyname(const char* name) {
  const auto host = host_named(name);
  return host ? look_up(*host, AF_INET) : SOFTHCA_NEXT(gethostbyname)(name);
}

SOFTHCA_HOST_HOOK hostent* gethostbyname2(const char* name, int family) {
  const auto host = host_named(name);
  return host ? look_up(*host, family) : SOFTHCA_NEXT(gethostbyname2)(name, family);
}

SOFTHCA_HOST_HOOK hostent* gethostbyaddr(const void* address, socklen_t size, int family) {
  const auto host = size == sizeof(in_addr) ? host_at(address, family) : std::nullopt;
  return host ? look_up(*host, family) : SOFTHCA_NEXT(gethostbyaddr)(address, size, family);
}

SOFTHCA_HOST_HOOK int gethostbyname_r(const char* name, hostent* entry, char* buffer, size_t size,
                                      hostent** result, int* error) {
  const auto host = host_named(name);
  return host ? look_up(*host, AF_INET, entry, buffer, size, result, error)
              : SOFTHCA_NEXT(gethostbyname_r)(name, entry, buffer, size, result, error);
}

SOFTHCA_HOST_HOOK int gethostbyname2_r(const char* name, int family, hostent* entry, char* buffer,
                                       size_t size, hostent** result, int* error) {
  const auto host = host_named(name);
  return host ? look_up(*host, family, entry, buffer, size, result, error)
              : SOFTHCA_NEXT(gethostbyname2_r)(name, family, entry, buffer, size, result, error);
}

SOFTHCA_HOST_HOOK int gethostbyaddr_r(const void* address, socklen_t address_size, int family,
                                      hostent* entry, char* buffer, size_t size, hostent** result,
                                      int* error) {
  const auto host = address_size == sizeof(in_addr) ? host_at(address, family) : std::nullopt;
  return host ? look_up(*host, family, entry, buffer, size, result, error)
              : SOFTHCA_NEXT(gethostbyaddr_r)(address, address_size, family, entry, buffer, size,
                                              result, error);
}

/// Without namespaces no interface lists the host's address, and libfabric looks there for the
/// addresses that rdma_cm can bind. It passes over whatever is marked as loopback. `freeifaddrs`
/// frees the list as one block, so a static item can end it.
SOFTHCA_HOST_HOOK int getifaddrs(ifaddrs** list) noexcept {
  const int result = SOFTHCA_NEXT(getifaddrs)(list);
  if (result != 0 || *list == nullptr || !shares_machine()) return result;
  static constinit std::array<char, 8> label{"lo:host"};
  static constinit sockaddr_in address{.sin_family = AF_INET}, mask{.sin_family = AF_INET};
  static constinit ifaddrs own{.ifa_name = label.data(), .ifa_flags = IFF_UP | IFF_RUNNING};
  address.sin_addr.s_addr = ::inet_addr(host_address().data());
  mask.sin_addr.s_addr = htonl(IN_CLASSC_NET);
  own.ifa_addr = reinterpret_cast<sockaddr*>(&address);
  own.ifa_netmask = reinterpret_cast<sockaddr*>(&mask);
  ifaddrs* last = *list;
  while (last->ifa_next != nullptr) last = last->ifa_next;
  last->ifa_next = &own;
  return result;
}
