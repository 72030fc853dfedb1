// Keys that name nothing, and ranges and access that a key does not grant.
#include "adapter/regions.hpp"
#include "diagnose/causes.hpp"

namespace softhca::daemon {
namespace {

using memory::KeyEntry;

std::string range_of(std::uint64_t start, std::uint64_t length) {
  return say("{} at [{}, {})", {count_of(length, "byte"), hex(start), hex(start + length)});
}

std::string_view kind_of(const KeyEntry& entry) {
  if (entry.kind == memory::KeyKind::indirect) return "layout";
  return entry.kind == memory::KeyKind::region ? "region" : "window";
}

class KeyInquiry {
 public:
  KeyInquiry(const Scene& scene, const Qp& bearer, const reasons::KeyRefused& refused)
      : scene_(scene),
        bearer_(bearer),
        refused_(refused),
        field_(refused.use == KeyUse::remote ? "rkey" : "lkey"),
        key_(say("{} {}", {field_, hex(refused.key)})) {}

  [[nodiscard]] Lines cause() const {
    const KeyEntry* entry = find_key(bearer_.adapter(), refused_.key);
    if (refused_.fault == KeyFault::bad_layout) return {describe(refused_)};
    if (entry != nullptr && entry->kind == memory::KeyKind::null) {
      return {key_ + " is that of ibv_alloc_null_mr, which a peer cannot use"};
    }
    // A swapped key can happen to be another one, of now or of old.
    if (const KeyEntry* meant = find_swapped();
        meant != nullptr && fits(*meant) && (entry == nullptr || !fits(*entry))) {
      return swapped(*meant);
    }
    if (entry == nullptr) return with_cover(unknown());
    switch (refused_.fault) {
      case KeyFault::other_domain: return with_cover(other_domain(*entry));
      case KeyFault::no_access: return no_access(*entry);
      case KeyFault::out_of_range: return with_cover(out_of_range(*entry));
      case KeyFault::other_qp:
        return {say("{} names a type 2 window that is bound to {}, and the request came through {}",
                    {key_, entry->qp, bearer_.number()})};
      default: return with_cover({key_ + " names a window, and only a region has an lkey"});
    }
  }

 private:
  /// Turns a region's lkey into the kind of key that was presented, and back.
  [[nodiscard]] std::uint32_t converted(std::uint32_t key) const {
    const std::uint32_t mask = scene_.core().fabric().state().commons.remote_key_mask;
    return refused_.use == KeyUse::remote ? key ^ mask : key;
  }

  [[nodiscard]] const KeyEntry* find_key(adapter::Adapter& adapter, std::uint32_t key) const {
    const KeyEntry& entry = adapter.state().keys[memory::index_of_key(key)];
    const std::uint32_t wanted = entry.kind == memory::KeyKind::region ? converted(key) : key;
    return wanted != 0 && entry.key.load() == wanted ? &entry : nullptr;
  }

  [[nodiscard]] const KeyEntry* find_swapped() const {
    return find_key(bearer_.adapter(), __builtin_bswap32(refused_.key));
  }

  [[nodiscard]] bool fits(const KeyEntry& entry) const {
    return entry.domain == bearer_.parameters().domain &&
           entry.covers(refused_.address, refused_.length);
  }

  [[nodiscard]] Lines swapped(const KeyEntry& meant) const {
    return {
        say("{} does not name these bytes, but byte-swapped it is {}, a {} of {}",
            {key_, hex(__builtin_bswap32(refused_.key)), kind_of(meant), scene_.who(meant.owner)}),
        "one side converts the key with htonl or ntohl, and the other does not"};
  }

  template <class Visitor>
  void for_each_region(Visitor visit) const {
    for (const adapter::Context* context : scene_.contexts_of(bearer_.owner())) {
      if (&context->adapter() == &bearer_.adapter()) context->for_each<adapter::Region>(visit);
    }
  }

  /// Its key is dead, and the region stays until those who were using it have finished.
  [[nodiscard]] bool is_being_deregistered() const {
    bool found = false;
    for_each_region([&](const adapter::Region& region) {
      found = found || (region.key() == converted(refused_.key) && region.entry().key.load() == 0);
    });
    return found;
  }

  [[nodiscard]] Lines unknown() const {
    adapter::Adapter& adapter = bearer_.adapter();
    const auto* gone = scene_.former_key(adapter.state().index, converted(refused_.key));
    if (gone == nullptr) gone = scene_.former_key(adapter.state().index, refused_.key);
    if (gone != nullptr) {
      const bool region = gone->kind == ObjectKind::region;
      return {say("{} named a {} of {}, {} {}",
                  {key_, region ? "region" : "window", scene_.who(gone->owner),
                   gone->closed ? "which closed its device"
                   : region     ? "deregistered"
                                : "deallocated",
                   scene_.ago(gone->when)}),
              "keep it alive until every request that uses it has completed"};
    }
    if (is_being_deregistered()) {
      return {say("{} names a region of {}, which is being deregistered",
                  {key_, scene_.who(bearer_.owner())}),
              "keep it alive until every request that uses it has completed"};
    }
    if (refused_.key == 0) return {key_ + " names nothing: it looks as if it was never set"};
    if (const KeyEntry* meant = find_swapped()) return swapped(*meant);
    const KeyEntry& slot = adapter.state().keys[memory::index_of_key(refused_.key)];
    if (slot.kind == memory::KeyKind::window_one || slot.kind == memory::KeyKind::window_two) {
      return {say("{} is of a window of {} that {}",
                  {key_, scene_.who(slot.owner),
                   slot.key.load() == 0 ? "is not bound: it never was, or it has been invalidated"
                                        : "has been bound anew, as " + hex(slot.key.load())})};
    }
    if (slot.kind == memory::KeyKind::indirect && slot.key.load() == 0) {
      return {say("{} is an indirect key of {} that has no layout yet, or has been invalidated",
                  {key_, scene_.who(slot.owner)})};
    }
    for (adapter::Adapter& other : scene_.core().adapters()) {
      const KeyEntry* entry = find_key(other, refused_.key);
      if (entry == nullptr || scene_.program(entry->owner) == nullptr) continue;
      return {say("{} names nothing on {}, where {} is; on {} it is a {} of {}",
                  {key_, adapter.name(), bearer_.number(), other.name(), kind_of(*entry),
                   scene_.who(entry->owner)})};
    }
    if (slot.key.load() == refused_.key) {
      return {say("{} is the lkey of a region of {}, and a peer needs its rkey",
                  {key_, scene_.who(slot.owner)})};
    }
    if (slot.key.load() != 0 && slot.owner == bearer_.owner()) {
      return {say("{} names nothing; it resembles {}, a region of {}",
                  {key_, hex(converted(slot.key.load())), scene_.who(slot.owner)})};
    }
    return {say("{} names no region of {}", {key_, scene_.who(bearer_.owner())})};
  }

  [[nodiscard]] Lines other_domain(const KeyEntry& entry) const {
    Lines lines{say("{} names a {} of {} in another protection domain than that of {}",
                    {key_, kind_of(entry), scene_.who(entry.owner), scene_.who(bearer_)})};
    const auto sender = scene_.peer_of(bearer_);
    if (refused_.use == KeyUse::remote && sender && sender->parameters().domain == entry.domain) {
      lines.emplace_back("that is the sender's own key: a request needs the rkey of the target");
    } else {
      lines.emplace_back("register the memory with the ibv_pd that the QP was created with");
    }
    return lines;
  }

  [[nodiscard]] Lines no_access(const KeyEntry& entry) const {
    const auto missing = static_cast<Access>(raw(refused_.wanted) & ~raw(entry.access));
    const bool region = entry.kind == memory::KeyKind::region;
    return {say("the {} with {}, of {}, lacks {}",
                {kind_of(entry), key_, scene_.who(entry.owner), missing}),
            say("it has {}; add the flag where it is {}",
                {entry.access, region ? "registered with ibv_reg_mr" : "bound"})};
  }

  [[nodiscard]] Lines out_of_range(const KeyEntry& entry) const {
    const std::uint64_t address = refused_.address;
    Lines lines{say("the {} names {}", {refused_.use == KeyUse::receive ? "receive" : "request",
                                        range_of(address, refused_.length)}),
                say("the {} with {}, of {}, has {}", {kind_of(entry), key_, scene_.who(entry.owner),
                                                      range_of(entry.iova, entry.length)})};
    const auto inside = [&](std::uint64_t start) { return start - entry.iova < entry.length; };
    const std::uint64_t low_offset = static_cast<std::uint32_t>(address - entry.iova);
    const bool narrow = address >> 32 == 0 || address >> 32 == UINT32_MAX;
    const std::string past_end =
        say("that is {} past its end",
            {count_of(address - entry.iova + refused_.length - entry.length, "byte")});
    if (inside(address) || address == entry.iova + entry.length) {
      lines.push_back(past_end);
    } else if (address < entry.length) {
      lines.push_back(say("{} looks like an offset: add the region's address, which makes it {}",
                          {hex(address), hex(entry.iova + address)}));
    } else if (narrow && low_offset < entry.length) {
      lines.push_back(say("the address looks like {} cut to 32 bits: pass it as a uint64_t",
                          {hex(entry.iova + low_offset)}));
    } else if (inside(__builtin_bswap64(address))) {
      lines.push_back(say("the address is {} byte-swapped: only one side converts it",
                          {hex(__builtin_bswap64(address))}));
    } else if (entry.iova != entry.address && address - entry.address < entry.length) {
      lines.push_back(say("its addresses count from its iova, {}", {hex(entry.iova)}));
    } else if (address < entry.iova) {
      lines.push_back(say("that starts {} before it", {count_of(entry.iova - address, "byte")}));
    } else {
      lines.push_back(past_end);
    }
    return lines;
  }

  /// Adds the region that the key should have named, if there is one.
  [[nodiscard]] Lines with_cover(Lines lines) const {
    const KeyEntry* cover = nullptr;
    for_each_region([&](const adapter::Region& region) {
      const KeyEntry& entry = region.entry();
      if (entry.key.load() != 0 && fits(entry) &&
          (cover == nullptr || allows(entry.access, refused_.wanted))) {
        cover = &entry;
      }
    });
    if (cover != nullptr) {
      lines.push_back(
          say("the region with {} {} does cover these bytes: it has {}",
              {field_, hex(converted(cover->key.load())), range_of(cover->iova, cover->length)}));
    }
    return lines;
  }

  const Scene& scene_;
  const Qp& bearer_;
  const reasons::KeyRefused& refused_;
  std::string_view field_;
  std::string key_;
};

}  // namespace

Lines key_cause(const Scene& scene, const Qp& bearer, const reasons::KeyRefused& refused) {
  return KeyInquiry(scene, bearer, refused).cause();
}

}  // namespace softhca::daemon
