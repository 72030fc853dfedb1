// Which keys each kind of fault takes, and where in a spec a mistake lies.
#include <algorithm>

#include "base/host_names.hpp"
#include "base/text.hpp"
#include "fabric/faults/words.hpp"

namespace softhca {
namespace fabric {
namespace {

using namespace std::chrono_literals;

constexpr std::chrono::seconds longest_delay = 60s;
constexpr std::chrono::seconds longest_wait = 24h;
constexpr Duration shortest_flap = 1ms;
constexpr Duration usual_reordering = 100us;
constexpr std::uint64_t most_occasions = 1'000'000'000'000;
constexpr std::uint32_t largest_number = 0xffffff;

enum class Key : std::uint8_t {
  device,
  port,
  peer,
  qp,
  cq,
  type,
  opcode,
  nth,
  count,
  chance,
  after,
  lasts,
  error,
  jitter,
  by,
  host,
  process,
};

constexpr std::array<std::string_view, 17> key_names{
    "device", "port",  "peer", "qp",    "cq",     "type", "opcode", "nth",    "count",
    "chance", "after", "for",  "errno", "jitter", "by",   "host",   "process"};
constexpr std::array<std::string_view, 10> opcode_names{
    "send",          "write",           "read", "atomic", "flush",
    "read-response", "atomic-response", "ack",  "nak",    "recv"};
constexpr std::array<std::string_view, 7> type_names{"rc", "uc", "ud", "xrc", "raw", "mad", "srd"};

constexpr unsigned set_of(auto... members) { return (0U | ... | (1U << raw(members))); }

constexpr unsigned request_opcodes = bit_for(OpcodeClass::read_response) - 1U;
constexpr unsigned packet_opcodes = bit_for(OpcodeClass::recv) - 1U;
constexpr unsigned program_types = ~unsigned{bit_for(TrafficClass::mad)};

struct Form {
  /// A value that it could have. Empty if it takes none.
  std::string_view example;
  unsigned keys;
};

constexpr Form form_of(FaultKind kind) {
  using enum Key;
  constexpr unsigned where = set_of(host, device, port, after);
  constexpr unsigned requests = where | set_of(process, qp, type, opcode, nth);
  constexpr unsigned packets = requests | set_of(peer, count, lasts);
  switch (kind) {
    case FaultKind::drop:
    case FaultKind::duplicate:
    case FaultKind::corrupt: return {"2%", packets};
    case FaultKind::reorder: return {"2%", packets | set_of(by)};
    case FaultKind::delay: return {"1ms", packets | set_of(chance, jitter)};
    case FaultKind::rate: return {"1Gbit", packets};
    case FaultKind::partition: return {"", where | set_of(peer, lasts)};
    case FaultKind::fail:
      return {"reg_mr",
              set_of(host, device, process, qp, opcode, nth, count, chance, after, lasts, error)};
    case FaultKind::status: return {"REM_ACCESS_ERR", requests | set_of(count, chance, lasts)};
    case FaultKind::qp_error: return {"", requests | set_of(count)};
    case FaultKind::cq_overrun: return {"", requests | set_of(count, cq)};
    case FaultKind::down: return {"", requests | set_of(lasts)};
    case FaultKind::flap: return {"1s", where | set_of(count, lasts)};
    case FaultKind::fatal: return {"", requests};
  }
  return {};
}

std::vector<std::string_view> names_in(unsigned set, std::span<const std::string_view> names) {
  std::vector<std::string_view> chosen;
  for (std::size_t i = 0; i < names.size(); ++i) {
    if ((set >> i & 1) != 0) chosen.push_back(names[i]);
  }
  return chosen;
}

/// NAME or NAME=VALUE.
struct Term {
  explicit Term(std::string_view text)
      : name(trimmed(text.substr(0, text.find('=')))),
        has_value(text.find('=') != text.npos),
        value(trimmed(text.substr(has_value ? text.find('=') + 1 : text.size()))) {}

  std::string_view name;
  bool has_value;
  std::string_view value;
};

class Parser {
 public:
  Parser(std::string_view text, std::span<const DeviceName> devices)
      : text_(text), devices_(devices) {}

  tl::expected<FaultSpec, FaultError> parse() {
    const Outcome<> parsed = parse_terms();
    if (parsed) return spec_;
    return tl::unexpected(
        FaultError{static_cast<std::size_t>(at_.data() - text_.data()), parsed.error().text});
  }

 private:
  /// Whatever goes wrong next is about this part of the text.
  std::string_view at(std::string_view part) { return at_ = part; }
  [[nodiscard]] bool has(Key key) const { return given_[raw(key)].has_value(); }
  std::string_view value_of(Key key) { return at(given_[raw(key)]->value); }
  [[nodiscard]] std::string kind_name() const {
    return in_quotes(fault_kind_names[raw(spec_.kind)]);
  }

  template <class Field, class Value>
  static Outcome<> set(Field& field, const Outcome<Value>& value) {
    SOFTHCA_TRY(value);
    field = static_cast<Field>(*value);
    return {};
  }

  Outcome<> parse_terms() {
    if (text_.size() > max_fault_text) {
      at(text_.substr(max_fault_text));
      return complain("a fault has at most " + std::to_string(max_fault_text) + " characters");
    }
    const std::vector<std::string_view> terms = split(text_, ',');
    SOFTHCA_TRY(parse_kind(Term(terms.front())));
    for (const std::string_view term : std::span(terms).subspan(1)) SOFTHCA_TRY(note(Term(term)));
    if (has(Key::host)) SOFTHCA_TRY(parse_host(value_of(Key::host), spec_.place));
    // In the keys' own order, so that the device is known before its port.
    for (std::size_t key = 0; key < given_.size(); ++key) {
      if (given_[key]) SOFTHCA_TRY(parse_value(Key(key), value_of(Key(key))));
    }
    return check_whole();
  }

  Outcome<> parse_kind(const Term& term) {
    const auto index = find_word(at(term.name), fault_kind_names);
    if (!index) return refuse(unknown("fault", term.name, fault_kind_names));
    spec_.kind = static_cast<FaultKind>(*index);
    const std::string_view example = form_of(spec_.kind).example;
    const std::string_view value = at(term.value);
    if (example.empty()) {
      return term.has_value ? complain(kind_name() + " takes no value") : Outcome<>{};
    }
    if (spec_.kind == FaultKind::reorder) spec_.time = usual_reordering;
    if (spec_.kind <= FaultKind::corrupt) {
      return term.has_value ? set(spec_.chance, parse_percentage(value)) : Outcome<>{};
    }
    if (!term.has_value) {
      return complain(kind_name() + " needs a value, as in " + std::string(term.name) + "=" +
                      std::string(example));
    }
    switch (spec_.kind) {
      case FaultKind::delay: return set(spec_.time, parse_time(value, longest_delay));
      case FaultKind::rate: return set(spec_.bits_per_second, parse_rate(value));
      case FaultKind::status: return set(spec_.status, parse_status(value));
      case FaultKind::fail: spec_.error = ENOMEM; return set(spec_.verb, parse_verb(value));
      default:
        SOFTHCA_TRY(set(spec_.time, parse_time(value, longest_wait)));
        return spec_.time < shortest_flap ? complain("a flap takes at least 1ms") : Outcome<>{};
    }
  }

  Outcome<> note(const Term& term) {
    const unsigned keys = form_of(spec_.kind).keys;
    const auto key = find_word(at(term.name), key_names);
    if (find_word(term.name, fault_kind_names)) {
      return complain(in_quotes(term.name) + " is another fault; give each a spec of its own");
    }
    if (!key) return refuse(unknown("key", term.name, names_in(keys, key_names)));
    if ((keys >> *key & 1) == 0) {
      return complain(kind_name() + " does not take " + in_quotes(term.name) +
                      "; the choices are " + list_of(names_in(keys, key_names)));
    }
    if (given_[*key]) return complain(in_quotes(term.name) + " is given twice");
    at(term.value);
    if (term.value.empty()) return complain(in_quotes(term.name) + " needs a value");
    given_[*key] = term;
    return {};
  }

  Outcome<> parse_value(Key key, std::string_view value) {
    const auto number = [&](std::uint64_t least, std::uint64_t most) {
      return parse_number(in_quotes(key_names[raw(key)]), value, least, most);
    };
    const bool of_packets = affects_packets(spec_.kind);
    const unsigned of_receives = spec_.kind == FaultKind::status ? bit_for(OpcodeClass::recv) : 0;
    switch (key) {
      case Key::host: return {};
      case Key::process: return parse_process(value);
      case Key::device: return parse_place(value, false, spec_.place);
      case Key::peer: return parse_place(value, true, spec_.peer);
      case Key::port:
        if (spec_.place.port != 0) return complain("the port is given twice");
        return parse_port(value, spec_.place);
      case Key::qp: return set(spec_.qp.emplace(), number(0, largest_number));
      case Key::cq: return set(spec_.cq.emplace(), number(0, largest_number));
      case Key::type:
        return parse_set("type", value, type_names, of_packets ? ~0U : program_types, spec_.types);
      case Key::opcode:
        if (spec_.kind == FaultKind::fail) return set(spec_.command, number(1, UINT16_MAX));
        return parse_set("opcode", value, opcode_names,
                         of_packets ? packet_opcodes : request_opcodes | of_receives,
                         spec_.opcodes);
      case Key::nth: return set(spec_.nth, number(1, most_occasions));
      case Key::count:
        if (value == "all" || set(spec_.count, number(1, most_occasions))) return {};
        return complain("'count' takes 'all' or a number from 1 to " +
                        std::to_string(most_occasions) + ", not " + in_quotes(value));
      case Key::chance: return set(spec_.chance, parse_percentage(value));
      case Key::after: return set(spec_.after, parse_time(value, longest_wait));
      case Key::lasts: return set(spec_.lasts, parse_time(value, longest_wait));
      case Key::error: return set(spec_.error, parse_errno(value));
      case Key::jitter: return set(spec_.jitter, parse_time(value, longest_delay));
      case Key::by: return set(spec_.time, parse_time(value, longest_delay));
    }
    return {};
  }

  /// An id, or a program's name or path.
  Outcome<> parse_process(std::string_view text) {
    if (text.find_first_not_of("0123456789") == text.npos) {
      return set(spec_.pid, parse_number("a process's id", text, 1, INT32_MAX));
    }
    const std::string_view name = text.substr(text.rfind('/') + 1);
    if (name.empty() || printable(text) != text)
      return complain(in_quotes(text) + " is no program's name");
    name.copy(spec_.process_name.data(), spec_.process_name.size() - 1);
    return {};
  }

  [[nodiscard]] std::vector<std::string_view> host_names() const {
    std::vector<std::string_view> names;
    for (const DeviceName& device : devices_) names.push_back(host_of_device(device.name));
    names.erase(std::unique(names.begin(), names.end()), names.end());
    std::erase(names, "");
    return names;
  }

  Outcome<> parse_host(std::string_view text, Place& place) const {
    if (devices_.empty()) return {};
    const std::vector<std::string_view> names = host_names();
    if (names.empty()) return complain("this fabric has no hosts; 'run --hosts N' makes some");
    const auto index = find_word(text, names);
    if (!index) return refuse(unknown("host", text, names));
    const auto on_host = [&](const DeviceName& device) {
      return host_of_device(device.name) == names[*index];
    };
    place.adapter =
        static_cast<std::int16_t>(std::ranges::find_if(devices_, on_host) - devices_.begin());
    place.host_adapters = static_cast<std::uint16_t>(std::ranges::count_if(devices_, on_host));
    return {};
  }

  /// DEVICE or DEVICE:PORT, on the host that `place` is if it is one. A peer may be a HOST.
  Outcome<> parse_place(std::string_view text, bool may_be_network, Place& place) {
    if (may_be_network && text == "network") {
      place.adapter = Place::network;
      return {};
    }
    const std::string_view name = text.substr(0, text.find(':'));
    const bool has_hosts = !host_names().empty();
    if (may_be_network && has_hosts && host_of_device(name).empty()) {
      SOFTHCA_TRY(parse_host(name, place));
    } else {
      const auto choices =
          place.is_host() ? devices_.subspan(place.adapter, place.host_adapters) : devices_;
      const bool short_names = place.is_host() && host_of_device(name).empty();
      std::vector<std::string_view> names;
      for (const DeviceName& device : choices) {
        names.push_back(short_names ? name_on_host(device.name) : std::string_view(device.name));
      }
      const auto found = std::ranges::find(names, name);
      if (found == names.end() && !devices_.empty()) {
        if (has_hosts && !place.is_host() && host_of_device(name).empty()) {
          return complain("say which host's device is meant, with 'host'");
        }
        if (may_be_network && !has_hosts) names.emplace_back("network");
        return refuse(unknown("device", name, names));
      }
      place = {
          static_cast<std::int16_t>(choices.data() - devices_.data() + (found - names.begin()))};
    }
    if (name == text) return {};
    const std::string_view port = at(text.substr(name.size() + 1));
    if (spec_.kind == FaultKind::fail) return complain(kind_name() + " takes no port");
    return parse_port(port, place);
  }

  Outcome<> parse_port(std::string_view text, Place& place) const {
    if (devices_.empty()) return set(place.port, parse_number("a port", text, 1, UINT8_MAX));
    if (place.adapter != Place::anywhere && !place.is_host()) {
      const DeviceName& device = devices_[place.adapter];
      return set(place.port, parse_number("a port of " + device.name, text, 1, device.ports));
    }
    PortNumber most = 1;
    for (const DeviceName& device : devices_) most = std::max(most, device.ports);
    return set(place.port, parse_number("'port'", text, 1, most));
  }

  /// Names with '+' between.
  Outcome<> parse_set(std::string_view what, std::string_view text,
                      std::span<const std::string_view> names, unsigned allowed,
                      std::uint16_t& members) {
    for (const std::string_view part : split(text, '+')) {
      const std::string_view word = trimmed(part);
      const auto index = find_word(at(word), names);
      if (!index || (allowed >> *index & 1) == 0) {
        return refuse(unknown(what, word, names_in(allowed, names)));
      }
      members |= static_cast<std::uint16_t>(1U << *index);
    }
    return {};
  }

  Outcome<> refuse_key(Key key, const std::string& why) {
    return complain(in_quotes(at(given_[raw(key)]->name)) + " " + why);
  }

  Outcome<> check_whole() {
    const bool on_qps = spec_.kind == FaultKind::qp_error || spec_.kind == FaultKind::cq_overrun;
    if (affects_objects(spec_.kind) && spec_.kind != FaultKind::flap && !has(Key::nth)) {
      for (const Key key : {Key::opcode, Key::count, Key::qp, Key::type, Key::process}) {
        if (has(key) && !(on_qps && key != Key::opcode && key != Key::count)) {
          return refuse_key(key, "is about the request that sets the fault off, and needs 'nth'");
        }
      }
    }
    if (has(Key::cq) && (has(Key::nth) || has(Key::qp) || has(Key::type) || has(Key::process) ||
                         spec_.place.port != 0)) {
      return refuse_key(Key::cq, "goes with 'device' and 'after' only");
    }
    if (spec_.kind == FaultKind::partition && spec_.peer.is_host() && spec_.peer == spec_.place) {
      return refuse_key(Key::peer, "names the same host");
    }
    if (spec_.kind == FaultKind::fail) SOFTHCA_TRY(check_verb());
    if (spec_.jitter > spec_.time) return refuse_key(Key::jitter, "cannot exceed the delay");
    if (has(Key::nth) && !has(Key::count) && spec_.chance == FaultSpec::certain &&
        spec_.kind != FaultKind::rate) {
      spec_.count = 1;
    }
    return {};
  }

  /// A filter that could never match is a mistake.
  Outcome<> check_verb() {
    using enum Verb;
    constexpr std::array on_a_qp{any,        modify_qp, attach_mcast, create_flow, query_qp,
                                 destroy_qp, post_send, detach_mcast, post_recv};
    const std::string name(name_of(spec_.verb));
    if (has(Key::qp) && std::ranges::count(on_a_qp, spec_.verb) == 0) {
      return refuse_key(Key::qp, "cannot match, since " + name + " is no call on a QP");
    }
    if (has(Key::opcode) && spec_.verb != devx) {
      return refuse_key(Key::opcode, "cannot match, since " + name + " is no DEVX command");
    }
    // The firmware's own refusal.
    if (spec_.verb == devx && !has(Key::error)) spec_.error = EREMOTEIO;
    if (has(Key::device) && name.starts_with("rdma_")) {
      return refuse_key(Key::device, "cannot match, since " + name + " names no device");
    }
    return {};
  }

  std::string_view text_;
  std::span<const DeviceName> devices_;
  std::string_view at_;
  std::array<std::optional<Term>, key_names.size()> given_;
  FaultSpec spec_;
};

}  // namespace

std::string_view name_of(OpcodeClass opcode) {
  return raw(opcode) < opcode_names.size() ? opcode_names[raw(opcode)] : "";
}

tl::expected<FaultSpec, FaultError> parse_fault(std::string_view text,
                                                std::span<const DeviceName> devices) {
  return Parser(text, devices).parse();
}

}  // namespace fabric

std::string describe(const FaultError& error, std::string_view spec) {
  return "bad fault " + in_quotes(spec.substr(0, fabric::max_fault_text)) + ", at column " +
         std::to_string(error.position + 1) + ": " + error.message;
}

}  // namespace softhca
