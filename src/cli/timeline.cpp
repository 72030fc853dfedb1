#include "cli/timeline.hpp"

#include <fmt/format.h>

namespace softhca::cli {
namespace {

constexpr std::int64_t shortest_slice = 4;
/// Of an event without a length, unless the next comes sooner. Its name has to be readable.
constexpr std::int64_t usual_slice = 100'000;

std::string microseconds(std::int64_t nanoseconds) {
  return fmt::format("{}.{:03}", nanoseconds / 1000, nanoseconds % 1000);
}

}  // namespace

Timeline::SliceId Timeline::add(Slice slice) {
  slices_.push_back(std::move(slice));
  return slices_.size() - 1;
}

void Timeline::make_room() {
  std::map<Track, Slice*> latest;
  for (Slice& slice : slices_) {
    slice.time = std::max<std::int64_t>(slice.time, 0);
    slice.length = std::max(slice.length != 0 ? slice.length : usual_slice, shortest_slice);
    Slice* before = std::exchange(latest[slice.track], &slice);
    if (before == nullptr) continue;
    // The requests of one post, and the completions of one poll, have one time.
    slice.time = std::max(slice.time, before->time + shortest_slice);
    before->length = std::min(before->length, slice.time - before->time - 1);
  }
  // Viewers start an arrow at its slice's end.
  for (const auto& [from, to] : arrows_) {
    const std::int64_t gap = slices_[to].time - slices_[from].time;
    slices_[from].length =
        std::min(slices_[from].length, std::max(gap * 3 / 4, shortest_slice - 1));
  }
}

std::string Timeline::name_of(const Track& track) const {
  constexpr std::array names{"findings, explanations, faults", "verbs, CM events", "SRQs",
                             "completions of unknown QPs"};
  if (track.kind != TrackKind::qp) return names.at(raw(track.kind));
  if (track.of_completions) return fmt::format("QP {:#x} completions", track.qp);
  const auto note = track_notes.find(track);
  return fmt::format("QP {:#x}{}", track.qp, note != track_notes.end() ? note->second : "");
}

std::string Timeline::json(const Record& metadata) {
  make_room();
  std::string text =
      R"({"displayTimeUnit":"ns","otherData":)" + json_text(metadata) + ",\"traceEvents\":[";
  const char* separator = "\n";
  const auto add_event = [&](const std::string& fields) {
    text.append(std::exchange(separator, ",\n")).append("{").append(fields).append("}");
  };
  std::map<Track, std::size_t> threads;
  for (const Slice& slice : slices_) threads[slice.track];
  for (const auto& [pid, name] : process_names) {
    add_event(fmt::format(R"("ph":"M","name":"process_name","pid":{},"args":{{"name":{}}})", pid,
                          json_text(name)));
  }
  for (std::size_t count = 0; auto& [track, thread] : threads) {
    thread = ++count;
    const std::string start = fmt::format(R"("ph":"M","pid":{},"tid":{},)", track.pid, thread);
    add_event(start + fmt::format(R"("name":"thread_name","args":{{"name":{}}})",
                                  json_text(name_of(track))));
    add_event(start +
              fmt::format(R"("name":"thread_sort_index","args":{{"sort_index":{}}})", thread));
  }
  const auto place = [&](const Slice& slice, std::int64_t offset) {
    return fmt::format(R"("pid":{},"tid":{},"ts":{})", slice.track.pid, threads[slice.track],
                       microseconds(slice.time + offset));
  };
  for (const Slice& slice : slices_) {
    add_event(fmt::format(R"("ph":"X","cat":"{}","name":{},{},"dur":{},"args":{})", slice.category,
                          json_text(slice.name), place(slice, 0), microseconds(slice.length),
                          slice.arguments));
  }
  for (std::size_t id = 0; const auto& [from, to] : arrows_) {
    // Just inside the slices, so that rounding cannot tie them to others.
    const std::string arrow = fmt::format(R"("cat":"work","name":"completes","id":{},)", ++id);
    add_event(R"("ph":"s",)" + arrow + place(slices_[from], 1));
    add_event(R"("ph":"f","bp":"e",)" + arrow + place(slices_[to], 2));
  }
  return text.append("\n]}\n");
}

}  // namespace softhca::cli
