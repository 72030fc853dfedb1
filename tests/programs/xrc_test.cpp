// XRC: domains shared through a file, one target QP for the SRQs of several processes.
#include <fcntl.h>

#include "programs/support/features.hpp"

namespace programs::xrc_test {
namespace {

ibv_xrcd* open_domain(const Device& device, int file, int flags) {
  ibv_xrcd_init_attr shape{IBV_XRCD_INIT_ATTR_FD | IBV_XRCD_INIT_ATTR_OFLAGS, file, flags};
  return ibv_open_xrcd(device.context(), &shape);
}

ibv_qp* open_target(ibv_xrcd* domain, std::uint32_t number) {
  ibv_qp_open_attr shape{
      .comp_mask = IBV_QP_OPEN_ATTR_NUM | IBV_QP_OPEN_ATTR_XRCD | IBV_QP_OPEN_ATTR_TYPE,
      .qp_num = number,
      .xrcd = domain,
      .qp_type = IBV_QPT_XRC_RECV};
  return ibv_open_qp(domain->context, &shape);
}

bool opens_targets(const Port& port) {
  const Device device(port);
  // libmlx5 crashes when it destroys a QP that it has opened.
  if (is_model(device, "mlx5")) return false;
  const auto domain = own(open_domain(device, -1, O_CREAT));
  return error_of(open_target(domain.get(), 0)) != EOPNOTSUPP;
}

Owned<ibv_qp> create_target(ibv_xrcd* domain) {
  ibv_qp_init_attr_ex shape{
      .qp_type = IBV_QPT_XRC_RECV, .comp_mask = IBV_QP_INIT_ATTR_XRCD, .xrcd = domain};
  return own(ibv_create_qp_ex(domain->context, &shape));
}

/// With the masks of RC, as the stock programs do.
void connect_to(const Device& device, ibv_qp* qp, std::uint32_t peer) {
  const QueuePair pattern(device);
  for (QpChange step :
       {pattern.to_init(), pattern.to_rtr({device.address(), peer, pattern.first_psn}),
        pattern.to_rts(impatient)}) {
    must(ibv_modify_qp(qp, &step.attributes, step.mask));
  }
}

/// What a sender has to know of a receiver.
struct Mailbox {
  std::uint32_t srq = 0;
  Remote memory;
};

struct Receiver {
  Receiver(const Port& port, int file)
      : device(port),
        buffer(device, 4 * page),
        domain(own(open_domain(device, file, O_CREAT))),
        cq(device.create_cq()) {
    ibv_srq_init_attr_ex shape{.attr = {.max_wr = 8, .max_sge = 1},
                               .comp_mask = IBV_SRQ_INIT_ATTR_TYPE | IBV_SRQ_INIT_ATTR_XRCD |
                                            IBV_SRQ_INIT_ATTR_CQ | IBV_SRQ_INIT_ATTR_PD,
                               .srq_type = IBV_SRQT_XRC,
                               .pd = device.pd(),
                               .xrcd = domain.get(),
                               .cq = cq.get()};
    srq = own(ibv_create_srq_ex(device.context(), &shape));
    must(ibv_get_srq_num(srq.get(), &mailbox.srq));
    mailbox.memory = buffer.remote(3 * page);
  }

  void receive(std::uint64_t id) const {
    ibv_sge segment = buffer.segment(0, 3 * page);
    ibv_recv_wr request{.wr_id = id, .sg_list = &segment, .num_sge = 1};
    ibv_recv_wr* refused = nullptr;
    must(ibv_post_srq_recv(srq.get(), &request, &refused));
  }

  Device device;
  Buffer buffer;
  Owned<ibv_xrcd> domain;
  Owned<ibv_cq> cq;
  Owned<ibv_srq> srq;
  Mailbox mailbox;
};

struct Sender {
  explicit Sender(const Port& port)
      : device(port), buffer(device, 3 * page), cq(device.create_cq()) {
    ibv_qp_init_attr_ex shape{.send_cq = cq.get(),
                              .cap = {.max_send_wr = 8, .max_send_sge = 1},
                              .qp_type = IBV_QPT_XRC_SEND,
                              .comp_mask = IBV_QP_INIT_ATTR_PD,
                              .pd = device.pd()};
    qp = own(ibv_create_qp_ex(device.context(), &shape));
    fill(buffer.bytes(), 1);
  }

  void connect(const Device& other, ibv_qp* target) const {
    connect_to(device, qp.get(), target->qp_num);
    connect_to(other, target, qp->qp_num);
  }

  ibv_wc_status execute(const Mailbox& to, std::size_t length,
                        ibv_wr_opcode opcode = IBV_WR_SEND) const {
    ibv_sge segment = buffer.segment(0, length);
    ibv_send_wr request{
        .sg_list = &segment, .num_sge = 1, .opcode = opcode, .send_flags = IBV_SEND_SIGNALED};
    request.wr.rdma = {to.memory.address, to.memory.key};
    if (opcode == IBV_WR_ATOMIC_FETCH_AND_ADD) {
      request.wr.atomic = {to.memory.address, 2, 0, to.memory.key};
    }
    request.qp_type.xrc.remote_srqn = to.srq;
    ibv_send_wr* refused = nullptr;
    must(ibv_post_send(qp.get(), &request, &refused));
    return next_completion(cq.get()).status;
  }

  Device device;
  Buffer buffer;
  Owned<ibv_cq> cq;
  Owned<ibv_qp> qp;
};

class XrcTest : public CapabilityTest<IBV_DEVICE_XRC> {
 protected:
  ~XrcTest() override { ::close(file); }

  const int file = ::memfd_create("domain", 0);
};

SCENARIO_SUITE(Xrc, XrcTest);

TEST_P(Xrc, AFileNamesOneDomainForAsLongAsAnybodyHasItOpen) {
  const Device device(port);
  EXPECT_EQ(error_of(open_domain(device, file, 0)), EAGAIN);
  auto domain = own(open_domain(device, file, O_CREAT | O_EXCL));
  in_child([&] {
    const Device other(port);
    EXPECT_EQ(error_of(open_domain(other, file, O_CREAT | O_EXCL)), EINVAL);
    EXPECT_EQ(error_of(open_domain(other, file, 0)), 0);
  });
  auto target = create_target(domain.get());
  // libqedr frees a domain that it has failed to close.
  if (!is_model(Device(port), "qedr")) {
    EXPECT_EQ(ibv_close_xrcd(domain.get()), EBUSY);
  }
  target.reset();
  domain.reset();
  EXPECT_EQ(error_of(open_domain(device, file, 0)), EAGAIN);
  EXPECT_EQ(error_of(open_domain(device, 1'000'000, O_CREAT)), EBADF);
}

TEST_P(Xrc, OneTargetServesTheSrqsAndMemoryOfSeveralProcesses) {
  Child other([&](Pipe& parent) {
    const Receiver there(port, file);
    there.receive(2);
    parent.send(there.mailbox);
    const auto target = parent.receive<std::uint32_t>();
    const ibv_wc arrival = expect_completion(there.cq.get(), 2);
    EXPECT_EQ(arrival.qp_num, target);
    EXPECT_EQ(arrival.byte_len, 3 * page);
    EXPECT_TRUE(holds(there.buffer.bytes(0, 3 * page), 1));
    EXPECT_TRUE(holds(there.buffer.bytes(3 * page), 1));
  });
  const Receiver here(port, file);
  const Sender sender(port);
  const auto target = create_target(here.domain.get());
  if (is_model(here.device, "mlx4")) {
    EXPECT_NE(target->qp_num & 1U << 23, 0U);
  }
  sender.connect(here.device, target.get());
  const auto there = other.receive<Mailbox>();
  here.receive(1);
  EXPECT_EQ(sender.execute(there, page, IBV_WR_RDMA_WRITE), IBV_WC_SUCCESS);
  EXPECT_EQ(sender.execute(there, 3 * page), IBV_WC_SUCCESS);
  EXPECT_EQ(sender.execute(here.mailbox, 100), IBV_WC_SUCCESS);
  EXPECT_EQ(expect_completion(here.cq.get(), 1).byte_len, 100U);
  EXPECT_TRUE(here.buffer.holds_only(0, 100, 1));

  here.buffer.word(3 * page) = 40;
  EXPECT_EQ(sender.execute(here.mailbox, 8, IBV_WR_ATOMIC_FETCH_AND_ADD), IBV_WC_SUCCESS);
  EXPECT_EQ(sender.buffer.word(), 40U);
  EXPECT_EQ(sender.execute(here.mailbox, 8, IBV_WR_RDMA_READ), IBV_WC_SUCCESS);
  EXPECT_EQ(sender.buffer.word(), 42U);
  // The SRQ decides the protection domain.
  EXPECT_EQ(sender.execute({here.mailbox.srq, there.memory}, 8, IBV_WR_RDMA_WRITE),
            IBV_WC_REM_ACCESS_ERR);
  other.send(target->qp_num);
}

TEST_P(Xrc, AnOpenedTargetOutlivesTheProcessThatMadeIt) {
  if (!opens_targets(port)) GTEST_SKIP() << "the provider cannot open a QP";
  Child creator([&](Pipe& parent) {
    const Receiver there(port, file);
    const auto target = create_target(there.domain.get());
    connect_to(there.device, target.get(), parent.receive<std::uint32_t>());
    parent.send(target->qp_num);
    parent.await();
  });
  const Receiver here(port, file);
  const Sender sender(port);
  creator.send(sender.qp->qp_num);
  const auto number = creator.receive<std::uint32_t>();
  auto opened = own(open_target(here.domain.get(), number));
  creator.kill();

  connect_to(sender.device, sender.qp.get(), number);
  here.receive(1);
  EXPECT_EQ(sender.execute(here.mailbox, 100), IBV_WC_SUCCESS);
  expect_completion(here.cq.get(), 1);
  opened.reset();
  EXPECT_EQ(error_of(open_target(here.domain.get(), number)), EINVAL);
  EXPECT_EQ(sender.execute(here.mailbox, 100), IBV_WC_RETRY_EXC_ERR);
}

TEST_P(Xrc, ATargetOpensOnlyInItsOwnDomain) {
  if (!opens_targets(port)) GTEST_SKIP() << "the provider cannot open a QP";
  const Receiver here(port, file), stranger(port, -1);
  const auto target = create_target(here.domain.get());
  EXPECT_EQ(error_of(open_target(stranger.domain.get(), target->qp_num)), EINVAL);
  EXPECT_EQ(error_of(open_target(here.domain.get(), QueuePair(here.device).number())), EINVAL);
  EXPECT_EQ(ibv_destroy_cq(here.cq.get()), EBUSY);
}

TEST_P(Xrc, AnSrqOfAnotherDomainIsAnInvalidRequestThatEveryHolderHearsOf) {
  if (!opens_targets(port)) GTEST_SKIP() << "the provider cannot open a QP";
  const Receiver here(port, file), neighbour(port, file), stranger(port, -1);
  const Sender sender(port);
  const auto target = create_target(here.domain.get());
  const auto opened = own(open_target(neighbour.domain.get(), target->qp_num));
  sender.connect(neighbour.device, opened.get());
  stranger.receive(1);
  EXPECT_EQ(sender.execute(stranger.mailbox, 100), IBV_WC_REM_INV_REQ_ERR);
  expect_event(here.device, IBV_EVENT_QP_REQ_ERR, target.get());
  expect_event(neighbour.device, IBV_EVENT_QP_REQ_ERR, opened.get());
  EXPECT_TRUE(is_zero(stranger.buffer.bytes()));
}

}  // namespace
}  // namespace programs::xrc_test
