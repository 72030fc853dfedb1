// The walk's choices, and its calls that make, change and destroy objects.
#include <fcntl.h>

#include "programs/support/features.hpp"
#include "programs/walk/walk.hpp"

namespace programs::walk {
namespace {

/// libmlx5 would first clear half a gigabyte for a count that is only just too large.
int too_many_cqes(const Device& device) {
  return is_model(device, "mlx5") ? 1 << 25 : device.limits.max_cqe + 1;
}

constexpr std::size_t pages = 8;
constexpr int cq_entries = 255;

template <class Handle>
Handle* handle_of(const Object* object) {
  return object != nullptr ? object->as<Handle>() : nullptr;
}

bool is_valid(unsigned access) {
  return (access & IBV_ACCESS_LOCAL_WRITE) != 0 ||
         (access & (IBV_ACCESS_REMOTE_WRITE | IBV_ACCESS_REMOTE_ATOMIC)) == 0;
}

int release(const Object& object) {
  switch (object.kind) {
    case Kind::pd: return ibv_dealloc_pd(object.as<ibv_pd>());
    case Kind::xrcd: return ibv_close_xrcd(object.as<ibv_xrcd>());
    case Kind::channel: return ibv_destroy_comp_channel(object.as<ibv_comp_channel>());
    case Kind::cq: return ibv_destroy_cq(object.as<ibv_cq>());
    case Kind::region: return ibv_dereg_mr(object.as<ibv_mr>());
    case Kind::window: return ibv_dealloc_mw(object.as<ibv_mw>());
    case Kind::srq:
    case Kind::xrc_srq: return ibv_destroy_srq(object.as<ibv_srq>());
    case Kind::flow: return ibv_destroy_flow(object.as<ibv_flow>());
    default: return ibv_destroy_qp(object.as<ibv_qp>());
  }
}

ibv_gid group_of(int number) { return {.raw = {0xff, 0x0e, 1, static_cast<std::uint8_t>(number)}}; }

}  // namespace

Walk::Walk(const Port& port, unsigned seed) : random_(seed), device_(port), memory_(pages * page) {
  fill(memory_.bytes(), seed);
  model_.emplace(memory_.bytes());
  for (const ibv_qp_type type : {IBV_QPT_RC, IBV_QPT_RC, IBV_QPT_UC, IBV_QPT_UD}) {
    if (device_.offers(type)) types_.push_back(type);
  }
}

Walk::~Walk() {
  for (Object& qp : model_->objects) {
    for (const int number : std::exchange(qp.groups, {})) {
      const ibv_gid group = group_of(number);
      EXPECT_EQ(ibv_detach_mcast(qp.as<ibv_qp>(), &group, 0xc001), 0);
    }
  }
  while (Object* last = any(Kind::count, [&](auto& each) { return !model_->in_use(each); })) {
    destroy(*last);
  }
}

void Walk::step() {
  static constexpr std::pair<unsigned, void (Walk::*)()> calls[] = {
      {4, &Walk::create_simple}, {3, &Walk::create_region},     {1, &Walk::create_srq},
      {3, &Walk::create_qp},     {2, &Walk::create_other_qp},   {3, &Walk::destroy_any},
      {1, &Walk::reregister},    {1, &Walk::resize_cq},         {1, &Walk::set_srq_limit},
      {2, &Walk::bind_window},   {1, &Walk::change_membership}, {28, &Walk::modify_qp},
      {4, &Walk::query_qp},      {20, &Walk::post_receive},     {26, &Walk::post_send}};
  for (unsigned roll = below(100); const auto& [share, call] : calls) {
    if (roll < share) {
      (this->*call)();
      break;
    }
    roll -= share;
  }
  compare_consequences();
}

std::size_t Walk::count(Kind kind) const {
  return std::ranges::count(model_->objects, kind, &Object::kind);
}

/// Kind::count stands for any kind.
Object* Walk::any(Kind kind, const std::function<bool(const Object&)>& suits) {
  std::vector<Object*> found;
  for (Object& object : model_->objects) {
    if ((kind == Kind::count || object.kind == kind) && (!suits || suits(object))) {
      found.push_back(&object);
    }
  }
  return found.empty() ? nullptr : found[below(found.size())];
}

Object* Walk::any_in(Kind kind, const Object* pd) {
  return any(kind, [&](const Object& each) { return each.pd == pd || one_in(20); });
}

unsigned Walk::any_access() {
  const unsigned all =
      full_access | (device_.limits.max_mw != 0 ? unsigned{IBV_ACCESS_MW_BIND} : 0U);
  return one_in(4) ? below(all + 1) : all;
}

Bytes Walk::any_pages() {
  const std::size_t first = below(pages);
  return memory_.bytes(first * page, (1 + below(pages - first)) * page);
}

std::uint64_t Walk::any_address(const Object& key, std::size_t part) {
  const std::uint64_t offset = part + std::uint64_t{8} * below(longest / 8);
  if (one_in(30)) return reinterpret_cast<std::uintptr_t>(any_pages().data()) + offset;
  return key.address + below(key.length / page) * page + offset;
}

Object* Walk::adopt(Object object, void* handle, int error) {
  EXPECT_EQ(handle != nullptr ? 0 : errno, error) << "creating kind " << int(object.kind);
  if (handle == nullptr) return nullptr;
  object.handle = handle;
  return &model_->objects.emplace_back(std::move(object));
}

void Walk::create_simple() {
  ibv_context* context = device_.context();
  const Kind kind =
      std::array{Kind::pd, Kind::xrcd, Kind::channel, Kind::cq, Kind::window}[below(5)];
  if (count(kind) >= (kind < Kind::cq ? 2 : 4)) return;
  if (kind == Kind::pd) {
    adopt({kind}, ibv_alloc_pd(context), 0);
  } else if (kind == Kind::channel) {
    adopt({kind}, ibv_create_comp_channel(context), 0);
  } else if (kind == Kind::xrcd && advertises(device_, IBV_DEVICE_XRC)) {
    ibv_xrcd_init_attr shape{IBV_XRCD_INIT_ATTR_FD | IBV_XRCD_INIT_ATTR_OFLAGS, -1, O_CREAT};
    adopt({kind}, ibv_open_xrcd(context, &shape), 0);
  } else if (kind == Kind::cq) {
    Object* channel = one_in(2) ? any(Kind::channel) : nullptr;
    const int entries = one_in(8) ? too_many_cqes(device_) : cq_entries;
    const int vector = one_in(8) ? context->num_comp_vectors : 0;
    adopt({.kind = kind, .channel = channel},
          ibv_create_cq(context, entries, nullptr, handle_of<ibv_comp_channel>(channel), vector),
          entries == cq_entries && vector == 0 ? 0 : EINVAL);
  } else if (Object* pd = any(Kind::pd); kind == Kind::window && pd && device_.limits.max_mw != 0) {
    const ibv_mw_type type = one_in(8) ? ibv_mw_type(3) : IBV_MW_TYPE_1;
    adopt({.kind = kind, .pd = pd}, ibv_alloc_mw(pd->as<ibv_pd>(), type),
          type == IBV_MW_TYPE_1 ? 0 : EINVAL);
  }
}

void Walk::create_region() {
  Object* pd = any(Kind::pd);
  if (pd == nullptr || count(Kind::region) >= 8) return;
  const unsigned access = any_access();
  const Bytes bytes = any_pages();
  const bool mapped = !one_in(8);
  ibv_mr* made =
      ibv_reg_mr(pd->as<ibv_pd>(), mapped ? bytes.data() : nullptr, bytes.size(), access);
  const int error = !is_valid(access) ? EINVAL : mapped ? 0 : EFAULT;
  if (Object* region = adopt({.kind = Kind::region, .pd = pd, .access = access}, made, error)) {
    region->lkey = made->lkey;
    region->rkey = made->rkey;
    region->address = reinterpret_cast<std::uintptr_t>(bytes.data());
    region->length = bytes.size();
  }
}

void Walk::create_srq() {
  Object srq{.kind = one_in(2) ? Kind::srq : Kind::xrc_srq, .pd = any(Kind::pd)};
  if (srq.pd == nullptr || count(srq.kind) >= 2) return;
  const bool valid = !one_in(6);
  const ibv_srq_attr size{valid ? queue_depth : device_.limits.max_srq_wr + 1, 1};
  if (srq.kind == Kind::srq) {
    ibv_srq_init_attr shape{.attr = size};
    adopt(srq, ibv_create_srq(srq.pd->as<ibv_pd>(), &shape), valid ? 0 : EINVAL);
    return;
  }
  srq.xrcd = any(Kind::xrcd);
  srq.receive_cq = any(Kind::cq);
  if (srq.xrcd == nullptr || srq.receive_cq == nullptr) return;
  ibv_srq_init_attr_ex shape{.attr = size,
                             .comp_mask = IBV_SRQ_INIT_ATTR_TYPE | IBV_SRQ_INIT_ATTR_PD |
                                          IBV_SRQ_INIT_ATTR_XRCD | IBV_SRQ_INIT_ATTR_CQ,
                             .srq_type = IBV_SRQT_XRC,
                             .pd = srq.pd->as<ibv_pd>(),
                             .xrcd = srq.xrcd->as<ibv_xrcd>(),
                             .cq = srq.receive_cq->as<ibv_cq>()};
  adopt(srq, ibv_create_srq_ex(device_.context(), &shape), valid ? 0 : EINVAL);
}

void Walk::create_qp() {
  Object qp{.kind = Kind::qp,
            .pd = any(Kind::pd),
            .send_cq = any(Kind::cq),
            .receive_cq = any(Kind::cq),
            .type = types_[below(types_.size())]};
  if (qp.pd == nullptr || qp.send_cq == nullptr || count(Kind::qp) >= 8) return;
  if (qp.type != IBV_QPT_UC && one_in(2)) qp.srq = any(Kind::srq);
  const bool valid = !one_in(6);
  // libmlx5 takes as many entries as its largest request holds, which is more than max_sge.
  const unsigned too_many = device_.limits.max_sge + (is_model(device_, "mlx5") ? 100U : 1U);
  ibv_qp_init_attr shape{.send_cq = qp.send_cq->as<ibv_cq>(),
                         .recv_cq = qp.receive_cq->as<ibv_cq>(),
                         .srq = handle_of<ibv_srq>(qp.srq),
                         .cap = {queue_depth, queue_depth, valid ? 1U : too_many, 1, 0},
                         .qp_type = qp.type};
  ibv_qp* made = ibv_create_qp(qp.pd->as<ibv_pd>(), &shape);
  if (Object* kept = adopt(qp, made, valid ? 0 : EINVAL)) kept->number = made->qp_num;
}

/// XRC targets, further handles on them, raw packet QPs and their rules. They carry nothing here.
void Walk::create_other_qp() {
  Object* other = any(Kind::other_qp);
  if (count(Kind::other_qp) + count(Kind::flow) >= 5) return;
  Object qp{.kind = Kind::other_qp, .xrcd = any(Kind::xrcd)};
  if (other != nullptr && other->xrcd == nullptr && one_in(2)) {
    ibv_flow_attr rule{
        .type = IBV_FLOW_ATTR_SNIFFER, .size = sizeof rule, .port = device_.port.number};
    adopt({.kind = Kind::flow, .qp = other}, ibv_create_flow(other->as<ibv_qp>(), &rule),
          device_.link() == Link::roce ? 0 : EINVAL);
  } else if (other != nullptr && qp.xrcd != nullptr && one_in(2)) {
    ibv_qp_open_attr shape{IBV_QP_OPEN_ATTR_NUM | IBV_QP_OPEN_ATTR_XRCD | IBV_QP_OPEN_ATTR_TYPE,
                           other->as<ibv_qp>()->qp_num, qp.xrcd->as<ibv_xrcd>(), nullptr,
                           IBV_QPT_XRC_RECV};
    if (is_model(device_, "mlx4")) {
      adopt(qp, ibv_open_qp(device_.context(), &shape), other->xrcd == qp.xrcd ? 0 : EINVAL);
    }
  } else if (qp.xrcd != nullptr && one_in(2)) {
    ibv_qp_init_attr_ex shape{.qp_type = IBV_QPT_XRC_RECV,
                              .comp_mask = IBV_QP_INIT_ATTR_XRCD,
                              .xrcd = qp.xrcd->as<ibv_xrcd>()};
    adopt(qp, ibv_create_qp_ex(device_.context(), &shape), 0);
  } else if (advertises(device_, IBV_DEVICE_MANAGED_FLOW_STEERING)) {
    qp = {.kind = Kind::other_qp, .pd = any(Kind::pd), .send_cq = any(Kind::cq)};
    if (qp.pd == nullptr || qp.send_cq == nullptr) return;
    auto* cq = qp.send_cq->as<ibv_cq>();
    ibv_qp_init_attr shape{
        .send_cq = cq, .recv_cq = cq, .cap = {1, 1, 1, 1, 0}, .qp_type = IBV_QPT_RAW_PACKET};
    adopt(qp, ibv_create_qp(qp.pd->as<ibv_pd>(), &shape), 0);
  }
}

void Walk::destroy_any() {
  if (Object* object = any(Kind::count)) destroy(*object);
}

void Walk::destroy(Object& object) {
  const int expected = model_->in_use(object) ? EBUSY : 0;
  const int result = release(object);
  EXPECT_EQ(result, expected) << "destroying kind " << int(object.kind);
  if (result == 0 || expected == 0) {
    model_->objects.remove_if([&](const Object& each) { return &each == &object; });
  }
}

void Walk::reregister() {
  Object* region = any(Kind::region);
  if (region == nullptr) return;
  const int what = static_cast<int>(1 + below(IBV_REREG_MR_FLAGS_SUPPORTED));
  const auto changes = [what](int part) { return (what & part) != 0; };
  Object* pd = any(Kind::pd);
  const Bytes bytes = any_pages();
  const unsigned access = changes(IBV_REREG_MR_CHANGE_ACCESS) ? any_access() : 0;
  auto* real = region->as<ibv_mr>();
  const int result = ibv_rereg_mr(real, what, pd->as<ibv_pd>(), bytes.data(), bytes.size(),
                                  static_cast<int>(access));
  if (result != 0 && errno == EOPNOTSUPP) return;
  EXPECT_EQ(result == 0 ? 0 : errno, !is_valid(access)         ? EINVAL
                                     : model_->in_use(*region) ? EBUSY
                                                               : 0);
  if (result != 0) return;
  region->lkey = real->lkey;
  region->rkey = real->rkey;
  if (changes(IBV_REREG_MR_CHANGE_PD)) region->pd = pd;
  if (changes(IBV_REREG_MR_CHANGE_ACCESS)) region->access = access;
  if (changes(IBV_REREG_MR_CHANGE_TRANSLATION)) {
    region->address = reinterpret_cast<std::uintptr_t>(bytes.data());
    region->length = bytes.size();
  }
}

void Walk::resize_cq() {
  const Object* cq = any(Kind::cq);
  if (cq == nullptr) return;
  EXPECT_EQ(ibv_req_notify_cq(cq->as<ibv_cq>(), one_in(2)), 0);
  const bool valid = !one_in(4);
  const int result =
      ibv_resize_cq(cq->as<ibv_cq>(), valid ? cq_entries << below(3) : too_many_cqes(device_));
  if (result != EOPNOTSUPP) {
    EXPECT_EQ(result, valid ? 0 : EINVAL);
  }
}

void Walk::set_srq_limit() {
  Object* srq = any(Kind::srq);
  if (srq == nullptr) return;
  ibv_srq_attr attributes{};
  must(ibv_query_srq(srq->as<ibv_srq>(), &attributes));
  EXPECT_EQ(attributes.srq_limit, srq->limit);
  const bool valid = !one_in(4);
  attributes.srq_limit = valid ? below(srq->receives.size() + 1) : attributes.max_wr + 1;
  EXPECT_EQ(ibv_modify_srq(srq->as<ibv_srq>(), &attributes, IBV_SRQ_LIMIT), valid ? 0 : EINVAL);
  if (valid) srq->limit = attributes.srq_limit;
}

void Walk::change_membership() {
  Object* qp = any(Kind::qp);
  if (qp == nullptr || device_.limits.max_mcast_grp == 0) return;
  const int number = static_cast<int>(below(2));
  const ibv_gid group = group_of(number);
  if (one_in(3)) {
    const bool valid = qp->type == IBV_QPT_UD;
    EXPECT_EQ(ibv_attach_mcast(qp->as<ibv_qp>(), &group, 0xc001), valid ? 0 : EINVAL);
    if (valid) qp->groups.insert(number);
  } else {
    EXPECT_EQ(ibv_detach_mcast(qp->as<ibv_qp>(), &group, 0xc001),
              qp->groups.erase(number) == 1 ? 0 : EINVAL);
  }
}

}  // namespace programs::walk
