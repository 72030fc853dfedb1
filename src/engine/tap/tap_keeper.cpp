#include "engine/tap/tap_keeper.hpp"

#include "adapter/context.hpp"

namespace softhca::engine {

Result<> TapKeeper::start_capture(const std::string& path, bool real_time) {
  SOFTHCA_LET(capture, fabric::Pcapng::create(path));
  capture_ = std::move(capture);
  if (real_time)
    epoch_ = std::chrono::system_clock::now().time_since_epoch() - core_.now().time_since_epoch();
  core_.fabric().state().taps |= raw(fabric::Tap::capture);
  ++core_.fabric().state().topology;
  return {};
}

Instant TapKeeper::step(Instant now) {
  collect(now);
  return std::min(injector_.step(now), delay_line_.release(now));
}

void TapKeeper::collect(Instant now) {
  std::vector<Seen> records = std::exchange(early_, {});
  const std::uint64_t complete_until =
      fabric::tap_state_of(core_.fabric())
          .notices.take_all([&](const fabric::NoticeLabel& label, ByteView bytes) {
            if (label.kind == link::NoticeKind::record) {
              records.push_back({label, {bytes.begin(), bytes.end()}});
            } else if (label.kind == link::NoticeKind::strike) {
              injector_.act_on(load_prefix<link::Strike>(bytes), now);
            } else if (label.kind == link::NoticeKind::struck_packet) {
              if (core_.witness != nullptr)
                core_.witness->struck(load_prefix<link::StruckPacket>(bytes), label.when);
            } else {
              delay_line_.add(label, bytes);
            }
          });
  const auto early = std::partition(records.begin(), records.end(), [&](const Seen& seen) {
    return seen.label.ticket <= complete_until;
  });
  std::move(early, records.end(), std::back_inserter(early_));
  records.erase(early, records.end());
  if (!capture_ || records.empty()) return;
  if (const Result<> written = write(records); !written) {
    capture_.reset();
    core_.fabric().state().taps &= ~raw(fabric::Tap::capture);
    tell_all("the capture has stopped\nits file cannot be written: " +
             std::string(std::strerror(written.error().error_number())));
  }
}

Result<> TapKeeper::write(std::vector<Seen>& records) {
  std::ranges::sort(records, {}, [](const Seen& seen) { return seen.label.ticket; });
  std::uint64_t missing = fabric::tap_state_of(core_.fabric()).unrecorded.exchange(0);
  if (missing != 0) {
    tell_all("the capture lacks " + std::to_string(missing) +
             " packets\nthey came faster than the file could be written");
  }
  for (const Seen& seen : records) {
    const auto record = load<link::Record>(seen.bytes.data());
    const adapter::Adapter& adapter = core_.adapters()[record.place.adapter];
    SOFTHCA_TRY(
        capture_->add({.interface = adapter.name() + ":" + std::to_string(record.place.port),
                       .link_layer = adapter.state().port(record.place.port).link_layer,
                       .inbound = record.inbound,
                       .time = seen.label.when.time_since_epoch() + epoch_,
                       .frame = ByteView(seen.bytes).subspan(sizeof record),
                       .comment = comment_on(record),
                       .missing = std::exchange(missing, 0)}));
  }
  return capture_->flush();
}

std::string TapKeeper::comment_on(const link::Record& record) const {
  std::string comment;
  const auto add = [&](FaultId fault, const std::string& what) {
    if (fault == FaultId::none) return;
    const std::string_view spec = injector_.text_of(fault);
    comment += (comment.empty() ? "" : "; ") + what + " by fault " + std::to_string(raw(fault));
    if (!spec.empty()) comment.append(" (").append(spec).append(")");
  };
  add(record.lost, "dropped");
  add(record.corrupted, "corrupted");
  if (!comment.empty()) return comment;
  add(record.duplicated, "duplicated");
  add(record.held, "held up " + std::to_string(record.hold.count() / 1000) + " us");
  return comment;
}

void TapKeeper::tell_all(const std::string& text) {
  std::set<ProcessId> users;
  for (const adapter::Adapter& adapter : core_.adapters()) {
    for (const adapter::Context* context : adapter.contexts) {
      if (!context->privileged()) users.insert(context->owner());
    }
  }
  for (const ProcessId user : users) core_.tell(user, Tone::explanation, text);
}

}  // namespace softhca::engine
