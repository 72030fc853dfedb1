// Memory regions and windows.
#pragma once

#include "adapter/domains.hpp"

namespace softhca::adapter {

struct Translation {
  std::uint64_t address = 0;
  std::uint64_t length = 0;
  std::uint64_t iova = 0;
  memory::Way way = memory::Way::system_call;
};

/// An entry of the key table.
class KeyedObject : public Object {
 public:
  using Object::Object;
  ~KeyedObject() override;

  [[nodiscard]] std::uint32_t key() const { return key_; }
  [[nodiscard]] memory::KeyEntry& entry() const;

 protected:
  Result<> take_key(ProtectionDomain& domain, memory::KeyKind kind);
  /// Call it after making the entry unusable. Busy until nobody who used it still does.
  Result<> await_users();
  void set_domain(ProtectionDomain& domain);

 private:
  Use<ProtectionDomain> domain_;
  Number index_;
  std::uint32_t key_ = 0;
  std::optional<memory::Grace> grace_;
};

struct RegionChange {
  std::optional<Translation> translation;
  ProtectionDomain* domain = nullptr;
  std::optional<Access> access;
};

class Region : public KeyedObject {
 public:
  static constexpr ObjectKind object_kind = ObjectKind::region;
  explicit Region(Context& context) : KeyedObject(context, object_kind) {}

  Result<> create(ProtectionDomain& domain, const Translation& translation, Access access);
  /// The keys stay the same. After Busy, repeat the call.
  Result<> change(const RegionChange& change);

  static Result<> check(const Translation& translation);
  /// Whether a region with this access needs pages that can be written.
  static bool writes(Access access) {
    return (access & (Access::local_write | Access::bind_window)) != Access::none;
  }
  static Result<> check(Access access, const Limits& limits);

 private:
  Result<> retire() override;
  void translate(const Translation& translation);
};

class Window : public KeyedObject {
 public:
  static constexpr ObjectKind object_kind = ObjectKind::window;
  explicit Window(Context& context) : KeyedObject(context, object_kind) {}

  Result<> create(ProtectionDomain& domain, WindowType type);

 private:
  Result<> retire() override;
};

}  // namespace softhca::adapter
