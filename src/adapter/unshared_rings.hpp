// Rings and doorbell records on pages that hold other data too. They stay where they are, and other
// processes reach them by system call: the codec works on a copy, which is made just before.
#pragma once

#include "adapter/codec.hpp"

namespace softhca::adapter {

/// A view whose record is as it was just now. What the codec changes there is written back.
class FreshRecord {
 public:
  explicit FreshRecord(const RingView& ring);
  FreshRecord(const FreshRecord&) = delete;
  FreshRecord& operator=(const FreshRecord&) = delete;
  ~FreshRecord();

  /// False if the owner has unmapped it, or has gone.
  explicit operator bool() const { return read_; }
  [[nodiscard]] const RingView& view() const { return view_; }

 private:
  using Words = std::array<std::uint32_t, 4>;

  RingView view_;
  std::uint64_t record_ = 0;
  Words words_{};
  Words original_{};
  bool read_ = true;
};

// Both are for `count` entries from `index` on, and do nothing if the entries are shared.

/// Into the view's copy. What cannot be read is zero.
void read_entries(const RingView& ring, std::uint32_t index, std::uint32_t count);
/// From the view's copy. The last byte lands last.
void write_entries(const RingView& ring, std::uint32_t index, std::uint32_t count);

/// For a provider that lets programs allocate its rings. An index must be enough to find an entry,
/// and a CQE's last byte must be the one that hands it over.
template <class Formats>
class WithUnsharedRings final : public Formats {
 public:
  [[nodiscard]] bool reaches_unshared_rings() const override { return true; }

  [[nodiscard]] std::optional<Opcode> posted_opcode(const RingView& ring,
                                                    std::uint32_t index) const override {
    return with_record(ring, [&](const RingView& view) {
      // An opcode can depend on the next entry too.
      if (view.unshared.entries != 0) read_entries(view, index, 2);
      return Formats::posted_opcode(view, index);
    });
  }
  void read_send(const RingView& ring, std::uint32_t index, Opcode opcode, QpType type,
                 transport::SendWqe& wqe) const override {
    constexpr std::uint32_t longest_wqe = 1024;
    if (ring.unshared.entries != 0) [[unlikely]] {
      read_entries(ring, index, std::max(longest_wqe >> ring.log_stride, 1U));
    }
    Formats::read_send(ring, index, opcode, type, wqe);
  }
  [[nodiscard]] std::uint32_t receives_posted(const RingView& ring,
                                              std::uint32_t consumed) const override {
    return with_record(
        ring, [&](const RingView& view) { return Formats::receives_posted(view, consumed); });
  }
  void fetch_receive(const RingView& ring, std::uint32_t position, bool shared,
                     transport::ReceiveWqe& wqe) const override {
    RingView view = ring;
    if (ring.unshared.entries != 0) [[unlikely]] {
      read_entries(RingView{ring}, position, 1);
      view.posted = 1;
    }
    Formats::fetch_receive(view, position, shared, wqe);
  }
  [[nodiscard]] std::uint32_t next_shared_slot(const RingView& ring,
                                               std::uint32_t slot) const override {
    read_entries(ring, slot, 1);
    return Formats::next_shared_slot(ring, slot);
  }

  void clear_completions(const RingView& ring, std::uint32_t index) const override {
    read_entries(ring, 0, ring.count);
    Formats::clear_completions(FreshRecord(ring).view(), index);
    write_entries(ring, 0, ring.count);
  }
  [[nodiscard]] std::uint32_t completions_unread(const RingView& ring,
                                                 std::uint32_t produced) const override {
    return with_record(
        ring, [&](const RingView& view) { return Formats::completions_unread(view, produced); });
  }
  [[nodiscard]] std::uint32_t completions_unread_when_armed(const RingView& ring,
                                                            std::uint32_t produced) const override {
    return with_record(ring, [&](const RingView& view) {
      return Formats::completions_unread_when_armed(view, produced);
    });
  }
  void write_completion(const RingView& ring, std::uint32_t index, const transport::Cqe& cqe,
                        const CompletionContext& context) const override {
    Formats::write_completion(ring, index, cqe, context);
    if (ring.unshared.entries != 0) [[unlikely]] {
      write_entries(ring, index, 1);
    }
  }
  [[nodiscard]] bool completion_written(const RingView& ring, std::uint32_t index) const override {
    read_entries(ring, index, 1);
    return Formats::completion_written(ring, index);
  }
  [[nodiscard]] std::uint32_t switch_completions(const RingView& from, const RingView& to,
                                                 std::uint32_t produced) const override {
    const std::uint32_t next = Formats::switch_completions(FreshRecord(from).view(), to, produced);
    write_entries(to, 0, to.count);
    write_entries(from, produced, 1);
    return next;
  }
  [[nodiscard]] Notify take_arm_request(const RingView& cq) const override {
    return with_record(cq, [&](const RingView& view) { return Formats::take_arm_request(view); });
  }
  [[nodiscard]] Notify armed_for(const RingView& cq, std::uint32_t events) const override {
    return with_record(cq, [&](const RingView& view) { return Formats::armed_for(view, events); });
  }

 private:
  template <class Read>
  static auto with_record(const RingView& ring, Read read) {
    return ring.unshared.record == 0 ? read(ring) : with_fresh_record(ring, read);
  }
  template <class Read>
  [[gnu::cold, gnu::noinline]] static auto with_fresh_record(const RingView& ring, Read read) {
    const FreshRecord fresh(ring);
    return fresh ? read(fresh.view()) : decltype(read(ring)){};
  }
};

}  // namespace softhca::adapter
