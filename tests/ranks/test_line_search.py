"""An exception comes with the engine's functions that ran before it, also under a caller's own exception."""

import re

import pytest

from fsdp_conformance.authoring.catalog import suite_cases
from fsdp_conformance.ranks.runner import Runner
from fsdp_conformance.report.evidence import describe_lines
from fsdp_conformance.report.symptoms import by_cause
from fsdp_conformance.trial.settings import Settings

ADAPTER = """
from fsdp_conformance.adapters.bundled.reference import ReferenceAdapter

def prepare(state):
    state.clear()

def gather(state):
    return state["buffer"]

def before_forward(module, arguments):
    state = {"buffer": None}
    prepare(state)
    gather(state)

class Forgetful(ReferenceAdapter):
    def shard(self, model, plan, make_optimizer):
        model.register_forward_pre_hook(before_forward)
        return super().shard(model, plan, make_optimizer)
"""


def test_a_hang_names_the_engines_line(tmp_path):
    (path := tmp_path / "stuck.py").write_text(ADAPTER.replace("state.clear()", "while state: pass"))
    with Runner(Settings(f"{path}:Forgetful", "cpu", timeout=4)) as runner:
        result = runner.run(
            next(each for each in suite_cases() if each.id.endswith("training_mlp_nested_w2"))
        )
    assert describe_lines(result) == f"stuck at {path}:5 in prepare"


@pytest.mark.parametrize("name", ["test_training_mlp_nested_w2", "test_row_1", "pipeline"])
def test_an_exception_names_the_functions_before_it(tmp_path, name):
    (path := tmp_path / "forgetful.py").write_text(ADAPTER)
    with Runner(Settings(f"{path}:Forgetful", "cpu")) as runner:
        case = next(each for each in suite_cases() if each.id.endswith(name) or name in each.features)
        (failure,) = by_cause(runner.run(case))
    assert failure.message.startswith("KeyError: 'buffer'")
    assert ("It was passed on as RuntimeError" in failure.message) == (name == "pipeline")
    assert re.findall(r"forgetful.py:\d+ in (\w+)", describe_lines(failure))[:3] == [
        "gather",
        "before_forward",
        "prepare",
    ]
