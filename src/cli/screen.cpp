#include "cli/screen.hpp"

#include <poll.h>
#include <sys/ioctl.h>
#include <sys/signalfd.h>

#include <csignal>
#include <cstdlib>

#include "cli/inspection.hpp"

namespace softhca::cli {
namespace {

bool takes_escapes() { return terminal_size() && control::variable("TERM") != "dumb"; }

std::string_view escape_for(Screen::Style style) {
  switch (style) {
    case Screen::Style::heading: return "\x1b[7m";
    case Screen::Style::warning: return "\x1b[33m";
    case Screen::Style::bad: return "\x1b[31m";
    default: return "";
  }
}

}  // namespace

std::optional<TerminalSize> terminal_size() {
  winsize size{};
  if (::ioctl(STDOUT_FILENO, TIOCGWINSZ, &size) != 0) return std::nullopt;
  if (size.ws_row == 0 || size.ws_col == 0) return TerminalSize{24, 80};
  return TerminalSize{size.ws_row, size.ws_col};
}

Screen::Screen(bool live)
    : live_(live && takes_escapes()),
      colours_(takes_escapes() && control::variable("NO_COLOR").empty()) {
  if (!live_) return;
  sigset_t handled;
  ::sigemptyset(&handled);
  for (const int number : {SIGINT, SIGTERM, SIGHUP, SIGQUIT, SIGTSTP, SIGWINCH}) {
    ::sigaddset(&handled, number);
  }
  ::sigprocmask(SIG_BLOCK, &handled, nullptr);
  signals_ = UniqueFd(::signalfd(-1, &handled, SFD_CLOEXEC));
  enter();
}

/// The alternate screen, without a cursor; keys come at once, and are not echoed.
void Screen::enter() {
  if (termios mode{}; ::tcgetattr(STDIN_FILENO, &mode) == 0) {
    keyboard_ = mode;
    mode.c_lflag &= ~tcflag_t{ICANON | ECHO};
    ::tcsetattr(STDIN_FILENO, TCSANOW, &mode);
  }
  static_cast<void>(print("\x1b[?1049h\x1b[?25l"));
}

void Screen::leave() {
  if (!live_) return;
  static_cast<void>(print("\x1b[?25h\x1b[?1049l"));
  if (keyboard_) ::tcsetattr(STDIN_FILENO, TCSANOW, &*keyboard_);
}

std::size_t Screen::height() const {
  return live_ ? terminal_size().value_or(TerminalSize{}).rows : INT32_MAX;
}

Outcome<> Screen::show(const std::vector<Line>& lines) {
  const TerminalSize size = terminal_size().value_or(TerminalSize{});
  std::string text = live_ ? "\x1b[H" : std::exchange(has_shown_, true) ? "\n" : "";
  const std::size_t count = std::min(lines.size(), height());
  for (std::size_t at = 0; at < count; ++at) {
    const std::string_view style = colours_ ? escape_for(lines[at].style) : "";
    // Erasing after a full line would take its last character, and a last newline would scroll.
    text.append(live_ ? "\x1b[K" : "").append(style);
    text.append(lines[at].text, 0, live_ ? size.columns : std::string::npos);
    text.append(style.empty() ? "" : "\x1b[m").append(at + 1 < height() ? "\n" : "");
  }
  return print(live_ && count < height() ? text + "\x1b[J" : text);
}

bool Screen::wait(Duration time) {
  const Instant end = monotonic_now() + time;
  for (Instant now = monotonic_now(); now < end; now = monotonic_now()) {
    std::array<pollfd, 2> watched{
        {{signals_.get(), POLLIN}, {keyboard_ ? STDIN_FILENO : -1, POLLIN}}};
    const auto left = std::chrono::ceil<std::chrono::milliseconds>(end - now);
    ::poll(watched.data(), watched.size(), static_cast<int>(left.count()));
    if (signalfd_siginfo signal{};
        watched[0].revents != 0 && ::read(signals_.get(), &signal, sizeof signal) > 0) {
      if (signal.ssi_signo != SIGTSTP) return signal.ssi_signo == SIGWINCH;
      leave();
      ::raise(SIGSTOP);
      enter();
      return true;
    }
    if (char key = 0;
        watched[1].revents != 0 && (::read(STDIN_FILENO, &key, 1) != 1 || key == 'q')) {
      return false;
    }
  }
  return true;
}

}  // namespace softhca::cli
