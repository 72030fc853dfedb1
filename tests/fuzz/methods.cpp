// A series of ioctl messages, of the core's methods and a model's own. DEVX commands are among
// them.
//
// Sources: the daemon
#include "abi/uverbs/methods.hpp"

#include <rdma/mlx5_user_ioctl_cmds.h>
#include <rdma/rdma_user_ioctl_cmds.h>

#include "fuzz/client.hpp"
#include "fuzz/script.hpp"
#include "model/mlx5/devx/layouts.hpp"

namespace softhca {
namespace {

using adapter::Attribute;
using adapter::Method;
using Role = Attribute::Role;
namespace devx = model::mlx5::devx;

/// A program that calls methods, and remembers the handles and numbers that it gets.
class Caller {
 public:
  Caller(Script& script, std::size_t adapter)
      : script_(script), model_(model::get(*model::find(fuzzed_models.at(adapter)))) {
    client_.attach();
    file_ = client_.open("uverbs" + std::to_string(adapter));
    for (const uverbs::CoreMethod& core : uverbs::core_methods()) methods_.push_back(&core.method);
    for (const Method& own : model_.methods()) {
      // Firmware commands have the most to go wrong.
      methods_.insert(methods_.end(), own.firmware != nullptr ? 8 : 1, &own);
    }
  }

  /// Chance would hardly ever get as far as a QP.
  void make_objects() {
    const std::uint64_t address = 1U << 26, length = 1U << 24;
    if (const Method* method = find("mlx5dv_devx_umem_reg")) {
      call(*method, {{MLX5_IB_ATTR_DEVX_UMEM_REG_ADDR, to_bytes(address)},
                     {MLX5_IB_ATTR_DEVX_UMEM_REG_LEN, to_bytes(length)}});
      umem_ = known_.back();
      const auto create = [&](devx::Command opcode) {
        call(*find("mlx5dv_devx_obj_create"),
             {{MLX5_IB_ATTR_DEVX_OBJ_CREATE_CMD_IN, usual_command(opcode)}});
        return known_.back();
      };
      domain_ = create(devx::Command::alloc_pd);
      cq_ = create(devx::Command::create_cq);
      srq_ = create(devx::Command::create_rmp);
      qp_ = create(devx::Command::create_qp);
    }
    mutates_ = true;
  }

  void call_any() { call(*methods_.at(script_.below(methods_.size())), {}); }

 private:
  const Method* find(std::string_view verb) const {
    const auto found = std::ranges::find(methods_, verb, &Method::verb);
    return found != methods_.end() ? *found : nullptr;
  }

  Bytes usual_command(devx::Command opcode) const {
    using namespace devx;
    Bytes bytes(context_command_end / 8 + 64);
    const Answer command(bytes);
    command.set(head::opcode, opcode);
    if (opcode == Command::create_cq) {
      command.set(cqc::umem, umem_)
          .from(cqc::start)
          .set(cqc::record_umem, umem_)
          .set(cqc::log_size, 4);
    } else if (opcode == Command::create_rmp) {
      command.from(rmpc::start)
          .set(rmpc::umem, umem_)
          .set(rmpc::record_umem, umem_)
          .set(rmpc::domain, domain_)
          .set(rmpc::log_stride, 5)
          .set(rmpc::log_size, 4);
    } else if (opcode == Command::create_dct) {
      command.from(dctc::start)
          .set(dctc::domain, domain_)
          .set(dctc::cq, cq_)
          .set(dctc::srq, srq_)
          .set(dctc::mtu, 3);
    } else if (opcode == Command::create_mkey) {
      command.from(mkc::start)
          .set(mkc::domain, domain_)
          .set(mkc::low_mode, mkc::Mode::list)
          .set(mkc::capacity, 4);
    } else {
      command.set(head::number, qp_)
          .set(qpc::umem, umem_)
          .from(qpc::start)
          .set(qpc::record_umem, umem_)
          .set(qpc::domain, domain_)
          .set(qpc::send_cq, cq_)
          .set(qpc::receive_cq, cq_)
          .set(qpc::srq, srq_)
          .set(qpc::mtu, 3)
          .set(qpc::migration, 3)
          .from(qpc::path)
          .set(ads::port, 1);
    }
    return bytes;
  }

  Bytes firmware_command() {
    using enum devx::Command;
    constexpr std::array opcodes{query_hca_cap,
                                 create_mkey,
                                 create_cq,
                                 create_qp,
                                 reset_to_init,
                                 init_to_rtr,
                                 rtr_to_rts,
                                 rts_to_rts,
                                 to_error,
                                 to_reset,
                                 query_qp,
                                 create_dct,
                                 query_hca_vport_context,
                                 alloc_pd,
                                 create_rmp,
                                 create_general_object};
    Bytes command = usual_command(opcodes.at(script_.below(opcodes.size())));
    for (unsigned left = script_.below(6); left != 0; --left) {
      const std::size_t at = script_.take<std::uint16_t>() % command.size();
      command[at] = script_.take<std::byte>();
    }
    if (script_.below(16) == 15) command.resize(script_.below(256));
    return command;
  }

  Bytes value_for(const Method& method, const Attribute& attribute) {
    switch (attribute.role) {
      case Role::number:
      case Role::handle:
      case Role::descriptor: return script_.fields(attribute.size, known_);
      case Role::provider_input:
        if (method.firmware != nullptr) return firmware_command();
        [[fallthrough]];
      case Role::bytes: return script_.fields(2 * std::size_t{script_.below(48)}, known_);
      case Role::provider_output: return Bytes(16 + std::size_t{script_.below(256)} * 8);
      default: return Bytes(attribute.size);
    }
  }

  /// What is not `given` comes from the script, once that has its say.
  void call(const Method& method, std::map<std::uint16_t, Bytes> given) {
    Bytes message(sizeof(ib_uverbs_ioctl_hdr));
    for (const Attribute& known : method.attributes) {
      if (mutates_ && script_.below(known.mandatory ? 64 : 2) == 1) continue;
      if (!given.contains(known.id)) {
        given[known.id] = mutates_ ? value_for(method, known)
                                   : Bytes(known.role == Role::provider_output ? 16 : known.size);
      }
      const Bytes& value = given[known.id];
      const bool is_output = known.role == Role::output || known.role == Role::provider_output;
      ib_uverbs_attr attribute{.attr_id = known.id};
      if (is_output || known.role <= Role::provider_input)
        attribute.len = static_cast<std::uint16_t>(value.size());
      attribute.data = is_output || value.size() > 8 ? address_of(value.data())
                                                     : load_prefix<std::uint64_t>(value);
      message.insert(message.end(), bytes_in(attribute).begin(), bytes_in(attribute).end());
    }
    const std::size_t count =
        (message.size() - sizeof(ib_uverbs_ioctl_hdr)) / sizeof(ib_uverbs_attr);
    store(message.data(), std::array{static_cast<std::uint16_t>(message.size()), method.object,
                                     method.id, static_cast<std::uint16_t>(count)});
    store(&message[offsetof(ib_uverbs_ioctl_hdr, driver_id)],
          std::uint32_t{model_.identity().driver_id});
    Result<Bytes> gathered = uverbs::gather(message.data(), model_);
    if (!gathered) return;
    // The daemon cannot count on the preload library.
    if (mutates_ && script_.below(8) == 7) {
      gathered->at(script_.take<std::uint16_t>() % gathered->size()) = script_.take<std::byte>();
      gathered->resize(gathered->size() - script_.below(2) * script_.below(32));
      client_.write(file_, {bytes_in(prefix_), *gathered});
      return;
    }
    const control::Message reply = client_.write(file_, {bytes_in(prefix_), *gathered});
    if (reply.header.error != 0) return;
    if (reply.header.other_file != control::FileId::none)
      prefix_.event_file = reply.header.other_file;
    const ByteView response = ByteView(reply.body).subspan(sizeof(uverbs::ResponsePrefix));
    const uverbs::Command command = uverbs::decode(*gathered, model_).value();
    uverbs::scatter(command, response, message.data());
    known_.push_back(load_prefix<std::uint32_t>(response));
    if (method.firmware != nullptr) {
      known_.push_back(
          devx::Fields(response.subspan(command.response.core_size)).get(devx::head::number));
    }
  }

  Script& script_;
  const adapter::Model& model_;
  Client client_;
  control::FileId file_{};
  uverbs::CommandPrefix prefix_{.doorbell_pages = 1U << 24, .queue_address = 1U << 28};
  std::vector<const Method*> methods_;
  std::vector<std::uint32_t> known_{0x10000, UINT32_MAX};
  std::uint32_t umem_ = 0, domain_ = 0, cq_ = 0, srq_ = 0, qp_ = 0;
  bool mutates_ = false;
};

}  // namespace

void fuzz(ByteView input) {
  Script script(input);
  {
    const auto with_devx = static_cast<std::size_t>(
        std::ranges::find(fuzzed_models, std::string_view("mlx5")) - fuzzed_models.begin());
    Caller caller(script, script.below(4) != 3 ? with_devx : script.below(fuzzed_models.size()));
    caller.make_objects();
    while (!script.over()) caller.call_any();
  }
  Client::require_others_served();
}

}  // namespace softhca
