// Memory regions, windows and indirect keys.
#pragma once

#include "adapter/device_memory.hpp"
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
  void set_tag(std::uint8_t tag) { key_ = (key_ & ~0xffU) | tag; }
  /// Call it after making the entry unusable. Busy until nobody who used it still does.
  Result<> await_users();
  void set_domain(ProtectionDomain& domain);
  void leave_domain() { domain_ = Use<ProtectionDomain>(); }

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
  /// Its addresses count from 0. `mapped_at` is where its owner has all of the adapter's memory.
  Result<> create(ProtectionDomain& domain, DeviceMemory& memory, std::uint64_t mapped_at,
                  std::uint64_t offset, std::uint64_t length, Access access);
  /// The keys stay the same. After Busy, repeat the call.
  Result<> change(const RegionChange& change);
  /// Deregisters it for another process. It keeps its entry, to which its owner may still write.
  Result<> give_up() {
    SOFTHCA_TRY(retire());
    leave_domain();
    device_memory_ = Use<DeviceMemory>();
    return {};
  }

  static Result<> check(const Translation& translation);
  /// Whether a region with this access needs pages that can be written.
  static bool writes(Access access) {
    return (access & (Access::local_write | Access::bind_window)) != Access::none;
  }
  static Result<> check(Access access, const Limits& limits);
  /// Only one that `waits` learns that its bytes are not the region's.
  static Result<> check_prefetch(const ProtectionDomain& domain, const memory::Segment& segment,
                                 bool to_write, bool waits);

 private:
  Result<> retire() override;
  void translate(const Translation& translation);
  Result<> publish(ProtectionDomain& domain, const Translation& translation, Access access);

  Use<DeviceMemory> device_memory_;
};

class Window : public KeyedObject {
 public:
  static constexpr ObjectKind object_kind = ObjectKind::window;
  explicit Window(Context& context) : KeyedObject(context, object_kind) {}

  Result<> create(ProtectionDomain& domain, WindowType type);

 private:
  Result<> retire() override;
};

struct IndirectKeyOptions {
  std::uint32_t capacity = 0;
  std::uint8_t tag = 0;
  /// If not, a request has to change it before it can be used.
  bool valid = false;
  bool changeable = false;
  bool peers_invalidate = false;
  Access access = Access::none;
  std::uint64_t iova = 0, length = 0;
  std::span<const memory::KeyPart> parts;
};

/// See memory/indirect_keys.hpp. It does not keep the keys that it names alive.
class IndirectKey : public KeyedObject {
 public:
  static constexpr ObjectKind object_kind = ObjectKind::indirect_key;
  explicit IndirectKey(Context& context) : KeyedObject(context, object_kind) {}
  ~IndirectKey() override;

  Result<> create(ProtectionDomain& domain, const IndirectKeyOptions& options);

 private:
  Result<> retire() override;
  [[nodiscard]] memory::KeyLayout& layout() const;

  std::uint32_t first_part_ = 0, capacity_ = 0;
};

}  // namespace softhca::adapter
