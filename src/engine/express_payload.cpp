#include "engine/express_payload.hpp"

namespace softhca::engine::express {
namespace {

using memory::Segment;

bool resolve(const Sender& sender, AdapterState& adapter, memory::Domain domain, Access access,
             const Segment& bytes, memory::Extent& extent) {
  const adapter::Site& site = sender.engine().site();
  memory::Executor executor{site.fabric.state().commons, site.spaces, site.locker, sender.lease};
  return memory::Reach(executor, adapter.keys, adapter.index)
      .resolve_region(domain, raw(bytes.key), access, bytes.address, bytes.length, extent);
}

bool resolve_source(const Sender& sender, const Segment& data, bool inlined,
                    memory::Extent& extent) {
  extent = memory::extent_of(pointer_to(data.address), data.length);
  return inlined || resolve(sender, sender.adapter(), sender.qp().connection.parameters.domain,
                            Access::none, data, extent);
}

}  // namespace

[[gnu::flatten]] bool may_send(Sender sender, Segment data) {
  memory::Extent extent;
  return resolve_source(sender, data, false, extent);
}

[[gnu::noinline, gnu::flatten]] bool copy_by_key_tables(Sender sender, Segment data, bool inlined,
                                                        const Target& target) {
  Lane& lane = sender.lane;
  memory::Extent from;
  memory::Extent to;
  if (!resolve_source(sender, data, inlined, from) ||
      !resolve(sender, *lane.there, target.domain,
               target.by_rkey ? Access::remote_write : Access::local_write, target.bytes, to)) {
    return false;
  }
  if (target.by_rkey && to.direct != nullptr) {
    lane.write_shift.set(address_of(to.direct) - target.bytes.address);
  }
  return memory::copy(memory::payload_of(to), memory::payload_of(from),
                      target.by_rkey ? memory::Order::last_byte_last : memory::Order::any) ==
         memory::Copied::yes;
}

[[gnu::noinline, gnu::flatten]] bool copy_from_rkey(Sender sender, Segment remote, Segment local) {
  const transport::Parameters& theirs = sender.lane.peer->connection.parameters;
  memory::Extent from;
  memory::Extent to;
  return theirs.responder_depth != 0 && allows(theirs.access, Access::remote_read) &&
         resolve(sender, *sender.lane.there, theirs.domain, Access::remote_read, remote, from) &&
         resolve(sender, sender.adapter(), sender.qp().connection.parameters.domain,
                 Access::local_write, local, to) &&
         memory::copy(memory::payload_of(to), memory::payload_of(from),
                      memory::Order::last_byte_last) == memory::Copied::yes;
}

}  // namespace softhca::engine::express
