// Injected failures of verbs, completions, objects, ports and devices.
#include "simulation/testbed.hpp"

namespace softhca::testbed::object_faults_test {
namespace {

class ObjectFaults : public Simulation {
 protected:
  FaultId add(const std::string& spec) const { return fabric.add_fault(spec).value(); }
  void write(std::uint64_t id) const {
    must(both.a.post_send({id, Opcode::write, a.at(0, 8), b.memory.remote(0)}));
  }
  Statuses statuses_of_writes(std::uint64_t count) const {
    for (std::uint64_t id = 1; id <= count; ++id) write(id);
    fabric.run_until_idle();
    return a.statuses();
  }

  const Pair both = pair();
};

TEST_F(ObjectFaults, TheNthCallOfAVerbFailsWithItsErrnoAndChangesNothing) {
  const FaultId fault = add("fail=create_qp,errno=EPERM,nth=2,device=mlx4_0");
  EXPECT_TRUE(b.try_qp({}));
  EXPECT_TRUE(a.try_qp({}));
  const Usage before = a.adapter.usage();
  const auto failed = a.try_qp({});
  EXPECT_EQ(errno_of(failed), EPERM);
  EXPECT_EQ(as<reasons::Injected>(refusal(failed)).fault, raw(fault));
  EXPECT_EQ(a.adapter.usage(), before);
  EXPECT_TRUE(a.try_qp({}));
}

TEST_F(ObjectFaults, AnyWalksThroughEveryStepOfASetUp) {
  const auto set_up = [&]() -> Result<> {
    SOFTHCA_LET(domain, a.adapter.create_domain());
    SOFTHCA_LET(cq, a.adapter.create_cq());
    SOFTHCA_TRY(domain.allocate(64));
    SOFTHCA_LET(qp, domain.create_qp({.type = QpType::ud, .send_cq = cq}));
    SOFTHCA_TRY(qp.make_ready({}));
    return qp.post_receive({});
  };
  for (int nth = 1; nth <= 8; ++nth) {
    add("fail=any,nth=" + std::to_string(nth));
    EXPECT_EQ(errno_of(set_up()), nth <= 7 ? ENOMEM : 0) << nth;
    fabric.clear_faults();
  }
}

TEST_F(ObjectFaults, AForcedStatusWaitsForEarlierRequestsAndFlushesLaterOnes) {
  add("delay=1ms");
  add("status=REM_ACCESS_ERR,nth=3");
  EXPECT_EQ(statuses_of_writes(4), (Statuses{Status::success, Status::success,
                                             Status::remote_access_error, Status::flushed}));
  EXPECT_EQ(as<reasons::Injected>(both.a.diagnose().send_failure).fault, 2);
  EXPECT_EQ(fabric.faults()[1].matched, 3);
  EXPECT_EQ(both.a.query().state, QpState::error);
  EXPECT_EQ(both.b.query().state, QpState::rts);
}

TEST(ForcedStatus, EachOneReachesTheConsumerOnEachModel) {
  const std::map<std::string, Status> statuses{{"LOC_LEN_ERR", Status::local_length_error},
                                               {"LOC_QP_OP_ERR", Status::local_qp_operation_error},
                                               {"LOC_PROT_ERR", Status::local_protection_error},
                                               {"WR_FLUSH_ERR", Status::flushed},
                                               {"MW_BIND_ERR", Status::window_bind_error},
                                               {"BAD_RESP_ERR", Status::bad_response},
                                               {"LOC_ACCESS_ERR", Status::local_access_error},
                                               {"REM_INV_REQ_ERR", Status::remote_invalid_request},
                                               {"REM_ACCESS_ERR", Status::remote_access_error},
                                               {"REM_OP_ERR", Status::remote_operation_error},
                                               {"RETRY_EXC_ERR", Status::retries_exceeded},
                                               {"RNR_RETRY_EXC_ERR", Status::rnr_retries_exceeded}};
  for (const char* model : {"mlx4", "mlx5", "mthca", "qedr", "rxe"}) {
    const Testbed bed({.adapters = std::vector(2, AdapterSpec{model})});
    for (const auto& [name, status] : statuses) {
      // Its completion entries have no code for it.
      if (model == std::string("qedr") && status == Status::local_access_error) continue;
      bed.fabric.add_fault("status=" + name + ",nth=1").value();
      const Pair pair = bed.pair(QpType::rc, {.initiator_depth = 1, .responder_depth = 1});
      must(pair.a.post_send({}));
      EXPECT_EQ(bed.a.next().status, status) << model << " " << name;
    }
  }
}

TEST_F(ObjectFaults, AReceiveWithAForcedStatusFailsAtBothEnds) {
  add("status=LOC_LEN_ERR,opcode=recv,nth=2");
  b.receive(both.b, 1, 3, 4096);
  for (int i = 0; i < 2; ++i) must(both.a.post_send({.segments = a.at(0, 3000)}));
  EXPECT_EQ(b.statuses(), (Statuses{Status::success, Status::local_length_error, Status::flushed}));
  EXPECT_EQ(a.statuses(), (Statuses{Status::success, Status::remote_invalid_request}));
  EXPECT_TRUE(both.b.diagnose().receive_failure.is<reasons::Injected>());
}

TEST_F(ObjectFaults, AQpIsPutIntoErrorAtOnce) {
  a.receive(both.a);
  EXPECT_FALSE(fabric.add_fault("qp-error,qp=7"));
  EXPECT_TRUE(fabric.faults().empty());
  add("qp-error,qp=" + std::to_string(raw(both.a.number())));
  EXPECT_EQ(a.events(), (Events{{.type = EventType::qp_fatal, .qp = both.a.number()}}));
  EXPECT_EQ(a.statuses(), Statuses{Status::flushed});
  EXPECT_EQ(both.b.query().state, QpState::rts);
}

TEST_F(ObjectFaults, OrJustBeforeItsNthRequest) {
  add("qp-error,nth=2");
  EXPECT_EQ(statuses_of_writes(3), (Statuses{Status::success, Status::flushed, Status::flushed}));
  EXPECT_EQ(b.port().counters().at("port_rcv_packets"), 1);
}

TEST_F(ObjectFaults, AnOverrunCqTakesNoMoreEntriesAndBreaksItsQps) {
  add("cq-overrun,nth=2");
  EXPECT_EQ(statuses_of_writes(3), Statuses{Status::success});
  EXPECT_EQ(a.events(), (Events{{.type = EventType::cq_error, .cq = a.cq.number()},
                                {.type = EventType::qp_fatal, .qp = both.a.number()}}));
  add("cq-overrun,device=mlx4_1,cq=" + std::to_string(b.cq.number()));
  EXPECT_EQ(b.events().at(0).type, EventType::cq_error);
}

TEST_F(ObjectFaults, APortIsDownForItsTimeAndTrafficGoesOnAfterwards) {
  add("down,device=mlx4_1,port=1,after=10ms,for=100ms");
  fabric.advance(9ms);
  EXPECT_TRUE(b.port().up());
  fabric.advance(2ms);
  EXPECT_FALSE(b.port().up());
  EXPECT_TRUE(b.port(ethernet).up() && a.port().up());
  EXPECT_EQ(statuses_of_writes(1), Statuses{Status::success});
  EXPECT_GT(fabric.now(), Instant(110ms));
  EXPECT_EQ(b.events(), (Events{{.type = EventType::port_error, .port = 1},
                                {.type = EventType::port_active, .port = 1}}));
}

TEST_F(ObjectFaults, APortComesUpWhenTheLastFaultOnItIsCleared) {
  const FaultId first = add("down,port=2");
  const FaultId second = add("down,device=mlx4_0:2");
  fabric.clear_fault(first);
  EXPECT_TRUE(b.port(ethernet).up());
  EXPECT_FALSE(a.port(ethernet).up());
  fabric.clear_fault(second);
  EXPECT_TRUE(a.port(ethernet).up());
}

TEST_F(ObjectFaults, APortFlapsAsOftenAsItIsTold) {
  add("flap=1s,device=mlx4_0:2,count=3");
  EXPECT_TRUE(fabric.run_until_idle());
  EXPECT_EQ(fabric.now(), Instant(2500ms));
  EXPECT_TRUE(a.port(ethernet).up());
  EXPECT_EQ(a.events().size(), 6);
  EXPECT_EQ(a.port(ethernet).counters().at("link_downed"), 3);
}

TEST_F(ObjectFaults, ADeviceFailsAtItsNthRequest) {
  add("fatal,nth=2");
  EXPECT_EQ(statuses_of_writes(2), (Statuses{Status::success, Status::flushed}));
  EXPECT_EQ(a.events(), Events{{.type = EventType::device_fatal}});
  EXPECT_EQ(errno_of(a.try_qp({})), EIO);
  EXPECT_TRUE(b.try_qp({}));
}

TEST_F(ObjectFaults, AFabricHasRoomFor64AndUsesTheRoomAgain) {
  for (int i = 0; i < 64; ++i) add("drop=0%");
  EXPECT_EQ(fabric.add_fault("drop").error().message, "a fabric has at most 64 faults; clear one");
  fabric.clear_fault(FaultId{9});
  EXPECT_EQ(add("status=REM_OP_ERR"), FaultId{65});
  EXPECT_EQ(statuses_of_writes(1), Statuses{Status::remote_operation_error});
}

}  // namespace
}  // namespace softhca::testbed::object_faults_test
