#include "subnet/administrator.hpp"

namespace softhca::subnet {
namespace {

using wire::MadMethod;
using wire::RecordKind;
using wire::ServiceRecord;

// The class's capabilities: the optional records, multicast, and PortInfo by capability.
constexpr std::uint16_t offered_features = 1U << 8 | 1U << 9 | 1U << 13;

/// Whatever the query's components say.
template <class Record>
void put(Selection& selection, Record record) {
  selection.ignore(UINT64_MAX);
  selection.offer([&](auto& io) { record.layout(io); });
}

/// A Get wants exactly one record, but any one path will do.
AdministrationStatus status_for(const Selection& selection, const wire::MadHeader& request) {
  if (selection.size() > Selection::max_records) return AdministrationStatus::no_resources;
  if (request.method == MadMethod::get_table) return AdministrationStatus::success;
  if (selection.size() == 0) return AdministrationStatus::no_records;
  const bool unique = selection.size() == 1 || request.attribute == raw(RecordKind::path);
  return unique ? AdministrationStatus::success : AdministrationStatus::too_many_records;
}

}  // namespace

Bytes Administrator::answer(const fabric::SubnetPort& manager, wire::Mad mad, Instant now) {
  const wire::MadHeader request = wire::header_of(mad);
  const wire::AdministrationHeader header = wire::administration_header_of(mad);
  const Query query{header.components, request.modifier, header.key != 0,
                    ByteView(mad).subspan(wire::record_offset)};
  Selection selection(query);
  const OrRefusal<> served = serve(ManagedSubnet(subnet_, manager), request, now, selection);
  const AdministrationStatus status = served ? status_for(selection, request) : served.error();
  const bool succeeded = status == AdministrationStatus::success;
  const bool table = succeeded && request.method == MadMethod::get_table;

  wire::turn_round(mad, raw(status));
  std::fill(mad.begin() + wire::mad_header_size, mad.end(), std::byte{0});
  if (table) wire::set_rmpp_header(mad, {.type = wire::RmppHeader::Type::data, .active = true});
  wire::set_administration_header(
      mad,
      {.stride = static_cast<std::uint16_t>(selection.size() != 0 ? selection.stride() / 8 : 0),
       .components = header.components});
  Bytes response(mad.begin(), mad.begin() + wire::record_offset);
  const ByteView records =
      table ? selection.records() : selection.records().first(succeeded ? selection.stride() : 0);
  response.insert(response.end(), records.begin(), records.end());
  if (!table) response.resize(wire::mad_size);
  return response;
}

OrRefusal<> Administrator::serve(const ManagedSubnet& managed, const wire::MadHeader& header,
                                 Instant now, Selection& selection) {
  if (header.class_version != wire::administration_version) {
    return tl::unexpected(AdministrationStatus::bad_version);
  }
  std::erase_if(services_, [&](const auto& entry) { return entry.second.expiry <= now; });
  const RecordKind kind{header.attribute};
  if (header.method == MadMethod::get || header.method == MadMethod::get_table) {
    return select(managed, kind, now, selection);
  }
  const bool adds = header.method == MadMethod::set;
  const Query& query = selection.query();
  const auto show = [&](const auto& record) { put(selection, record); };
  if (adds || header.method == MadMethod::remove) {
    if (kind == RecordKind::service) return change_service(managed, query, adds, now).map(show);
    if (kind == RecordKind::member) {
      return (adds ? groups_.join(managed, query) : groups_.leave(query)).map(show);
    }
  }
  return tl::unexpected(AdministrationStatus::unsupported);
}

OrRefusal<> Administrator::select(const ManagedSubnet& managed, RecordKind kind, Instant now,
                                  Selection& selection) {
  if (kind == RecordKind::path) return select_paths(managed, selection);
  // It takes none, so it has none.
  if (kind == RecordKind::subscription) return {};
  if (kind == RecordKind::class_info) {
    put(selection, wire::ClassInfo{.class_version = wire::administration_version,
                                   .capabilities = offered_features});
  } else if (kind == RecordKind::member) {
    groups_.select(selection);
  } else if (kind == RecordKind::service) {
    for (auto& entry : services_)
      selection.offer([&](auto& io) { entry.second.record.layout(io); });
  } else if (!select_descriptions(managed, kind, now, selection)) {
    return tl::unexpected(AdministrationStatus::unsupported);
  }
  return {};
}

OrRefusal<ServiceRecord> Administrator::change_service(const ManagedSubnet& managed,
                                                       const Query& query, bool adds, Instant now) {
  auto record = wire::unpack_from<ServiceRecord>(query.record);
  if (!query.has(ServiceRecord::has_identity)) {
    return tl::unexpected(AdministrationStatus::too_few_components);
  }
  const std::tuple key(record.id, record.port, record.pkey);
  if (!adds) {
    const auto removed = services_.extract(key);
    if (!removed) return tl::unexpected(AdministrationStatus::no_records);
    return removed.mapped().record;
  }
  if (managed.port_with(record.port) == nullptr) {
    return tl::unexpected(AdministrationStatus::invalid_gid);
  }
  if (services_.size() == max_services && !services_.contains(key)) {
    return tl::unexpected(AdministrationStatus::no_resources);
  }
  if (!query.has(ServiceRecord::has_lease)) record.lease_seconds = ServiceRecord::for_ever;
  services_[key] = {record, record.lease_seconds == ServiceRecord::for_ever
                                ? never
                                : now + std::chrono::seconds(record.lease_seconds)};
  return record;
}

}  // namespace softhca::subnet
