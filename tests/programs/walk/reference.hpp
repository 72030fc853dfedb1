// A plain model of the verbs: what each call must answer, and what must follow from it.
#pragma once

#include <algorithm>
#include <cstring>
#include <deque>
#include <list>
#include <map>
#include <set>

#include "programs/support/queue_pair.hpp"

namespace programs::walk {

enum class Kind { pd, xrcd, channel, cq, region, window, srq, xrc_srq, qp, other_qp, flow, count };

struct Receive {
  std::uint64_t id;
  ibv_sge segment;
};

/// One struct for all kinds, each of which uses a part of it.
struct Object {
  Kind kind;
  void* handle = nullptr;
  /// What it keeps from being destroyed.
  Object *pd = nullptr, *xrcd = nullptr, *channel = nullptr, *send_cq = nullptr,
         *receive_cq = nullptr, *srq = nullptr, *region = nullptr, *qp = nullptr;

  // Regions and windows. The access is also a QP's.
  std::uint32_t lkey = 0, rkey = 0;
  std::uint64_t address = 0, length = 0;
  unsigned access = 0;

  // QPs and SRQs.
  std::deque<Receive> receives;
  std::uint32_t limit = 0;
  ibv_qp_type type{};
  ibv_qp_state state = IBV_QPS_RESET;
  /// The last of RESET, INIT and RTS that ibv_modify_qp gave it.
  ibv_qp_state stage = IBV_QPS_RESET;
  std::uint32_t number = 0, peer = 0, qkey = 0, send_psn = 0, receive_psn = 0;
  bool established = false;
  std::set<int> groups;

  template <class Handle>
  Handle* as() const {
    return static_cast<Handle*>(handle);
  }
};

struct Completion {
  const Object* cq;
  ibv_wc_status status;
  std::uint32_t qp;
  /// Of a successful receive.
  std::optional<std::uint32_t> length;
};

struct Masks {
  int required = 0, optional = 0;
};

/// Nothing, if there is no such transition.
std::optional<Masks> masks_of(ibv_qp_type type, ibv_qp_state from, ibv_qp_state to);

class Reference {
 public:
  explicit Reference(Bytes real) : memory(real.begin(), real.end()), base_(real.data()) {}

  bool in_use(const Object& object) const;
  Object* find_qp(std::uint32_t number);

  void enter(Object& qp, ibv_qp_state state);
  void post_receive(Object& queue, const Receive& receive);
  void bind(Object& qp, std::uint64_t id, Object& window, Object& region, unsigned access);
  /// One packet with one segment. The Q_Key is a datagram's.
  void post_send(Object& qp, const Request& request, std::uint32_t to, std::uint32_t qkey);

  std::list<Object> objects;
  std::vector<std::uint8_t> memory;
  /// What the last call has caused: completions by their request, and events with their object.
  std::map<std::uint64_t, Completion> completions;
  std::multiset<std::pair<ibv_event_type, void*>> events;

 private:
  std::uint8_t* at(std::uint64_t address);
  bool allows(const Object* pd, const ibv_sge& range, unsigned access) const;
  void complete_send(Object& qp, std::uint64_t id, ibv_wc_status status);
  ibv_wc_status respond(Object& qp, const Request& request);
  ibv_wc_status deliver(Object& qp, const ibv_sge& source);

  const std::uint8_t* base_;
};

}  // namespace programs::walk
