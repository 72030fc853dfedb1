// The commands that concern no object. Each capability that is set commits UCX to a path from which
// it cannot go back, so only what works is here.
#include "model/mlx5/devx/commands.hpp"
#include "model/mlx5/formats.hpp"

namespace softhca::model::mlx5::devx {
namespace {

enum class Page : std::uint8_t { general = 0, paging = 2, atomics = 3, more_general = 0x20 };

unsigned log_below(std::uint64_t count) { return static_cast<unsigned>(std::bit_width(count)) - 1; }

void describe_sizes(adapter::Adapter& adapter, const Answer& page) {
  const adapter::Limits& limits = adapter.limits();
  const unsigned log_depth = log_below(limits.initiator_depth);
  page.set({0x30, 16}, adapter.state().index)                     // vhca_id
      .set({0x6b, 5}, log_below(max_copy))                        // log_dma_mmo_max_size
      .set({0x80, 8}, log_below(max_ring_entries))                // log_max_srq_sz
      .set({0x88, 8}, log_below(max_ring_entries))                // log_max_qp_sz
      .set({0x9b, 5}, log_below(adapter.qp_numbers.size()))       // log_max_qp
      .set({0xab, 5}, log_below(adapter.srq_numbers.size()))      // log_max_srq
      .set({0xc8, 8}, log_below(limits.cq_entries + 1))           // log_max_cq_sz
      .set({0xdb, 5}, log_below(adapter.cq_numbers.size()))       // log_max_cq
      .set({0xea, 6}, log_below(adapter.key_numbers.size()))      // log_max_mkey
      .set({0x100, 8}, memory::max_indirection)                   // max_indirection
      .set({0x11a, 6}, log_below(memory::max_key_parts))          // log_max_klm_list_size
      .set({0x12a, 6}, log_depth)                                 // log_max_ra_req_dc
      .set({0x13a, 6}, log_depth)                                 // log_max_ra_res_dc
      .set({0x14a, 6}, log_depth)                                 // log_max_ra_req_qp
      .set({0x15a, 6}, log_depth)                                 // log_max_ra_res_qp
      .set({0x1ab, 5}, limits.ack_delay)                          // local_ca_ack_delay
      .set({0x1b8, 8}, adapter.ports().size())                    // num_ports
      .set({0x1c3, 5}, log_below(limits.max_message))             // log_max_msg
      .set({0x258, 8}, log_below(page_size()))                    // log_pg_sz
      .set({0x290, 16}, max_send_entry)                           // max_wqe_sz_sq
      .set({0x2b0, 16}, max_receive_entry)                        // max_wqe_sz_rq
      .set({0x2d0, 16}, max_send_entry)                           // max_wqe_sz_sq_dc
      .set({0x32b, 5}, log_below(adapter.domain_numbers.size()))  // log_max_pd
      .set({0x383, 5}, log_below(adapter.srq_numbers.size()))     // log_max_rmp
      .set({0x3db, 5}, log_below(max_ring_entries))               // log_max_wq_sz
      .set({0x4c0, 32}, 1000)                                     // device_frequency_mhz
      .set({0x4e0, 32}, 1000 * 1000);                             // device_frequency_khz
}

void describe_features(adapter::Adapter& adapter, const Answer& page) {
  for (const unsigned bit : {
           0x20U,   // hca_cap_2
           0xe8U,   // relaxed_ordering_write
           0xf8U,   // dump_fill_mkey
           0x108U,  // fixed_buffer_size
           0x153U,  // dma_mmo_sq
           0x1a8U,  // device_memory
           0x1ffU,  // cqe_version
           0x200U,  // compact_address_vector
           0x21aU,  // dct
           0x21eU,  // atomic
           0x220U,  // cq_oi
           0x222U,  // cq_moderation
           0x227U,  // pg
           0x118U,  // umr_extended_translation_offset
           0x228U,  // block_lb_mc
           0x23dU,  // ud
           0x23eU,  // uc
           0x23fU,  // rc
       }) {
    page.set({bit, 1}, true);
  }
  const bool ethernet = adapter.ports().front().ethernet();
  page.set({0x1b6, 2}, ethernet)                                       // port_type
      .set({0x21d, 1}, ethernet)                                       // roce
      .set({0x400, 64}, 1ULL << general_object::reserved_qp_numbers);  // general_obj_types
}

/// In both schemes. UCX makes DEVX QPs only where page faults are the memory's business.
void describe_paging(const Answer& page) {
  constexpr unsigned every_operation = 0b111111;
  for (const unsigned scheme : {0x0U, 0x200U}) {
    // RC, UC, UD, XRC and DC.
    for (unsigned service = 0; service < 5; ++service) {
      page.set({scheme + 0x80 + 0x20 * service, 6}, every_operation);
    }
  }
  page.set({0x600, 1}, true);  // mem_page_fault
}

void describe_atomics(const Answer& page) {
  constexpr unsigned plain_and_masked = 0xf, four_and_eight_bytes = 4 | 8;
  page.set({0x40, 2}, 1)                       // atomic_req_8B_endianness_mode: the host's
      .set({0x46, 1}, true)                    // which it supports
      .set({0x90, 16}, plain_and_masked)       // atomic_operations
      .set({0xb0, 16}, four_and_eight_bytes)   // atomic_size_qp
      .set({0xd0, 16}, four_and_eight_bytes);  // atomic_size_dc
}

/// The pages of features that it lacks are all zero.
void describe(adapter::Adapter& adapter, std::uint32_t which, const Answer& page) {
  if (which == raw(Page::general)) {
    describe_sizes(adapter, page);
    describe_features(adapter, page);
  } else if (which == raw(Page::paging)) {
    describe_paging(page);
  } else if (which == raw(Page::atomics)) {
    describe_atomics(page);
  } else if (which == raw(Page::more_general)) {
    page.set({0x93, 5}, general_object::log_reserved_qp_numbers);
  }
}

Result<> describe_port(adapter::Adapter& adapter, Fields command, const Answer& context) {
  // Port 0 is that of an adapter which has only one.
  SOFTHCA_LET(port, adapter.port(std::max(command.get({0x4c, 4}), 1U)));
  context.set({0x110, 4}, port->physical_state())
      .set({0x118, 4}, port->state())
      .set({0x11c, 4}, port->state())
      .set({0x140, 64}, adapter.system_image_guid())
      .set({0x180, 64}, port->record().guid)
      .set({0x1c0, 64}, adapter.state().guid)
      .set({0x200, 32}, port->capabilities())
      .set({0x300, 16}, port->record().lid)
      .set({0x318, 3}, port->link().lid_mask_count)
      .set({0x31b, 5}, port->link().subnet_timeout)
      .set({0x320, 16}, port->subnet_manager())
      .set({0x330, 4}, port->link().manager_level);
  return {};
}

}  // namespace

Result<> query(adapter::Adapter& adapter, Fields command, const Answer& answer) {
  switch (command.get<Command>(head::opcode)) {
    case Command::query_hca_cap:
      // The lowest bit chooses between the present values and the highest, which are the same.
      describe(adapter, command.get(head::modifier) >> 1, answer.from(head::end));
      return {};
    case Command::query_hca_vport_context:
      return describe_port(adapter, command, answer.from(head::end));
    // All zero: its port is not bonded.
    case Command::query_lag: return {};
    default: return refuse_opcode(command);
  }
}

}  // namespace softhca::model::mlx5::devx
