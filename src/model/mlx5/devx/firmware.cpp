// The names of the firmware's commands, and how it refuses one.
#include "base/big_endian.hpp"
#include "model/mlx5/devx/commands.hpp"

namespace softhca::model::mlx5::devx {
namespace {

/// No pointers, which every program would have to relocate.
struct Name {
  std::uint16_t opcode;
  std::array<char, 32> text;
};

// Those that DEVX lets a program give.
constexpr auto names = std::to_array<Name>({
    {0x100, {"QUERY_HCA_CAP"}},
    {0x109, {"SET_HCA_CAP"}},
    {0x10d, {"NOP"}},
    {0x200, {"CREATE_MKEY"}},
    {0x201, {"QUERY_MKEY"}},
    {0x301, {"CREATE_EQ"}},
    {0x400, {"CREATE_CQ"}},
    {0x402, {"QUERY_CQ"}},
    {0x403, {"MODIFY_CQ"}},
    {0x500, {"CREATE_QP"}},
    {0x502, {"RST2INIT_QP"}},
    {0x503, {"INIT2RTR_QP"}},
    {0x504, {"RTR2RTS_QP"}},
    {0x505, {"RTS2RTS_QP"}},
    {0x506, {"SQERR2RTS_QP"}},
    {0x507, {"2ERR_QP"}},
    {0x50a, {"2RST_QP"}},
    {0x50b, {"QUERY_QP"}},
    {0x50c, {"SQD_RTS_QP"}},
    {0x50e, {"INIT2INIT_QP"}},
    {0x600, {"CREATE_PSV"}},
    {0x700, {"CREATE_SRQ"}},
    {0x705, {"CREATE_XRC_SRQ"}},
    {0x710, {"CREATE_DCT"}},
    {0x712, {"DRAIN_DCT"}},
    {0x713, {"QUERY_DCT"}},
    {0x717, {"CREATE_XRQ"}},
    {0x726, {"SET_XRQ_DC_PARAMS_ENTRY"}},
    {0x752, {"QUERY_ESW_VPORT_CONTEXT"}},
    {0x754, {"QUERY_NIC_VPORT_CONTEXT"}},
    {0x760, {"QUERY_ROCE_ADDRESS"}},
    {0x762, {"QUERY_HCA_VPORT_CONTEXT"}},
    {0x770, {"QUERY_VPORT_COUNTER"}},
    {0x771, {"ALLOC_Q_COUNTER"}},
    {0x773, {"QUERY_Q_COUNTER"}},
    {0x782, {"CREATE_SCHEDULING_ELEMENT"}},
    {0x800, {"ALLOC_PD"}},
    {0x805, {"ACCESS_REG"}},
    {0x806, {"ATTACH_TO_MCG"}},
    {0x80e, {"ALLOC_XRCD"}},
    {0x816, {"ALLOC_TRANSPORT_DOMAIN"}},
    {0x842, {"QUERY_LAG"}},
    {0x900, {"CREATE_TIR"}},
    {0x904, {"CREATE_SQ"}},
    {0x905, {"MODIFY_SQ"}},
    {0x908, {"CREATE_RQ"}},
    {0x90c, {"CREATE_RMP"}},
    {0x90d, {"MODIFY_RMP"}},
    {0x90f, {"QUERY_RMP"}},
    {0x912, {"CREATE_TIS"}},
    {0x913, {"MODIFY_TIS"}},
    {0x915, {"QUERY_TIS"}},
    {0x916, {"CREATE_RQT"}},
    {0x930, {"CREATE_FLOW_TABLE"}},
    {0x933, {"CREATE_FLOW_GROUP"}},
    {0x936, {"SET_FLOW_TABLE_ENTRY"}},
    {0x939, {"ALLOC_FLOW_COUNTER"}},
    {0x93d, {"ALLOC_PACKET_REFORMAT_CONTEXT"}},
    {0x940, {"ALLOC_MODIFY_HEADER_CONTEXT"}},
    {0xa00, {"CREATE_GENERAL_OBJECT"}},
    {0xa01, {"MODIFY_GENERAL_OBJECT"}},
    {0xa02, {"QUERY_GENERAL_OBJECT"}},
    {0xb00, {"SYNC_STEERING"}},
    {0xb16, {"ALLOW_OTHER_VHCA_ACCESS"}},
});

enum class Verdict : std::uint8_t {
  internal_error = 0x1,
  bad_opcode = 0x2,
  bad_parameter = 0x3,
  bad_resource = 0x5,
  resource_busy = 0x6,
  over_limit = 0x8,
  bad_qp_state = 0x10,
  bad_input_length = 0x50,
};

/// Empty for what the kernel refuses before the firmware sees it.
std::optional<Verdict> verdict_on(const Reason& reason) {
  using namespace reasons;
  if (const auto lacking = reason.as<Unsupported>()) {
    if (lacking->what == Quantity::firmware_feature) return std::nullopt;
    return lacking->what == Quantity::opcode ? Verdict::bad_opcode : Verdict::bad_parameter;
  }
  if (reason.is<Injected>()) {
    return reason.error_number() == EREMOTEIO ? std::optional(Verdict::internal_error)
                                              : std::nullopt;
  }
  if (reason.is<UnknownHandle>() || reason.is<SystemError>() || reason.is<DeviceFailed>() ||
      reason.is<FirmwareCommandsOff>() || reason.error_number() == EFAULT) {
    return std::nullopt;
  }
  if (reason.is<NoSuchObject>()) return Verdict::bad_resource;
  if (reason.is<InUse>()) return Verdict::resource_busy;
  if (reason.is<Exhausted>()) return Verdict::over_limit;
  if (reason.is<ShortCommand>()) return Verdict::bad_input_length;
  if (reason.is<WrongCurrentState>() || reason.is<BadTransition>()) return Verdict::bad_qp_state;
  return Verdict::bad_parameter;
}

int report(const Reason& reason, std::span<std::byte> answer) {
  const std::optional<Verdict> verdict = verdict_on(reason);
  if (!verdict) return reason.error_number();
  // A real syndrome names the place in the firmware that has refused.
  Bytes start;
  Answer(start).set(head::status, *verdict).set(head::syndrome, 0x50f700U | raw(*verdict));
  std::copy_n(start.begin(), std::min(start.size(), answer.size()), answer.begin());
  return EREMOTEIO;
}

std::uint16_t opcode_in(ByteView command) { return load_prefix<Be16>(command).get(); }

std::string_view name_of(std::uint16_t opcode) {
  const auto* found = std::ranges::find(names, opcode, &Name::opcode);
  return found != names.end() ? found->text.data() : "";
}

}  // namespace

constinit const adapter::Firmware firmware{opcode_in, name_of, report};

tl::unexpected<Reason> refuse_opcode(Fields command) {
  return refuse(reasons::Unsupported{Quantity::opcode, command.get(head::opcode)});
}

}  // namespace softhca::model::mlx5::devx
