#include "preload/devices/uverbs_file.hpp"

#include <sys/mman.h>

#include "abi/uverbs/requests.hpp"
#include "adapter/named_rings.hpp"
#include "model/catalog.hpp"
#include "preload/devices/device_files.hpp"
#include "preload/devices/verb_faults.hpp"
#include "preload/doorbell_pages.hpp"
#include "preload/inheritance.hpp"
#include "preload/interposer/interposer.hpp"
#include "preload/obstacles.hpp"

namespace softhca::preload {
namespace {

using control::Message;

using memory::AddressRange;

/// Gets one command's memory and descriptors ready for the daemon.
class Preparation {
 public:
  Preparation(Session& session, int fd, const OpenFile& file, const uverbs::Command& command,
              Message& request)
      : session_(session),
        fd_(fd),
        file_(file),
        model_(model::get(session.adapter(file.adapter).model)),
        data_(command.data),
        request_(request) {}
  Preparation(const Preparation&) = delete;
  Preparation& operator=(const Preparation&) = delete;
  ~Preparation() { session_.release(holding); }

  template <class Other>
  Result<> operator()(const Other& /*request*/) {
    return {};
  }

  Result<> operator()(const uverbs::QueryContext& /*request*/) { return pass_descriptor(fd_); }

  Result<> operator()(const uverbs::AllocateDomain& /*request*/) {
    prefix.allowances = adapter::allowances_of_this_process();
    return {};
  }

  Result<> operator()(const uverbs::RegisterRegion& request) {
    SOFTHCA_TRY(adapter::Region::check(request.access, model_.limits()));
    SOFTHCA_TRY(adapter::Region::check(request.translation));
    // Such a region follows its addresses, whatever comes to lie there.
    if (allows(request.access, Access::on_demand)) return {};
    SOFTHCA_TRY(check_region(request.translation, request.access));
    // Only the adapter's own reading of the queue goes through this key.
    if (model_.registers_ring(request.translation.iova, request.access, data_))
      region_areas.clear();
    return {};
  }

  Result<> operator()(const uverbs::RegisterDeviceMemory& request) {
    const std::uint64_t size = model_.limits().device_memory;
    const std::uint64_t start = adapter::number_in(request.memory) * page_size() + request.offset;
    // The daemon says what is wrong.
    if (request.length == 0 || start >= size || request.length > size - start) return {};
    SOFTHCA_LET(view,
                Mapping::of_file(fd_, model_.limits().device_memory_page * page_size(), size));
    holding.special.reset(new Holding::Memory{.view = std::move(view)});
    prefix.device_memory = address_of(holding.special->view.data());
    return check_region({prefix.device_memory + start, request.length}, request.access);
  }

  Result<> operator()(const uverbs::CallModel& request) {
    if (request.method->needs == nullptr) return {};
    const auto find = [&](uverbs::Handle handle) -> Result<AddressRange> {
      const auto held = session_.holdings.find({file_.id, ObjectKind::user_memory, raw(handle)});
      if (held != session_.holdings.end() && held->second.special)
        return held->second.special->named;
      return refuse(reasons::UnknownHandle{ObjectKind::user_memory, raw(handle)});
    };
    SOFTHCA_LET(needs, request.method->needs(request.arguments, find));
    SOFTHCA_TRY(pass_descriptor(needs.descriptor));
    if (needs.memory) {
      SOFTHCA_TRY(session_.map().pinnable_areas(*needs.memory, needs.writable,
                                                session_.own().memory_file.get()));
      holding.special.reset(new Holding::Memory{.named = *needs.memory});
    }
    return hold_programs_own(needs.rings);
  }

  Result<> operator()(const uverbs::ChangeRegion& request) {
    const auto held = session_.holdings.find({file_.id, ObjectKind::region, raw(request.region)});
    if (held == session_.holdings.end()) return {};
    const memory::KeyEntry& region = *held->second.region;
    const Access access = request.access.value_or(region.access);
    const bool gains = adapter::Region::writes(access) && !adapter::Region::writes(region.access);
    if (gains && held->second.read_only) return refuse(reasons::SystemError{EPERM});
    if (!request.translation && !gains) return {};
    const auto translation = request.translation.value_or(
        adapter::Translation{region.address, region.length, region.iova});
    SOFTHCA_TRY(adapter::Region::check(translation));
    changed_region = held->second.region;
    return check_region(translation, access);
  }

  Result<> operator()(const uverbs::CreateCq& request) {
    if (const auto found = descriptors::find(request.channel_fd)) {
      channel = *found;
      request_.header.other_file = found->id;
    }
    if (allocates()) {
      return allocate([&](ByteView at) { return model_.cq_layout(request.entries, at); });
    }
    SOFTHCA_LET(layout, model_.cq_layout(request.entries, data_));
    SOFTHCA_TRY(locate(layout));
    SOFTHCA_TRY(hold_queue(layout.ring.entry_range(), layout.ring));
    if (layout.arm_record == 0) return {};
    return hold_record({layout.arm_record, layout.arm_record + adapter::CqLayout::arm_record_size});
  }

  Result<> operator()(const uverbs::ResizeCq& request) {
    if (allocates()) {
      return allocate([&](ByteView at) { return model_.resized_cq_layout(request.entries, at); });
    }
    SOFTHCA_LET(layout, model_.resized_cq_layout(request.entries, data_));
    SOFTHCA_TRY(locate(layout));
    SOFTHCA_TRY(hold_queue(layout.ring.entry_range(), layout.ring));
    // It keeps its records, which were held after its entries.
    const auto held =
        session_.holdings.find({file_.id, ObjectKind::completion_queue, raw(request.cq)});
    if (held == session_.holdings.end()) return {};
    for (const auto& record : std::span(held->second.queues).subspan(1)) {
      session_.queue_pages().hold_again(holding.queues.emplace_back(record));
    }
    return {};
  }

  Result<> operator()(const uverbs::CreateSrq& request) {
    if (allocates()) {
      return allocate(
          [&](ByteView at) { return model_.srq_layout(request.requests, request.segments, at); });
    }
    SOFTHCA_LET(layout, model_.srq_layout(request.requests, request.segments, data_));
    SOFTHCA_TRY(locate(layout));
    return hold_queue(layout.ring.entry_range(), layout.ring);
  }

  Result<> operator()(const uverbs::ModifySrq& request) {
    if (!request.requests || !allocates()) return {};
    if (!session_.holdings.contains(
            {file_.id, ObjectKind::shared_receive_queue, raw(request.srq)})) {
      return refuse(reasons::UnknownHandle{ObjectKind::shared_receive_queue, raw(request.srq)});
    }
    queue_response = model_.resized_srq_response(data_);
    if (queue_response == 0) return refuse(reasons::BadMemory{0, false});
    const adapter::Ring former =
        session_.adapter(file_.adapter).srq(Srqn{adapter::number_in(request.srq)}).ring;
    return allocate(
        [&](ByteView at) { return model_.resized_srq_layout(former, *request.requests, at); });
  }

  Result<> operator()(const uverbs::CreateQp& request) {
    SOFTHCA_LET(shape, model_.shape_in(request.shape, data_));
    if (allocates()) {
      return allocate([&](ByteView at) { return model_.qp_layout(shape, at); });
    }
    SOFTHCA_LET(layout, model_.qp_layout(shape, data_));
    return hold_queues(layout);
  }

  Result<> operator()(const uverbs::CreateWq& request) {
    SOFTHCA_LET(layout, model_.wq_layout(request.capacity, data_));
    return hold_queues(layout.queues);
  }

  Result<> operator()(const uverbs::OpenXrcDomain& request) { return pass_descriptor(request.fd); }

  Holding holding;
  /// Of a region whose key has to follow its pages.
  std::vector<memory::Area> region_areas;
  memory::KeyEntry* changed_region = nullptr;
  uverbs::CommandPrefix prefix;
  std::optional<OpenFile> channel;
  /// What tells the provider of allocated queues, and where it goes if not into the response.
  Bytes queue_data;
  std::uint64_t queue_response = 0;

 private:
  using Rings = std::array<adapter::Ring, 2>;
  static Rings rings_of(const adapter::QpLayout& layout) { return {layout.send, layout.receive}; }
  static Rings rings_of(const auto& layout) { return {layout.ring}; }

  [[nodiscard]] bool allocates() const { return model_.identity().allocates_queues; }

  Result<> pass_descriptor(int fd) {
    if (fd != -1 && !request_.descriptors.emplace_back(duplicate(fd))) return refuse_with_errno();
    return {};
  }

  /// Rings that follow each other. Only whole pages are sure to hold nothing else. Their records
  /// stay as they are: the program may have posted already, and the command may yet be refused.
  Result<> hold_programs_own(std::span<const adapter::Ring> rings) {
    holding.keeps_contents = true;
    const auto leave = [&](AddressRange bytes) {
      return session_.queue_pages().leave_unshared(bytes).map(
          [&](auto held) { holding.queues.push_back(held); });
    };
    AddressRange entries;
    for (const adapter::Ring& ring : rings) {
      if (ring.count == 0) continue;
      entries = {entries.empty() ? ring.entries : entries.begin, ring.entry_range().end};
      SOFTHCA_TRY(leave(ring.record_range()));
      prefix.unshared.record = true;
    }
    if (entries.end % page_size() == 0) return hold_entries(entries);
    prefix.unshared.entries = true;
    return leave(entries);
  }

  /// Laid out from address 0, the queues end at their size.
  template <class LayOut>
  Result<> allocate(LayOut lay_out) {
    SOFTHCA_LET(from_zero, lay_out(adapter::allocated_at(0, data_)));
    const Rings sized = rings_of(from_zero);
    SOFTHCA_LET(hold, session_.queue_pages().allocate(
                          std::max(sized[0].entry_range().end, sized[1].entry_range().end)));
    prefix.queue_address = hold.begin;
    holding.queues.push_back({hold});
    SOFTHCA_LET(layout, lay_out(adapter::allocated_at(prefix.queue_address, data_)));
    const Rings placed = rings_of(layout);
    queue_data = model_.queue_data(placed[0], placed[1]);
    return {};
  }

  template <class Layout>
  Result<AddressRange> locate(Layout& layout) {
    return adapter::locate(session_.adapter(file_.adapter), session_.engine().site().locker.self,
                           layout);
  }

  Result<> check_region(const adapter::Translation& translation, Access access) {
    SOFTHCA_LET(areas, session_.map().pinnable_areas(
                           {translation.address, translation.address + translation.length},
                           adapter::Region::writes(access), session_.own().memory_file.get()));
    region_areas = std::move(areas);
    // The mlx4 driver pins for writing whatever can be written, so that access can be added later.
    holding.read_only = (region_areas.front().protection & PROT_WRITE) == 0;
    return {};
  }

  Result<> hold_queues(adapter::QpLayout layout) {
    SOFTHCA_LET(region, locate(layout));
    if (!region.empty()) {
      SOFTHCA_TRY(hold_queue(region, layout.send));
      return hold_record(layout.receive.record_range());
    }
    AddressRange send = layout.send.entry_range();
    AddressRange receive = layout.receive.entry_range();
    if (!receive.empty() && (send.end == receive.begin || receive.end == send.begin)) {
      receive = {std::min(send.begin, receive.begin), std::max(send.end, receive.end)};
      send = {};
    }
    SOFTHCA_TRY(hold_queue(send, layout.send));
    return hold_queue(receive, layout.receive);
  }

  Result<> hold_queue(AddressRange entries, const adapter::Ring& ring) {
    if (ring.record_is_doorbell) {
      SOFTHCA_LET(pages, doorbell_pages::share(session_, file_, model_.doorbell_bytes()));
      prefix.doorbell_pages = pages;
    }
    SOFTHCA_TRY(hold_entries(entries));
    return hold_record(ring.record_range());
  }

  /// Records share their pages, and one that another thread was clearing while its page was shared
  /// or made private would have its old value again.
  Result<> hold_record(AddressRange bytes) {
    if (bytes.empty()) return {};
    memory::QueuePages& pages = session_.queue_pages();
    SOFTHCA_LET(held, may_stay_unshared() ? pages.hold_record(bytes) : pages.hold(bytes));
    prefix.unshared.record |= !holding.queues.emplace_back(held).shared;
    std::fill_n(pointer_to(bytes.begin), bytes.size(), std::byte{});
    return {};
  }

  Result<> hold_entries(AddressRange bytes) {
    if (bytes.empty()) return {};
    if (!may_stay_unshared() && bytes.begin % page_size() != 0) {
      return refuse(reasons::InvalidValue{Quantity::queue_address, bytes.begin});
    }
    memory::QueuePages& pages = session_.queue_pages();
    SOFTHCA_LET(held, may_stay_unshared() ? pages.hold_entries(bytes, model_.identity().maps_queues)
                                          : pages.hold(bytes));
    prefix.unshared.entries |= !holding.queues.emplace_back(held).shared;
    return {};
  }

  [[nodiscard]] bool may_stay_unshared() const { return model_.codec().reaches_unshared_rings(); }

  Session& session_;
  int fd_;
  const OpenFile& file_;
  const adapter::Model& model_;
  ByteView data_;
  Message& request_;
};

/// The kind of the object whose memory a command holds or gives up.
ObjectKind kind_of(const uverbs::Request& request) {
  using namespace uverbs;
  if (const auto* destroy = std::get_if<Destroy>(&request)) return destroy->kind;
  if (const auto* call = std::get_if<CallModel>(&request); call != nullptr && call->method->kind) {
    return *call->method->kind;
  }
  if (std::holds_alternative<CreateCq>(request) || std::holds_alternative<ResizeCq>(request)) {
    return ObjectKind::completion_queue;
  }
  if (std::holds_alternative<CreateSrq>(request) || std::holds_alternative<ModifySrq>(request)) {
    return ObjectKind::shared_receive_queue;
  }
  if (std::holds_alternative<CreateWq>(request)) return ObjectKind::work_queue;
  const bool qp = std::holds_alternative<CreateRssQp>(request) ||
                  std::holds_alternative<CreateQp>(request) ||
                  std::holds_alternative<OpenQp>(request);
  return qp ? ObjectKind::queue_pair : ObjectKind::region;
}

/// The program's struct for an object that counts its events, or 0.
std::uint64_t user_handle_of(const uverbs::Request& request) {
  return std::visit(
      [](const auto& fields) -> std::uint64_t {
        if constexpr (requires { fields.user_handle; }) return fields.user_handle;
        return 0;
      },
      request);
}

/// Gives what has been prepared to the object that the command has made or changed. What that had
/// before is left with the preparation, which releases it.
void hand_over(Session& session, const OpenFile& file, const uverbs::Request& request,
               const control::Header& reply, std::uint32_t number, Preparation& preparation) {
  const ObjectKind kind = kind_of(request);
  Holding fresh = std::exchange(preparation.holding, {});
  if (auto former = session.holdings.extract({file.id, kind, reply.former_holder})) {
    preparation.holding = std::move(former.mapped());
    if (reply.holder == reply.former_holder) {
      preparation.holding.keeps_contents = true;
      std::swap(fresh.object, preparation.holding.object);
    }
  }
  Holder holder{file.id, kind, reply.holder};
  if (preparation.changed_region != nullptr) {
    fresh.region = preparation.changed_region;
    holder.handle = raw(std::get<uverbs::ChangeRegion>(request).region);
    session.release(session.holdings.extract(holder).mapped());
  } else if (!preparation.region_areas.empty()) {
    fresh.region = &session.adapter(file.adapter).keys[memory::index_of_key(number)];
  }
  if (fresh.region != nullptr) session.follow_pages(fresh, preparation.region_areas);
  if (const std::uint64_t user_handle = user_handle_of(request)) {
    fresh.object = inheritance::add({kind, reply.holder, user_handle});
  }
  if (!fresh.queues.empty() || fresh.region != nullptr || fresh.object != nullptr ||
      fresh.special) {
    session.holdings[holder] = std::move(fresh);
  }
}

/// Of segments that the daemon has checked. A mere hint is left to the first access.
Result<> prefetch(const adapter::AdapterState& adapter, const uverbs::AdviseRegions& request) {
  if (!request.waits || request.advice == uverbs::Advice::prefetch_present) return {};
  const int advice =
      request.advice == uverbs::Advice::prefetch ? MADV_POPULATE_READ : MADV_POPULATE_WRITE;
  for (std::size_t at = 0; at < request.segments.size(); at += sizeof(memory::Segment)) {
    const auto [iova, length, key] = load<memory::Segment>(&request.segments[at]);
    const memory::KeyEntry& region = adapter.keys[memory::index_of_key(raw(key))];
    const std::uint64_t address = region.address + (iova - region.iova);
    const std::uint64_t first = page_floor(address);
    // Before Linux 5.14 the advice is unknown, which gives EINVAL too.
    if (length != 0 && ::syscall(SYS_madvise, first, address + length - first, advice) != 0 &&
        errno != EINVAL) {
      return refuse(reasons::BadMemory{address, errno != ENOMEM});
    }
  }
  return {};
}

FileKind kind_of_file(const uverbs::Request& request) {
  if (std::holds_alternative<uverbs::CreateChannel>(request)) return FileKind::completion_channel;
  return std::holds_alternative<uverbs::CallModel>(request) ? FileKind::model_events
                                                            : FileKind::async_events;
}

}  // namespace

Result<> write_uverbs(Session& session, int fd, const OpenFile& file,
                      const uverbs::Command& command) {
  if (command.response.core_size != 0 && command.response.address == 0) {
    return refuse(reasons::BadMemory{0, false});
  }
  SOFTHCA_TRY(verb_faults::check(session, file, command));
  Message request{.header = {.request = control::Request::write_file, .file = file.id}};
  Preparation preparation(session, fd, file, command, request);
  if (const auto events = descriptors::find(command.event_fd)) {
    preparation.prefix.event_file = events->id;
  }
  SOFTHCA_TRY(std::visit(preparation, command.request));
  if (const auto obstacle =
          obstacle_to(command.request, session.adapter(file.adapter), preparation.region_areas)) {
    note_once(session, *obstacle);
  }
  request.body = to_bytes(preparation.prefix);
  request.body.insert(request.body.end(), command.encoded.begin(), command.encoded.end());
  auto reply_or_refusal = session.call(request, file.adapter, command);
  if (const auto* destroy = std::get_if<uverbs::Destroy>(&command.request);
      destroy != nullptr && file.inherited && !reply_or_refusal &&
      reply_or_refusal.error().error_number() == reasons::UnknownHandle::error) {
    return inheritance::destroy(*destroy, command.response);
  }
  SOFTHCA_LET(reply, std::move(reply_or_refusal));
  if (const auto* advice = std::get_if<uverbs::AdviseRegions>(&command.request)) {
    return prefetch(session.adapter(file.adapter), *advice);
  }
  const auto number = load_prefix<uverbs::ResponsePrefix>(reply.body).number;
  hand_over(session, file, command.request, reply.header, number, preparation);

  const std::span response = std::span(reply.body).subspan(sizeof(uverbs::ResponsePrefix));
  if (reply.header.other_file != control::FileId::none) {
    const FileKind kind = kind_of_file(command.request);
    const bool is_channel = kind == FileKind::completion_channel;
    SOFTHCA_LET(made, adopt_file(session, reply,
                                 {.kind = kind,
                                  .adapter = file.adapter,
                                  .channel = number,
                                  .context = is_channel ? file.id : control::FileId::none}));
    // Each of these responses starts with it.
    store(response.data(), made);
  }
  if (preparation.channel) {
    session.add_to_channel(adapter::ChannelId{preparation.channel->channel}, adapter::Cqn{number});
  }
  interposer::follow(session, file, command.request);
  const Bytes& queues = preparation.queue_data;
  if (preparation.queue_response != 0) {
    std::ranges::copy(queues, pointer_to(preparation.queue_response));
  } else {
    std::copy_n(queues.begin(),
                std::min<std::size_t>(queues.size(), command.response.provider_size),
                response.begin() + command.response.core_size);
  }
  std::ranges::copy(response, pointer_to(command.response.address));
  return {};
}

void release_uverbs(Session& session, control::FileId file) {
  auto at = session.holdings.lower_bound({file, ObjectKind{}, 0});
  for (; at != session.holdings.end() && at->first.file == file; at = session.holdings.erase(at)) {
    session.release(at->second);
  }
}

}  // namespace softhca::preload
