// Makes a script from a seed: mostly valid work, with every kind of mistake now and then.
#include "simulation/differential/script.hpp"

#include <algorithm>
#include <random>

namespace softhca::differential {
namespace {

constexpr int steps_per_script = 12;

bool takes_receive(Opcode opcode) {
  return opcode == Opcode::send || opcode == Opcode::send_with_immediate ||
         opcode == Opcode::send_with_invalidate || opcode == Opcode::write_with_immediate ||
         opcode == Opcode::large_send;
}

class Generator {
 public:
  Generator(const Model& model, std::uint64_t seed) : model_(model), random_(seed) {
    script_.seed = seed;
  }

  Script generate() {
    choose_setup();
    script_.steps.emplace_back(connect());
    for (int step = 0; step < steps_per_script; ++step) add_step();
    // Its messages show which receives an SRQ still has.
    script_.steps.emplace_back(Connect{});
    return std::move(script_);
  }

 private:
  // The standard's distributions give other numbers in other libraries.
  std::uint32_t below(std::size_t limit) { return static_cast<std::uint32_t>(random_() % limit); }
  bool percent(std::uint32_t chance) { return below(100) < chance; }
  template <class Value>
  Value one_of(std::initializer_list<Value> values) {
    return values.begin()[below(values.size())];
  }
  bool mistake() { return percent(mistakes_); }

  void choose_setup() {
    const QpType type = script_.type = model_.qp_types[below(model_.qp_types.size())];
    if (is_connected(type)) {
      script_.mtu = percent(10) ? one_of({Mtu::bytes_2048, Mtu::bytes_4096})
                                : one_of({Mtu::bytes_256, Mtu::bytes_512, Mtu::bytes_1024});
    }
    script_.sges = std::min(one_of({1U, 2U, 4U, 16U}), model_.max_sges);
    script_.srq =
        script_.has_two_qps() || ((type == QpType::rc || type == QpType::ud) && percent(50));
    script_.one_cq = percent(50);
    script_.signal_all = percent(20);
    script_.multicast = type == QpType::ud && percent(25);
    if (model_.link_layer == LinkLayer::ethernet) {
      script_.gid_index = script_.multicast ? 1 : below(2);
    } else {
      if (script_.multicast || (type != QpType::smi && percent(50))) script_.gid_index = 0;
      script_.service_level = static_cast<std::uint8_t>(below(8));
    }
    if (model_.only_datagrams) {
      script_.srq = script_.multicast = false;
      script_.gid_index = 0;
    }
    mistakes_ = one_of({1U, 4U, 4U, 8U});
  }

  void add_step() {
    const Side side = below(2);
    const std::uint32_t kind = below(100);
    if (kind < 78) {
      script_.steps.emplace_back(post(side));
      // Otherwise most requests would only be flushed.
      if (percent(85)) script_.steps.emplace_back(connect(true));
    } else if (kind < 80) {
      script_.steps.emplace_back(connect());
    } else if (kind < 85) {
      script_.steps.emplace_back(
          ModifyQp{side, one_of({QpState::error, QpState::error, QpState::reset, QpState::rts})});
    } else if (kind < 90 && is_connected(script_.type)) {
      script_.steps.emplace_back(ModifyQp{.side = side, .access = some_access()});
    } else if (kind < 95) {
      const Access access = percent(25) ? Access::none : some_access() | Access::local_write;
      script_.steps.emplace_back(ChangeMr{side, access, percent(50)});
    } else {
      script_.steps.emplace_back(Arm{side, one_of({Notify::any, Notify::solicited}), 1 + below(3)});
    }
  }

  Access some_access() { return static_cast<Access>(below(16)) & remote_access; }

  Connect connect(bool only_if_broken = false) {
    using enum Connect::Flaw;
    Connect step{.only_if_broken = only_if_broken};
    if (is_connected(script_.type) && percent(12)) {
      step.flaw = one_of({stays_in_init, stays_in_rtr, other_psn, other_mtu});
      // A DC target has no PSN, and ends at RTR.
      if (is_dc(script_.type)) step.flaw = other_mtu;
    }
    mtus_may_differ_ = step.flaw == other_mtu || (only_if_broken && mtus_may_differ_);
    for (Access& access : step.access) access = percent(15) ? some_access() : remote_access;
    // Some wrap round.
    step.psn = percent(30) ? Psn() - below(20) : Psn(below(1U << 24));
    step.retry_count = static_cast<std::uint8_t>(below(2));
    step.rnr_retry_count = static_cast<std::uint8_t>(below(3));
    if (percent(20)) step.initiator_depth = 1;
    if (percent(3)) step.responder_depth = 0;
    step.warm_up = percent(85);
    return step;
  }

  Post post(Side side) {
    Post step{.side = side};
    if (percent(15)) step.timing = one_of({Post::Timing::late_receives, Post::Timing::in_sqd});
    const std::uint32_t count = percent(55) ? 1 : 1 + below(longest_chain);
    bool fence = false;
    for (std::uint32_t slot = 0; slot < count; ++slot) {
      Request& added = step.chain.emplace_back(request(side, slot));
      added.fenced = fence || percent(10);
      // A response that cannot be placed fails its request late. Without a fence, timing would
      // decide whether the peer has executed the next request by then.
      if (fetches(added.opcode) && (mtus_may_differ_ || !surely_writable(added.local)))
        fence = true;
      if (takes_receive(added.opcode) && !mistake()) {
        step.receives.push_back(receive(length_of(added.local)));
      }
    }
    return step;
  }

  [[nodiscard]] bool surely_writable(const SgList& list) const {
    return std::ranges::all_of(list, [&](const Sge& sge) {
      return sge.key == Key::full && sge.offset + sge.length <= script_.mr_size();
    });
  }

  Opcode opcode() {
    using enum Opcode;
    const QpType type = script_.type;
    if (percent(1)) return static_cast<Opcode>(below(raw(flush) + 1));
    if (percent(25) && !model_.optional_opcodes.empty()) {
      const Opcode chosen = model_.optional_opcodes[below(model_.optional_opcodes.size())];
      const bool on_uc = chosen == bind_window || chosen == local_invalidate;
      if (chosen == large_send ? type == QpType::ud
                               : is_reliable(type) || (type == QpType::uc && on_uc)) {
        return chosen;
      }
    }
    if (type == QpType::raw_packet) return send;
    if (type == QpType::srd && percent(50)) return one_of({read, write, write_with_immediate});
    if (!is_connected(type)) return one_of({send, send_with_immediate});
    if (is_reliable(type) && percent(35)) {
      return one_of({read, read, compare_and_swap, fetch_and_add});
    }
    return one_of({send, send_with_immediate, write, write_with_immediate, write_with_immediate});
  }

  std::uint32_t message_length(bool rdma = false) {
    const std::uint32_t mtu = script_.packet_size();
    if (script_.type == QpType::srd && !rdma) {
      return mistake() ? one_of({8928U, 8929U}) : one_of({below(2), below(64), below(mtu)});
    }
    if (is_connected(script_.type) || script_.type == QpType::srd) {
      return one_of({below(2), 1 + below(64), 1 + below(mtu), (1 + below(4)) * mtu + below(3) - 1,
                     below(4 * mtu)});
    }
    const std::uint32_t length =
        mistake() ? one_of({2048U, 2049U, 4096U, 4100U})
                  : one_of({below(2), below(64), 256U, below(mtu), below(2 * mtu)});
    // Like RoCE packets, frames are two bytes over whole words. The player's byte counts need that.
    return script_.type == QpType::raw_packet ? length / 4 * 4 + 2 : length;
  }

  Key bad_key() {
    using enum Key;
    return one_of({deregistered, read_only, local_only, other_pd, unknown, stale_window});
  }

  /// `length` bytes in a slot, with gaps between the SGEs.
  SgList sg_list(std::uint32_t slot, std::uint32_t length, std::uint32_t most_sges) {
    SgList list(percent(50) ? 1 : 1 + below(most_sges));
    std::uint32_t offset = slot * script_.slot_size() + below(64);
    for (Sge& sge : list) {
      sge = {offset, &sge == &list.back() ? length : below(length / 2 + 1)};
      offset += sge.length + below(8);
      length -= sge.length;
    }
    if (percent(30)) std::ranges::reverse(list);
    Sge& odd = list[below(list.size())];
    if (percent(10)) odd.key = Key::changing;
    if (mistake()) {
      if (percent(70)) {
        odd.key = bad_key();
      } else {
        odd.offset = script_.mr_size() - odd.length + 1;
      }
    }
    return list;
  }

  SgList receive(std::uint32_t message) {
    const std::uint32_t needed =
        message + (is_datagram(script_.type) && script_.type != QpType::srd ? grh_bytes : 0);
    std::uint32_t length = percent(25) ? needed : 4 * script_.packet_size() + 64;
    if (needed != 0 && mistake()) length = one_of({needed - 1, below(needed)});
    return sg_list(longest_chain + below(slot_count - longest_chain), length,
                   script_.receive_sges());
  }

  Request request(Side side, std::uint32_t slot) {
    using enum Opcode;
    Request made{.opcode = opcode()};
    made.value = below(1ULL << 32);
    made.compare_matches = percent(50);
    made.misdirected = mistake();
    made.signaled = percent(80);
    made.solicited = percent(30);
    switch (made.opcode) {
      case no_op: break;
      case bind_window: choose_bind(side, made); break;
      case local_invalidate: choose_invalidation(side, made); break;
      case flush: made.remote = remote_range(peer_of(side), slot, message_length()); break;
      case atomic_write: made.remote = remote_word(peer_of(side), slot); break;
      case compare_and_swap:
      case fetch_and_add:
        made.local = sg_list(slot, mistake() ? one_of({4U, 16U}) : 8, 1);
        made.remote = remote_word(peer_of(side), slot);
        break;
      default:
        const bool srd_rdma = script_.type == QpType::srd && made.opcode != send &&
                              made.opcode != send_with_immediate;
        made.local = sg_list(slot, message_length(srd_rdma), srd_rdma ? 1 : script_.sges);
        made.remote = remote_range(peer_of(side), slot, length_of(made.local));
        if (made.local.size() == 1 && made.remote.length == 0 && percent(50)) made.local.clear();
        if (made.opcode == send_with_invalidate) choose_invalidation(peer_of(side), made);
    }
    return made;
  }

  Sge remote_range(Side owner, std::uint32_t slot, std::uint32_t length) {
    Sge range{slot * script_.slot_size() + below(64), length};
    if (percent(15)) range.key = Key::changing;
    for (const Key window : {Key::window_one, Key::window_two}) {
      if (percent(bound(owner, window) ? 40 : 1)) range.key = window;
    }
    if (mistake()) range.key = bad_key();
    if (mistake() && percent(50)) range.offset = script_.mr_size() - length + 1;
    return range;
  }

  Sge remote_word(Side owner, std::uint32_t slot) {
    Sge word = remote_range(owner, slot, 8);
    word.offset = (word.offset + 7) / 8 * 8 + (mistake() ? 4 : 0);
    return word;
  }

  void choose_bind(Side side, Request& bind) {
    if (bound(side, Key::window_two) ? !mistake() : percent(30)) bind.window = WindowType::one;
    bind.remote.length = percent(75) ? script_.mr_size() : one_of({0U, script_.slot_size() / 2});
    if (mistake()) bind.remote.offset = 8;
    if (mistake()) bind.remote.key = one_of({Key::read_only, Key::local_only, Key::other_pd});
    if (percent(20)) bind.window_access = some_access();
    if (percent(bind.window == WindowType::two ? 25 : 2)) {
      bind.window_access = bind.window_access | Access::zero_based;
    }
    bound(side, bind.window == WindowType::one ? Key::window_one : Key::window_two) = true;
  }

  /// If the window is not bound, this mostly becomes a request that makes more sense.
  void choose_invalidation(Side owner, Request& request) {
    if (!bound(owner, Key::window_two) && percent(85)) {
      const bool local = request.opcode == Opcode::local_invalidate;
      request.opcode = local ? Opcode::bind_window : Opcode::send;
      if (local) choose_bind(owner, request);
      return;
    }
    request.remote.key =
        mistake() ? one_of({Key::window_one, Key::stale_window, Key::unknown}) : Key::window_two;
    bound(owner, Key::window_two) = false;
  }

  /// A guess, which only steers the odds: a bind may have failed.
  bool& bound(Side side, Key window) { return bound_[side][window == Key::window_two ? 1 : 0]; }

  const Model& model_;
  std::mt19937_64 random_;
  Script script_;
  /// The chance of each mistake, in percent.
  std::uint32_t mistakes_ = 0;
  bool mtus_may_differ_ = false;
  std::array<std::array<bool, 2>, 2> bound_{};
};

}  // namespace

bool Model::has(Opcode opcode) const {
  return opcode <= (only_datagrams ? Opcode::read : Opcode::fetch_and_add) ||
         std::ranges::count(optional_opcodes, opcode) != 0;
}

Script make_script(const Model& model, std::uint64_t seed) {
  return Generator(model, seed).generate();
}

std::uint32_t length_of(const SgList& list) {
  std::uint32_t length = 0;
  for (const Sge& sge : list) length += sge.length;
  return length;
}

bool fetches(Opcode opcode) {
  return opcode == Opcode::read || opcode == Opcode::compare_and_swap ||
         opcode == Opcode::fetch_and_add;
}

}  // namespace softhca::differential
