from pathlib import Path

import pytest
import torch
from inner_runs import run_pytest

from fsdp_conformance import FSDPTest
from fsdp_conformance.authoring.description import describe
from fsdp_conformance.spec.errors import SetupError

ADAPTER = """
import torch.testing._internal.common_utils
from fsdp_conformance import FSDP2Adapter
class Adapter(FSDP2Adapter):
    redirect_cuda = True
"""


def test_tests_written_for_pytorchs_bases(tmp_path):
    (tmp_path / "adapter.py").write_text(ADAPTER)
    (tmp_path / "conftest.py").write_text("import os, torch\ntorch.SET_BY_CONFTEST = os.getpid()\n")
    outcome = run_pytest(
        tmp_path,
        *(
            "torch_style_cases.py",
            "--fsdp-impl",
            "adapter.py:Adapter",
            "--fsdp-device",
            "sim",
            "--fsdp-report",
            "out",
        ),
        files=[Path(__file__).with_name("torch_style_cases.py")],
        FSDP_SIM_DEVICES="3",
    )
    assert outcome.verdicts == {
        "TestDerived::test_group": "pass",
        "TestThreads::test_set_up": "pass",
        "TestContinuous::test_close_atol_0_1_float32_key_a": "pass",
        "TestContinuous::test_close_tight_float32_key_a": "fail",
        "TestContinuous::test_needs_four": "not-run",
        "TestContinuous::test_surroundings": "pass",
    }, outcome.output


@pytest.mark.parametrize(
    ("first", "second", "equal"),
    [
        (torch.ones(2), torch.ones(2) + 1e-7, True),
        (torch.ones(2), torch.ones(2) + 1e-3, False),
        (torch.ones(2), torch.ones(2).double(), False),
        (torch.ones(2), torch.ones(3), False),
        (torch.tensor(1.0), torch.tensor(1), True),
        (torch.tensor([0.1, 2.0]), [0.1, 2.0], True),
        (torch.ones(2), None, False),
        ([torch.ones(2), "a"], (torch.ones(2), "a"), True),
        ([torch.ones(2), "a"], [torch.ones(2), "b"], False),
        ([torch.ones(2)], [torch.ones(2)] * 2, False),
        ({"a": torch.ones(2)}, {"b": torch.ones(2)}, False),
    ],
)
def test_equality_of_tensors(first, second, equal):
    case = FSDPTest()
    holds, fails = (case.assertEqual, case.assertNotEqual)[:: 1 if equal else -1]
    holds(first, second)
    with pytest.raises(AssertionError):
        fails(first, second)


def test_a_world_size_that_raises_names_its_cause():
    class Counting(FSDPTest):
        world_size = property(lambda self: torch.no_such_device.device_count())

        def test_it(self): ...

    with pytest.raises(SetupError, match=r"Counting.world_size raised AttributeError.*Give it a number"):
        describe(Counting, "test_it")
