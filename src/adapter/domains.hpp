// Protection domains, their address handles, and XRC domains.
#pragma once

#include "adapter/allowances.hpp"
#include "adapter/context.hpp"

namespace softhca::adapter {

class AddressEntry;

class ProtectionDomain : public Object {
 public:
  static constexpr ObjectKind object_kind = ObjectKind::protection_domain;
  explicit ProtectionDomain(Context& context) : Object(context, object_kind) {}

  /// `allowances` are its owner's.
  Result<> create(Allowances allowances = {});
  [[nodiscard]] memory::Domain number() const { return memory::Domain{number_.value()}; }

  /// On a closed network, its address handles for one GID share their number.
  std::map<Gid, std::weak_ptr<AddressEntry>> peers;

 private:
  Number number_;
};

/// A row of the adapter's table of addresses, for as long as it lives.
class AddressEntry {
 public:
  AddressEntry(ProtectionDomain& domain, Number number, const Address& address);
  AddressEntry(const AddressEntry&) = delete;
  AddressEntry& operator=(const AddressEntry&) = delete;
  ~AddressEntry();

  [[nodiscard]] std::uint32_t number() const { return number_.value(); }

 private:
  void show_as_peer(std::uint32_t number) const;

  ProtectionDomain& domain_;
  Number number_;
  AddressRecord& record_;
};

/// An address that send requests name by number.
class AddressHandle : public Object {
 public:
  static constexpr ObjectKind object_kind = ObjectKind::address_handle;
  explicit AddressHandle(Context& context) : Object(context, object_kind) {}

  Result<> create(ProtectionDomain& domain, const Address& address);
  [[nodiscard]] transport::AddressNumber number() const {
    return transport::AddressNumber{entry_->number()};
  }

 private:
  Use<ProtectionDomain> domain_;
  GidHold source_;
  std::shared_ptr<AddressEntry> entry_;
};

/// What the contexts that have opened one XRC domain share.
struct XrcDomainCore {
  Number number;
  /// Held open, so that its inode is not reused.
  UniqueFd file;
};

class XrcDomain : public Object {
 public:
  static constexpr ObjectKind object_kind = ObjectKind::xrc_domain;
  explicit XrcDomain(Context& context) : Object(context, object_kind) {}

  /// Those who name the same file get the same domain. `open_flags` may have O_CREAT and O_EXCL.
  Result<> create(UniqueFd file, int open_flags);
  [[nodiscard]] XrcDomainNumber number() const { return XrcDomainNumber{core_->number.value()}; }

 private:
  std::shared_ptr<XrcDomainCore> core_;
};

}  // namespace softhca::adapter
