"""A user's tests that call the verbs themselves. test_pytest_plugin.py says how each has to end."""

import os
import signal

import pytest
from pyverbs import device, enums
from pyverbs.addr import AHAttr, GlobalRoute
from pyverbs.cq import CQ
from pyverbs.pd import PD
from pyverbs.pyverbs_error import PyverbsRDMAError
from pyverbs.qp import QP, QPAttr, QPCap, QPInitAttr


@pytest.fixture
def context(softhca):
    with device.Context(name=device.get_device_list()[0].name.decode()) as opened:
        yield opened


class TestInside:
    @pytest.mark.softhca("rxe")
    @pytest.mark.parametrize("name", ["rxe0"])
    def test_own_process(self, softhca, context, name):
        assert context.name == name
        assert [process["pid"] for process in softhca.status()["processes"]] == [os.getpid()]
        softhca.add_fault("fail=alloc_pd")
        with pytest.raises(PyverbsRDMAError):
            PD(context)


@pytest.mark.softhca(strict=True)
def test_own_finding(context):
    cq = CQ(context, 64)
    qp = QP(PD(context), QPInitAttr(enums.IBV_QPT_RC, scq=cq, rcq=cq, cap=QPCap()))
    attributes = QPAttr()
    attributes.ah_attr = AHAttr(is_global=1, gr=GlobalRoute(dgid=context.query_gid(1, 0)))
    with pytest.raises(PyverbsRDMAError):
        qp.to_rts(attributes)


@pytest.mark.softhca("qedr")
def test_own_assertion():
    assert [each.name for each in device.get_device_list()] == [b"another"]


def test_own_skip(softhca):
    pytest.skip("for a reason")


def test_own_crash(softhca):
    os.kill(os.getpid(), signal.SIGKILL)
