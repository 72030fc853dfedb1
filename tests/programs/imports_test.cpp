// Sharing a device's domains, regions and memory with another process.
#include <sys/socket.h>

#include <cstring>

#include "programs/support/direct.hpp"

namespace programs::imports_test {
namespace {

using AnImport = Mlx5Test;

struct Handles {
  std::uint32_t domain, region, memory;
  std::uint64_t address;
};

/// One byte, and a descriptor with it.
struct Parcel {
  Parcel() { *CMSG_FIRSTHDR(&message) = {CMSG_LEN(sizeof(int)), SOL_SOCKET, SCM_RIGHTS}; }
  int& descriptor() { return *reinterpret_cast<int*>(&control[CMSG_LEN(0)]); }

  char byte = 0;
  iovec data{&byte, 1};
  alignas(cmsghdr) std::array<char, CMSG_SPACE(sizeof(int))> control{};
  msghdr message{.msg_iov = &data,
                 .msg_iovlen = 1,
                 .msg_control = control.data(),
                 .msg_controllen = control.size()};
};

void hand_over(const Pipe& pipe, const ibv_context* context, const Handles& handles) {
  Parcel parcel;
  parcel.descriptor() = context->cmd_fd;
  ASSERT_EQ(::sendmsg(pipe.descriptor, &parcel.message, 0), 1);
  pipe.send(handles);
}

int take_descriptor(const Pipe& pipe) {
  Parcel parcel;
  must(::recvmsg(pipe.descriptor, &parcel.message, 0) == 1 ? 0 : -1);
  return parcel.descriptor();
}

/// A QP in an imported domain, which writes to itself.
class Importer {
 public:
  Importer(int descriptor, std::uint32_t domain)
      : context(own(ibv_import_device(descriptor))), pd(ibv_import_pd(context.get(), domain)) {
    must(pd != nullptr ? 0 : -1);
    region = own(ibv_reg_mr(pd, memory.data(), page, full_access));
    cq_ = own(ibv_create_cq(context.get(), 4, nullptr, nullptr, 0));
    ibv_qp_init_attr shape{
        .send_cq = cq_.get(), .recv_cq = cq_.get(), .cap = {4, 4, 1, 1}, .qp_type = IBV_QPT_RC};
    qp = own(ibv_create_qp(pd, &shape));
    QpAddress self = like_.qp.address();
    self.number = qp->qp_num;
    for (QpChange step : {like_.qp.to_init(), like_.qp.to_rtr(self), like_.qp.to_rts()}) {
      must(ibv_modify_qp(qp.get(), &step.attributes, step.mask));
    }
  }
  Importer(const Importer&) = delete;
  ~Importer() { ibv_unimport_pd(pd); }

  ibv_wc_status write(const ibv_sge& from, Remote to) const {
    const Request request{IBV_WR_RDMA_WRITE, {from}, to};
    ibv_send_wr posted = like_.qp.work_request(request), *bad = nullptr;
    must(ibv_post_send(qp.get(), &posted, &bad));
    return next_completion(cq_.get()).status;
  }

  Owned<ibv_context> context;
  ibv_pd* pd;
  Mapping memory{page};
  Owned<ibv_mr> region;

 private:
  Side like_;
  Owned<ibv_cq> cq_;

 public:
  Owned<ibv_qp> qp;
};

TEST_F(AnImport, OverASocketReachesTheOpenersRegionAndDeviceMemory) {
  Child child([](Pipe& parent) {
    const int descriptor = take_descriptor(parent);
    const auto handles = parent.receive<Handles>();
    const Importer own(descriptor, handles.domain);
    EXPECT_EQ(ibv_import_pd(own.context.get(), handles.region), nullptr);
    ibv_mr* theirs = ibv_import_mr(own.pd, handles.region);
    ASSERT_NE(theirs, nullptr);
    EXPECT_EQ(own.write({handles.address, 100, theirs->lkey}, remote_of(*own.region)),
              IBV_WC_SUCCESS);
    EXPECT_TRUE(holds(own.memory.bytes(0, 100), 1));
    EXPECT_EQ(own.write(segment_of(*own.region, 0, 100), {handles.address + 100, theirs->rkey}),
              IBV_WC_SUCCESS);
    ibv_unimport_mr(theirs);

    ibv_dm* memory = ibv_import_dm(own.context.get(), handles.memory);
    ASSERT_NE(memory, nullptr);
    must(ibv_memcpy_to_dm(memory, 0, own.memory.data(), 64));
    ibv_unimport_dm(memory);
    parent.notify();
    parent.await();
  });
  const Device device;
  const Buffer buffer(device, page);
  fill(buffer.bytes(0, 100), 1);
  ibv_alloc_dm_attr wanted{.length = 64};
  ibv_dm* memory = ibv_alloc_dm(device.context(), &wanted);
  ASSERT_NE(memory, nullptr);
  hand_over(child, device.context(),
            {device.pd()->handle, buffer.region->handle, memory->handle, buffer.remote().address});
  child.await();
  EXPECT_TRUE(holds(buffer.bytes(100, 100), 1));
  must(ibv_memcpy_from_dm(buffer.data() + 200, memory, 0, 64));
  EXPECT_TRUE(holds(buffer.bytes(200, 64), 1));
  EXPECT_EQ(ibv_free_dm(memory), 0);
  child.notify();
  child.join();
}

TEST_F(AnImport, KeepsItsDomainWhenTheOpenerIsKilled) {
  Child opener([](Pipe& parent) {
    const Device device;
    hand_over(parent, device.context(), {device.pd()->handle});
    parent.await();
    EXPECT_EQ(ibv_dealloc_pd(device.pd()), EBUSY);
    parent.notify();
    ::pause();
  });
  const int descriptor = take_descriptor(opener);
  const Importer own(descriptor, opener.receive<Handles>().domain);
  opener.notify();
  opener.await();
  opener.kill();
  const Mapping later(page);
  const auto region = programs::own(ibv_reg_mr(own.pd, later.data(), page, full_access));
  fill(own.memory.bytes(), 1);
  EXPECT_EQ(own.write(segment_of(*own.region, 0, page), remote_of(*region)), IBV_WC_SUCCESS);
  EXPECT_TRUE(holds(later.bytes(), 1));
}

TEST_F(AnImport, InTheChildOfAForkMayDeregisterAndPostDirectly) {
  const auto context = open_device(any_port().device);
  const auto domain = own(ibv_alloc_pd(context.get()));
  const Mapping memory(page);
  ibv_mr* region = ibv_reg_mr(domain.get(), memory.data(), page, full_access);
  ASSERT_NE(region, nullptr);
  in_child([&] {
    const Importer own(::dup(context->cmd_fd), domain->handle);
    DirectQp(own.qp.get()).post(Wqe(MLX5_OPCODE_NOP));
    EXPECT_EQ(opcode_of(DirectCq(own.qp->send_cq).next()), MLX5_CQE_REQ);
  });
  in_child([&] {
    const Importer own(::dup(context->cmd_fd), domain->handle);
    ibv_mr* imported = ibv_import_mr(own.pd, region->handle);
    ASSERT_NE(imported, nullptr);
    EXPECT_EQ(ibv_dereg_mr(imported), 0);
    EXPECT_EQ(own.write(segment_of(*region, 0, 8), remote_of(*own.region)), IBV_WC_LOC_PROT_ERR);
  });
  // The domain is then free to go.
  ibv_unimport_mr(region);
}

}  // namespace
}  // namespace programs::imports_test
