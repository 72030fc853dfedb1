#include "adapter/domains.hpp"

#include <fcntl.h>
#include <rdma/ib_user_verbs.h>
#include <sys/stat.h>

namespace softhca::adapter {

Result<> ProtectionDomain::create(Allowances allowances) {
  SOFTHCA_LET(number, Number::take(adapter().domain_numbers));
  number_ = std::move(number);
  adapter().state().keys.answers_fences[number_.value()] = allowances.has(Allowance::keyless_fence);
  return {};
}

AddressEntry::AddressEntry(ProtectionDomain& domain, Number number, const Address& address)
    : domain_(domain),
      number_(std::move(number)),
      record_(domain.adapter().state().addresses[number_.value()]) {
  record_.domain = domain.number();
  record_.address = address;
  record_.address.service_level %= 16;
  record_.live.store(true);
  show_as_peer(number_.value());
}

AddressEntry::~AddressEntry() {
  show_as_peer(0);
  record_.live.store(false);
  if (record_.address.global) domain_.peers.erase(record_.address.global->destination);
}

void AddressEntry::show_as_peer(std::uint32_t number) const {
  AdapterState& state = domain_.adapter().state();
  if (!state.closed_network) return;
  if (const auto peer = closed_network_index(record_.address.global->destination)) {
    state.peers.of(domain_.number(), *peer).store(static_cast<std::uint16_t>(number));
  }
}

Result<> AddressHandle::create(ProtectionDomain& domain, const Address& address) {
  if (adapter().limits().address_handles == 0) {
    return refuse(reasons::Unsupported{Quantity::command, IB_USER_VERBS_CMD_CREATE_AH});
  }
  SOFTHCA_TRY(adapter().check(address));
  const bool shared = adapter().state().closed_network;
  if (shared && domain.peers.contains(address.global->destination)) {
    entry_ = domain.peers[address.global->destination].lock();
  } else {
    SOFTHCA_LET(number, Number::take(adapter().address_numbers, &adapter().address_memory));
    entry_ = std::make_shared<AddressEntry>(domain, std::move(number), address);
    if (shared) domain.peers[address.global->destination] = entry_;
  }
  domain_ = Use(&domain);
  source_ = adapter().ports()[address.port - 1].hold_source_of(address);
  return {};
}

Result<> XrcDomain::create(UniqueFd file, int open_flags) {
  if (!adapter().limits().has(QpType::xrc_target)) {
    return refuse(reasons::Unsupported{Quantity::qp_type, raw(QpType::xrc_target)});
  }
  auto& domains = adapter().xrc_domains;
  std::optional<FileIdentity> identity;
  if (file) {
    struct stat status {};
    if (::fstat(file.get(), &status) != 0) return refuse_with_errno();
    identity.emplace(status.st_dev, status.st_ino);
    std::erase_if(domains, [](const auto& entry) { return entry.second.expired(); });
    if (const auto found = domains.find(*identity); found != domains.end()) {
      if ((open_flags & O_EXCL) != 0) return refuse(reasons::XrcDomainExists{});
      core_ = found->second.lock();
      return {};
    }
    if ((open_flags & O_CREAT) == 0) return refuse(reasons::NoXrcDomain{});
  }
  SOFTHCA_LET(number, Number::take(adapter().xrc_domain_numbers));
  core_ = std::make_shared<XrcDomainCore>(XrcDomainCore{std::move(number), std::move(file)});
  if (identity) domains.emplace(*identity, core_);
  return {};
}

}  // namespace softhca::adapter
