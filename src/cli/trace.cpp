#include "cli/trace.hpp"

#include <fcntl.h>
#include <fmt/format.h>
#include <infiniband/verbs.h>

#include <deque>

#include "abi/control/explaining.hpp"
#include "abi/control/recording.hpp"
#include "abi/uverbs/opcodes.hpp"
#include "cli/commands.hpp"
#include "cli/timeline.hpp"
#include "diagnose/words.hpp"
#include "fabric/faults/spec.hpp"
#include "transport/burst.hpp"

namespace softhca::cli {
namespace {

using control::TraceBuffer;
using control::TraceEvent;
using TrackKind = Timeline::TrackKind;
using Track = Timeline::Track;

Opcode opcode_in(std::uint8_t code) { return uverbs::opcode_of(code).value_or(Opcode::no_op); }

Track track_of(int pid, std::uint32_t qp, TrackKind otherwise) {
  return {pid, qp != 0 ? TrackKind::qp : otherwise, qp};
}

/// Takes events in the order of time, and finds the posts that each completion belongs to.
class Tracer {
 public:
  explicit Tracer(Instant origin) : origin_(origin.time_since_epoch().count()) {}

  void add(const TraceEvent& event) {
    using Kind = TraceEvent::Kind;
    if (event.kind == Kind::verb) return add_verb(event);
    if (event.kind == Kind::completion) return add_completion(event);
    if (event.kind != Kind::cm_event) return add_post(event);
    timeline.add({{event.pid, TrackKind::verbs},
                  time_of(event.time),
                  0,
                  explain::cm_event_name(event.code),
                  "cm",
                  fmt::format(R"({{"id":{},"status":{}}})", event.value, event.status)});
  }

  void add(const Record& record) {
    const std::string type = record.value("record", "");
    const int pid = record.value("pid", 0);
    const Record qp = record.value("qp", Record());
    Timeline::Slice slice{.track = {pid, TrackKind::messages},
                          .time = time_of(record.value("at", std::uint64_t{0}))};
    Record arguments = record;
    for (const char* name : {"record", "run", "at", "time", "pid", "process", "kind", "frames"}) {
      arguments.erase(name);
    }
    slice.arguments = json_text(arguments);
    if (type == "state") {
      slice.track = {pid, TrackKind::qp, qp};
      slice.name = record.value("from", "") + " -> " + record.value("to", "");
      slice.category = "state";
      change_state(slice.track, record);
    } else if (type == "fault") {
      slice.track = track_of(pid, qp.is_null() ? 0 : qp.get<std::uint32_t>(), TrackKind::messages);
      slice.name = "fault: " + record.value("spec", "");
      slice.category = "fault";
    } else {
      const std::string kind = record.value("kind", "");
      slice.name = record.value("headline", "");
      slice.category = kind == "finding"   ? "finding"
                       : kind == "warning" ? "warning"
                                           : "explanation";
    }
    timeline.add(std::move(slice));
  }

  Timeline timeline;

 private:
  struct Post {
    Timeline::SliceId slice;
    std::uint64_t id;
    std::uint8_t opcode;
    bool signaled;
  };
  using Posts = std::deque<Post>;

  struct Queues {
    Posts sends, receives;
    bool in_order = true;
    /// Of an RC QP: its peer, and the peer's requests that will each complete a receive here.
    std::optional<Track> peer;
    std::deque<Timeline::SliceId> coming;
  };

  [[nodiscard]] std::int64_t time_of(std::uint64_t time) const {
    return static_cast<std::int64_t>(time - origin_);
  }

  void change_state(const Track& track, const Record& change) {
    Queues& queues = queues_[track];
    std::string note = " (" + change.value("type", "") + ", " + change.value("device", "") + ")";
    if (change.value("to", "") == "RESET" || change.value("from", "") == "RESET") queues = {};
    queues.in_order = change.value("type", "") != "SRD";
    if (change.contains("peer_qp") && change.value("type", "") == "RC") {
      queues.peer = {change["peer_pid"], TrackKind::qp, change["peer_qp"]};
    }
    timeline.track_notes[track] = std::move(note);
  }

  void add_verb(const TraceEvent& event) {
    if (event.code > raw(fabric::Verb::poll_cq)) return;
    std::string name(name_of(static_cast<fabric::Verb>(event.code)));
    if (!name.starts_with("rdma_")) name.insert(0, "ibv_");
    Record arguments = Record::object();
    if (event.qp != 0) arguments["qp"] = event.qp;
    if (event.status != 0) arguments["error"] = daemon::error_name(event.status);
    timeline.add({{event.pid, TrackKind::verbs},
                  time_of(event.time),
                  static_cast<std::int64_t>(event.value),
                  event.status != 0 ? name + " failed" : name,
                  "verb",
                  arguments.dump()});
  }

  void add_post(const TraceEvent& event) {
    const bool sends = event.kind == TraceEvent::Kind::send;
    const Track track = track_of(event.pid, event.qp, TrackKind::shared_receives);
    const Timeline::SliceId slice =
        timeline.add({track, time_of(event.time), 0,
                      "post " + (sends ? std::string(explain::operation_name(opcode_in(event.code)))
                                       : "receive"),
                      "post",
                      fmt::format(R"({{"wr_id":"{:#x}","bytes":{}{}}})", event.value, event.length,
                                  sends && !event.signaled ? R"(,"signaled":false)" : "")});
    Queues& queues = queues_[track];
    (sends ? queues.sends : queues.receives)
        .push_back({slice, event.value, event.code, event.signaled});
    if (sends && queues.peer && transport::traits(opcode_in(event.code)).consumes_receive) {
      queues_[*queues.peer].coming.push_back(slice);
    }
  }

  /// In a send queue that completes `in_order`, the requests before it are over too.
  static std::optional<Post> take(Posts& posts, const TraceEvent& completion, bool sends,
                                  bool in_order) {
    const auto found = std::ranges::find_if(posts, [&](const Post& post) {
      return post.id == completion.value && (!sends || post.signaled || completion.status != 0);
    });
    if (found == posts.end()) return std::nullopt;
    const Post post = *found;
    posts.erase(sends && in_order ? posts.begin() : found, found + 1);
    return post;
  }

  /// A failed completion does not say whether it is a receive's, and an extended CQ need not name
  /// the QP. Sets `track` and `received` to what the post shows.
  std::optional<Post> take_post(const TraceEvent& completion, Track& track, bool& received) {
    const bool failed = completion.status != 0;
    for (auto at = queues_.lower_bound({completion.pid, TrackKind::qp, completion.qp});
         at != queues_.end() && at->first.pid == completion.pid &&
         (completion.qp == 0 || at->first.qp == completion.qp);
         ++at) {
      for (const bool sends : {true, false}) {
        if (!failed && sends == received) continue;
        const auto post = take(sends ? at->second.sends : at->second.receives, completion, sends,
                               at->second.in_order);
        if (!post) continue;
        track = at->first;
        received = !sends;
        return post;
      }
    }
    if (!failed && !received) return std::nullopt;
    auto post = take(queues_[{completion.pid, TrackKind::shared_receives}].receives, completion,
                     false, false);
    received = received || post;
    return post;
  }

  void add_completion(const TraceEvent& event) {
    Track track = track_of(event.pid, event.qp, TrackKind::completions);
    bool received = (event.code & IBV_WC_RECV) != 0;
    const std::optional<Post> post = take_post(event, track, received);
    std::string name = received ? "receive"
                       : post   ? std::string(explain::operation_name(opcode_in(post->opcode)))
                                : "request";
    name += event.status == 0
                ? " completed"
                : " failed: " + std::string(explain::name_of(static_cast<Status>(event.status)));
    const Timeline::SliceId slice =
        timeline.add({{track.pid, track.kind, track.qp, true},
                      time_of(event.time),
                      0,
                      name,
                      "completion",
                      fmt::format(R"({{"wr_id":"{:#x}"{}}})", event.value,
                                  received ? fmt::format(R"(,"bytes":{})", event.length) : "")});
    if (post) timeline.add_arrow(post->slice, slice);
    auto& coming = queues_[track].coming;
    if (!received || event.status != 0 || coming.empty()) return;
    timeline.add_arrow(coming.front(), slice);
    coming.pop_front();
  }

  std::uint64_t origin_;
  std::map<Track, Queues> queues_;
};

template <std::size_t Capacity>
void append_written(std::vector<TraceEvent>& all, const control::TraceEvents<Capacity>& from) {
  std::copy_if(from.events.begin(), from.events.begin() + std::min(from.taken.load(), Capacity),
               std::back_inserter(all),
               [](const TraceEvent& event) { return event.kind != TraceEvent::Kind::unwritten; });
}

}  // namespace

Outcome<Trace> Trace::create(const std::string& directory) {
  Trace trace;
  trace.path_ = directory + "/trace-XXXXXX";
  SOFTHCA_LET(file, create_shared(trace.path_));
  // A full disk must be an error now, and not a program's SIGBUS later.
  int error = ::posix_fallocate(file.get(), 0, sizeof(TraceBuffer));
  auto mapping = Mapping::of_file(file.get(), 0, sizeof(TraceBuffer));
  if (error == 0 && !mapping) error = mapping.error().error_number();
  if (error != 0) {
    ::unlink(trace.path_.c_str());
    return cannot("make room for the trace in", directory, error);
  }
  trace.buffer_ = std::move(*mapping);
  // The programs then find the pages in memory.
  std::memset(trace.buffer_.data(), 0, sizeof(TraceBuffer));
  ::setenv(control::trace_variable, trace.path_.c_str(), 1);
  return trace;
}

std::string Trace::finish(const RunRecords& records, Instant origin) const {
  ::unlink(path_.c_str());
  const auto& buffer = *reinterpret_cast<const TraceBuffer*>(buffer_.data());
  std::vector<TraceEvent> events;
  append_written(events, buffer.work);
  append_written(events, buffer.calls);
  std::ranges::stable_sort(events, {}, &TraceEvent::time);
  std::multimap<std::uint64_t, const Record*> told;
  for (const auto* list :
       {&records.events, &records.findings, &records.warnings, &records.explanations}) {
    for (const Record& record : *list) told.emplace(record.value("at", std::uint64_t{0}), &record);
  }

  Tracer tracer(origin);
  auto next = told.begin();
  for (const TraceEvent& event : events) {
    for (; next != told.end() && next->first <= event.time; ++next) tracer.add(*next->second);
    tracer.add(event);
  }
  for (; next != told.end(); ++next) tracer.add(*next->second);
  for (const Record& process : records.processes) {
    tracer.timeline.process_names[process.value("pid", 0)] =
        process.value("process", "") + " on " + process.value("host", "");
  }
  const auto note_limit = [](const auto& part, const char* what) {
    if (!part.overflowed()) return false;
    if (control::variable(control::quiet_variable).empty()) {
      warn(fmt::format("the trace has only the first {} {}", part.events.size(), what));
    }
    return true;
  };
  const bool work_is_cut = note_limit(buffer.work, "posts and completions");
  const bool calls_are_cut = note_limit(buffer.calls, "verbs and CM events");
  return tracer.timeline.json({{"complete", !work_is_cut && !calls_are_cut}});
}

}  // namespace softhca::cli
