#include "adapter/domains.hpp"

#include <fcntl.h>
#include <rdma/ib_user_verbs.h>
#include <sys/stat.h>

namespace softhca::adapter {

Result<> ProtectionDomain::create() {
  SOFTHCA_LET(number, Number::take(adapter().domain_numbers));
  number_ = std::move(number);
  return {};
}

AddressHandle::~AddressHandle() {
  if (number_.value() != 0) adapter().state().addresses[number_.value()].live.store(false);
}

Result<> AddressHandle::create(ProtectionDomain& domain, const Address& address) {
  if (adapter().limits().address_handles == 0) {
    return refuse(reasons::Unsupported{Quantity::command, IB_USER_VERBS_CMD_CREATE_AH});
  }
  SOFTHCA_TRY(adapter().check(address));
  SOFTHCA_LET(number, Number::take(adapter().address_numbers, &adapter().address_memory));
  number_ = std::move(number);
  domain_ = Use(&domain);
  source_ = adapter().ports()[address.port - 1].hold_source_of(address);
  AddressRecord& record = adapter().state().addresses[number_.value()];
  record.domain = domain.number();
  record.address = address;
  record.address.service_level %= 16;
  record.live.store(true);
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
