"""Scripts that use the less common parts of FSDP1 and FSDP2 get a true verdict."""

from pathlib import Path

import pytest
from checking import check
from torch.distributed import fsdp

from fsdp_conformance import Change, torch_has

SCRIPT = str(Path(__file__).with_name("shadow_training.py"))
slow = pytest.mark.slow
IS_2_15 = hasattr(fsdp.FSDPModule, "finalize_backward")
since_2_15 = pytest.mark.skipif(not IS_2_15, reason="older torch")


def assert_compared_and_clean(folder, scenario, steps, ranks=2):
    checked = check(folder, scenario, f"--steps {steps} --nproc-per-node {ranks}", SCRIPT)
    assert checked.code == 0, checked.output
    assert {"gradients", "updates"} <= checked.with_verdict("pass").keys(), checked.output


@pytest.mark.parametrize(
    ("scenario", "steps"),
    [
        ("fsdp1_state", 9),
        ("fsdp1_precision", 3),
        ("fsdp2_methods", 3),
        pytest.param("fsdp1_flat_state", 8, marks=slow),
        pytest.param("fsdp1_sharded_checkpoint", 5, marks=slow),
        pytest.param("fsdp1_mesh_checkpoint", 5, marks=slow),
        pytest.param("fsdp1_offload_and_ignored", 2, marks=slow),
        pytest.param("fsdp1_hook_and_late_use", 2, marks=slow),
        pytest.param(
            "fsdp2_pipeline_reduction", 2, marks=[slow, pytest.mark.skipif(IS_2_15, reason="private")]
        ),
        pytest.param("fsdp2_manual_finalization", 3, marks=since_2_15),
        pytest.param("fsdp2_gradient_dtype", 3, marks=since_2_15),
        pytest.param(
            "fsdp2_mesh_dims",
            2,
            marks=[slow, pytest.mark.skipif(not hasattr(fsdp, "DataParallelMeshDims"), reason="older torch")],
        ),
    ],
)
def test_the_shadow_follows(tmp_path, scenario, steps):
    assert_compared_and_clean(tmp_path, scenario, steps)


@slow
def test_the_shadow_follows_hsdp(tmp_path):
    assert_compared_and_clean(tmp_path, "fsdp1_hsdp_from_meta", 2, ranks=4)


@slow
@pytest.mark.parametrize(
    ("library", "scenario"), [("accelerate", "accelerate_widens"), ("lightning", "fabric")]
)
def test_the_shadow_has_the_private_names_that_libraries_use(tmp_path, library, scenario):
    pytest.importorskip(library)
    assert_compared_and_clean(tmp_path, scenario, 3)


@pytest.mark.parametrize(
    ("scenario", "reason"),
    [
        ("fsdp2_caught_refusal", "an all-reduce hook is given shards"),
        pytest.param("fsdp2_stale_weights", "steps and does not reshard", marks=slow),
    ],
)
def test_what_the_shadow_cannot_follow_blames_nobody(tmp_path, scenario, reason):
    checked = check(tmp_path, scenario, "--steps 2", SCRIPT)
    assert checked.code == 2, checked.output
    assert reason in " ".join(checked.output.split())
    assert "gradients" not in checked.with_verdict("fail")


def test_a_divide_factor_in_bfloat16_fails_where_nccl_would_give_zeros(tmp_path):
    checked = check(tmp_path, "fsdp2_divides_in_bfloat16", "--steps 2", SCRIPT)
    is_affected = not torch_has(Change.BFLOAT16_PREMUL_SUM)
    assert (checked.code, "PREMUL_SUM" in checked.output) == (int(is_affected), is_affected), checked.output
