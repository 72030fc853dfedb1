// Standard output as a screen that is redrawn, or as a stream of frames where it is no terminal.
#pragma once

#include <termios.h>

#include <optional>
#include <string>
#include <vector>

#include "base/complaint.hpp"
#include "base/system.hpp"

namespace softhca::cli {

struct TerminalSize {
  std::size_t rows, columns;
};
/// Nothing unless standard output is a terminal.
std::optional<TerminalSize> terminal_size();

class Screen {
 public:
  enum class Style : std::uint8_t { plain, heading, warning, bad };
  /// In ASCII.
  struct Line {
    std::string text;
    Style style = Style::plain;
  };

  /// Takes the terminal over, if asked to and there is one, until it is destroyed.
  explicit Screen(bool live);
  Screen(const Screen&) = delete;
  Screen& operator=(const Screen&) = delete;
  ~Screen() { leave(); }

  [[nodiscard]] bool is_live() const { return live_; }
  [[nodiscard]] std::size_t height() const;
  Outcome<> show(const std::vector<Line>& lines);
  /// False if the user has had enough. It returns early if the screen needs drawing.
  bool wait(Duration time);

 private:
  void enter();
  void leave();

  bool live_;
  bool colours_;
  bool has_shown_ = false;
  UniqueFd signals_;
  std::optional<termios> keyboard_;
};

}  // namespace softhca::cli
