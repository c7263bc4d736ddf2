"""The scripts of examples/finetune, and what `--accelerate-config` makes of a file."""

import importlib.util
import shutil
from pathlib import Path

import pytest
from checking import check
from fsdp_conformance.script.accelerate_config import launch_variables

from fsdp_conformance.errors import SetupError

EXAMPLES = Path(__file__).parents[2] / "examples" / "finetune"
CONFIG = (EXAMPLES / "fsdp2.yaml").read_text()

pytestmark = pytest.mark.skipif(not importlib.util.find_spec("accelerate"), reason="needs Accelerate")


def variables_of(folder, text):
    (folder / "config.yaml").write_bytes(text.encode())
    return launch_variables(folder / "config.yaml", 2)


def test_a_config_gives_the_same_variables_however_it_was_saved(tmp_path):
    variables = variables_of(tmp_path, CONFIG)
    assert (variables["FSDP_VERSION"], variables["FSDP_TRANSFORMER_CLS_TO_WRAP"]) == ("2", "GPT2Block")
    assert variables_of(tmp_path, "\ufeff" + CONFIG.replace("\n", " \r\n")) == variables


@pytest.mark.parametrize(
    ("text", "told"),
    [
        ("distributed_type: MULTI_GPU\ncompute_environment: LOCAL_MACHINE\n", "does not turn FSDP on"),
        (CONFIG + "mixed_presicion: bf16\n", "mixed_presicion"),
        ("[", "cannot use it"),
    ],
    ids=["no_fsdp", "misspelt", "no_yaml"],
)
def test_a_bad_config_names_its_cause(tmp_path, text, told):
    with pytest.raises(SetupError, match=told):
        variables_of(tmp_path, text)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("script", "options", "rule"),
    [
        ("trainer_lora.py", "", None),
        ("trainer_lora.py", "--fsdp-impl fsdp_conformance.mutants:gradient_off_by_a_thousandth", "gradients"),
        ("accelerate_loop.py", "--accelerate-config fsdp2.yaml", None),
    ],
    ids=["trainer", "trainer_over_a_fault", "accelerate"],
)
def test_fine_tuning_a_pretrained_model(tmp_path, script, options, rule):
    shutil.copytree(EXAMPLES, tmp_path, dirs_exist_ok=True)
    checked = check(tmp_path, options=f"--steps 3 {options}", target=script)
    assert (checked.code, list(checked.with_verdict("fail"))) == ((1, [rule]) if rule else (0, [])), (
        checked.output
    )
    assert rule or {"gradients", "clipping", "updates"} <= checked.with_verdict("pass").keys()
