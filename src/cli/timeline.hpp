// Slices on tracks and arrows between them, and their form in Chrome's JSON trace format.
#pragma once

#include <map>

#include "cli/run_log.hpp"

namespace softhca::cli {

class Timeline {
 public:
  /// A process's tracks appear in this order.
  enum class TrackKind : std::uint8_t { messages, verbs, shared_receives, completions, qp };
  struct Track {
    int pid = 0;
    TrackKind kind{};
    std::uint32_t qp = 0;
    /// A QP has a second track for them, so that its arrows can be seen.
    bool of_completions = false;

    auto operator<=>(const Track&) const = default;
  };
  struct Slice {
    Track track;
    /// Nanoseconds. What has no length gets enough to be seen.
    std::int64_t time = 0, length = 0;
    std::string name;
    const char* category = "";
    /// A JSON object.
    std::string arguments;
  };
  using SliceId = std::size_t;

  /// In the order of time.
  SliceId add(Slice slice);
  void add_arrow(SliceId from, SliceId to) { arrows_.emplace_back(from, to); }

  std::map<int, std::string> process_names;
  /// What follows the QP's number in its track's name.
  std::map<Track, std::string> track_notes;

  [[nodiscard]] std::string json(const Record& metadata);

 private:
  /// Viewers need the slices of a track to nest, so none may reach into the next.
  void make_room();
  [[nodiscard]] std::string name_of(const Track& track) const;

  std::vector<Slice> slices_;
  std::vector<std::pair<SliceId, SliceId>> arrows_;
};

}  // namespace softhca::cli
