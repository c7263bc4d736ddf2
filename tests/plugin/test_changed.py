"""`--fsdp-changed` and the digest of the source, on an engine that the test edits."""

import shutil

from inner_runs import run_pytest

from fsdp_conformance.cli import main
from fsdp_conformance.imports.locations import ENGINE

ADAPTER = """
import engine
from fsdp_conformance import Adapter, Feature, Sharded

class Vendor(Adapter):
    features = frozenset({Feature.CLIPPING})

    def shard(self, model, plan, make_optimizer):
        for unit in (*plan.units, model):
            engine.fully_shard(unit, plan.mesh.get_group())
        return Model(model, make_optimizer(model), plan)

class Model(Sharded):
    def full_state(self):
        return engine.full_state_dict(self.module)

    def clip_grad_norm(self, clip):
        return engine.clip(list(self.module.parameters()), clip.max_norm)
"""
CLIP = """

def clip(parameters, limit):
    squares = sum(parameter.grad.square().sum() for parameter in parameters)
    dist.all_reduce(squares)
    nn.utils.clip_grads_with_norm_(parameters, limit, squares.sqrt())
    return squares.sqrt()
"""
CLIPS, TRAINS = "test_above_the_limit_norm_2_w2", "test_primes_w3"


def test_only_the_cases_that_ran_the_edited_function_run_again_and_they_prove_nothing(tmp_path, capsys):
    def run(*arguments):
        options = ("--fsdp-impl=adapter.py", "--fsdp-report=out", "--fsdp-device=cpu")
        outcome = run_pytest(tmp_path, *options, "-k", f"{CLIPS} or {TRAINS}", *arguments)
        verdicts = {name.partition("::")[2]: verdict for name, verdict in outcome.verdicts.items()}
        return outcome.status, verdicts

    engine, right = tmp_path / "engine.py", (ENGINE / "minimal.py").read_text() + CLIP
    (tmp_path / "adapter.py").write_text(ADAPTER)
    engine.write_text(right)
    assert run() == (0, {CLIPS: "pass", TRAINS: "pass"})
    before = shutil.copytree(tmp_path / "out", tmp_path / "before")

    engine.write_text(f"# A comment moves every line.\n{right}")
    assert run("--fsdp-changed") == (0, {})
    assert main(["gate", str(tmp_path / "out")]) == 1

    engine.write_text(right.replace("    dist.all_reduce(squares)\n", ""))
    assert run("--fsdp-changed") == (1, {CLIPS: "fail"})
    assert main(["gate", str(before), str(tmp_path / "out")]) == 2
    assert "digest of the implementation's source" in capsys.readouterr().err
    assert run("--fsdp-changed") == (1, {CLIPS: "fail"})

    engine.write_text(right)
    assert run("--fsdp-changed") == (0, {CLIPS: "pass"})
    assert main(["gate", str(tmp_path / "out"), "--profile", "clipping"]) == 1
    assert "--fsdp-changed" in capsys.readouterr().out
