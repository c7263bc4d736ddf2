"""The rules on a run's whole life: `resume`, `exports`, `world-size` and `randomness`."""

import importlib.util
from pathlib import Path

import pytest
from checking import FSDP2, QUICK, check, check_script, only_finding

from fsdp_conformance.check.rules import BY_HARM, Rule

slow = pytest.mark.slow
DIFFUSION, TRAINERS, FINE_TUNING = (
    str(Path(__file__).with_name(f"{name}.py")) for name in ("diffusion", "trainers", "fine_tuning")
)
RULES = {"resume", "exports", "world-size", "randomness"}


def test_every_rule_has_its_place_by_harm():
    assert sorted(BY_HARM, key=str) == sorted(Rule, key=str)


@pytest.mark.parametrize(
    ("words", "options"),
    [
        ("", QUICK),
        pytest.param("fsdp1", "", marks=slow),
        pytest.param("", "--resume-ranks 3 --resume-cut-save", marks=slow),
        pytest.param("odd-option", "--resume-with='--load {checkpoint}'", marks=slow),
    ],
)
def test_a_correct_script_passes_them_without_a_note(tmp_path, words, options):
    checked = check(tmp_path, words, options, DIFFUSION)
    assert checked.code == 0 and checked.with_verdict("pass").keys() >= RULES, checked.output
    assert "NOTE" not in checked.output
    assert not (tmp_path / "out").exists()


def test_findings_come_by_harm_and_name_their_lines(tmp_path):
    checked = check(
        tmp_path, "fsdp1 one-seed own-score no-moments no-ema no-scaler prefixes", QUICK, DIFFUSION
    )
    found = checked.with_verdict("fail")
    assert list(found) == ["exports", "resume", "world-size", "randomness"], checked.output
    assert "_orig_mod.body.0.weight" in found["exports"]
    assert all(part in found["resume"] for part in ("optimizer's state", "training.ema.", "scale is 4"))
    assert "saved at " in found["resume"] and "torch.load(path)" in found["resume"]
    assert "score.item() < self.best" in found["world-size"]
    assert "torch.rand" in found["randomness"]


@slow
@pytest.mark.parametrize(
    ("words", "rule", "told"),
    [
        ("no-schedule", "resume", "lost its schedule"),
        ("no-ema-count", "resume", "the weights agree, but"),
        ("no-best", "resume", "overwrites best.pt"),
        ("no-epoch", "resume", "step 7 gets the batches of step 3"),
        ("skips-half", "resume", "some come twice"),
        ("skips-again", "resume", "position in the data"),
        ("one-generator", "resume", "all go on with rank 0's"),
        ("no-generators", "resume", "though it saves one"),
        ("stale-export", "exports", "those of before training"),
        ("still-ema", "exports", "still the initial weights"),
        ("no-head", "exports", "lacks model2.head.weight"),
        ("all-write", "exports", "written by ranks 0, 1"),
        ("uneven-evaluation", "world-size", "On 3 ranks the script would hang"),
    ],
)
def test_a_mistake_is_one_finding(tmp_path, words, rule, told):
    found, message = only_finding(check(tmp_path, words, QUICK, DIFFUSION))
    assert found == rule and told in message


@slow
def test_a_run_that_is_merely_not_identical_gets_a_note(tmp_path):
    checked = check(tmp_path, "restarts-epoch", QUICK, DIFFUSION)
    assert checked.code == 0 and "where an epoch begins" in checked.facts["note on resume"], checked.output


@slow
def test_a_script_that_starts_afresh_is_not_passed(tmp_path):
    checked = check(tmp_path, "odd-option", QUICK, DIFFUSION)
    assert checked.code == 0 and "--resume-with" in checked.unchecked["resume"], checked.output


@slow
def test_a_save_in_place_does_not_survive_being_cut_short(tmp_path):
    checked = check(tmp_path, "saves-in-place", f"{QUICK} --resume-cut-save", DIFFUSION)
    assert "after a save that was cut short" in only_finding(checked)[1]


TOKENS = """
    def loss():
        labels = torch.randint(6, (24,), generator=data).cuda()
        labels[{kept}:] = -100
        logits, own = model(batch(4)).repeat(6, 1), (labels >= 0).sum()
        dist.all_reduce(everyone := own.clone())
        each = nn.functional.cross_entropy(logits, labels, reduction="none")
        return {loss}
    train(3)
"""
MEAN = "nn.functional.cross_entropy(logits, labels)"


@pytest.mark.parametrize(
    ("kept", "loss", "told"),
    [
        ("10 + 3 * rank", "each.sum() / own", "1.30 times"),
        pytest.param("10 + 3 * rank", f"{MEAN} * own / everyone * dist.get_world_size()", "", marks=slow),
        pytest.param("5 + 15 * rank", MEAN, "4.00 times", marks=slow),
        pytest.param("10 + 3 * rank", f"{MEAN} * own / everyone", "0.333 times on 3", marks=slow),
    ],
)
def test_tokens_must_weigh_alike(tmp_path, kept, loss, told):
    checked = check_script(tmp_path, FSDP2, TOKENS.format(kept=kept, loss=loss), options=QUICK)
    verdicts = checked.with_verdict("fail" if told else "pass")
    assert checked.code == bool(told) and told in verdicts["world-size"], checked.output


@slow
def test_a_default_mean_of_nearly_equal_batches_is_a_note(tmp_path):
    checked = check_script(tmp_path, FSDP2, TOKENS.format(kept="10 + 3 * rank", loss=MEAN), options=QUICK)
    assert checked.code == 0 and "1.30 times" in checked.facts["note on world-size"]


GLOBAL_NOISE = "def loss(): return model(batch() + torch.randn(8, 6)[rank::2].cuda()).square().mean()"
AUGMENTED = """
    class Flipped(list):
        def __getitem__(self, index): return super().__getitem__(index) * (numpy.random.rand() - 0.5)
    numpy.random.seed(0)
    batches = iter(torch.utils.data.DataLoader(Flipped(torch.randn(16, 6, generator=data)), 4))
    def batch(): return next(batches).cuda()
"""
TENSOR_PARALLEL = """
    from torch.distributed.tensor import parallel
    mesh = dist.init_device_mesh("cuda", (2, 2), mesh_dim_names=("data", "tensor"))
    torch.manual_seed(0)
    plan = {"0": parallel.ColwiseParallel(), "2": parallel.RowwiseParallel()}
    model = fully_shard(parallel.parallelize_module(network(), mesh["tensor"], plan), mesh=mesh["data"])
    optimizer = torch.optim.SGD(model.parameters())
    data.manual_seed(rank // 2), torch.manual_seed(SEED)
    def loss(): return model(batch() + torch.randn(4, 6, device="cuda")).square().mean()
"""


@slow
@pytest.mark.parametrize(
    ("parts", "ranks", "told"),
    [
        ([FSDP2, GLOBAL_NOISE], 2, ""),
        ([FSDP2, AUGMENTED], 2, "same augmentations"),
        (["SEED = rank // 2", TENSOR_PARALLEL], 4, ""),
        (["SEED = rank", TENSOR_PARALLEL], 4, "parts of one forward"),
    ],
    ids=["global_noise", "augmentations", "seed_by_data_rank", "seed_by_global_rank"],
)
def test_ranks_draw_alike_only_for_the_same_data(tmp_path, parts, ranks, told):
    checked = check_script(tmp_path, *parts, "train(4)", options=f"{QUICK} --nproc-per-node {ranks}")
    assert told in checked.with_verdict("fail" if told else "pass")["randomness"], checked.output


@slow
def test_a_save_whose_error_is_swallowed_is_found(tmp_path):
    save = "try: torch.save(model.state_dict()['typo'], 'a'); \\\n torch.save({}, 'b')\nexcept KeyError: pass"
    assert "never happens" in only_finding(check_script(tmp_path, FSDP2, "train(2)", save, options=QUICK))[1]


@slow
@pytest.mark.parametrize(
    ("library", "words", "rule", "told"),
    [
        ("transformers", "fsdp1", "", ""),
        ("transformers", "resumes skips-no-data own-tokens", "world-size", "own tokens"),
        ("lightning", "", "", ""),
        ("lightning", "own-score", "world-size", "each rank's own"),
        ("lightning", "resumes mid-epoch", "", ""),
    ],
)
def test_the_trainers_of_libraries(tmp_path, library, words, rule, told):
    if not importlib.util.find_spec(library):
        pytest.skip(f"needs {library}")
    checked = check(tmp_path, f"{library} {words}", QUICK, TRAINERS)
    found = checked.with_verdict("fail")
    assert list(found) == [rule] * bool(rule) and told in found.get(rule, ""), checked.output
    assert rule or {"resume", "exports", "world-size"} <= checked.with_verdict("pass").keys(), checked.output


@slow
@pytest.mark.parametrize("loop", ["fsdp1", "trainer"])
@pytest.mark.parametrize(
    ("word", "rule", "told"),
    [
        ("correct", "", ""),
        ("own-tokens", "world-size", "own tokens"),
        ("no-rotary", "finite", "inv_freq"),
        ("untied", "ties", "now train separately"),
        ("bfloat16", "trained", "rounds their updates away"),
        ("no-moments", "resume", "optimizer's state"),
        ("one-generator", "resume", "all go on with rank 0's"),
        ("uneven-evaluation", "collectives", "do not issue the same"),
    ],
)
def test_mistakes_of_fine_tuning_with_default_options(tmp_path, loop, word, rule, told):
    pytest.importorskip("accelerate")
    checked = check(tmp_path, f"{loop} {word}", target=FINE_TUNING)
    found = checked.with_verdict("fail")
    assert list(found) == [rule] * bool(rule) and told in found.get(rule, ""), checked.output
    assert rule or checked.with_verdict("pass").keys() >= RULES, checked.output


@pytest.mark.parametrize(
    ("option", "told"),
    [
        ("--resume-with='--load {path}'", "Write {checkpoint} or {step}"),
        ("--resume-ranks 1", "Give 2 or more"),
    ],
)
def test_a_bad_option_names_its_cause(tmp_path, option, told):
    checked = check(tmp_path, options=option)
    assert checked.code == 2 and told in checked.output


@slow
@pytest.mark.parametrize("is_seen", [True, False])
def test_finite_passes_only_where_unset_memory_would_show(tmp_path, is_seen):
    script = f"""
import torch, torch.distributed as dist
from torch.distributed.fsdp import fully_shard
torch.use_deterministic_algorithms({is_seen})
dist.init_process_group("gloo")
torch.manual_seed(0)
model = fully_shard(torch.nn.Linear(4, 4), mesh=dist.init_device_mesh("cpu", (2,)))
optimizer = torch.optim.SGD(model.parameters())
model(torch.full((2, 4), 1.0 + dist.get_rank())).sum().backward()
optimizer.step()
"""
    (tmp_path / "cpu.py").write_text(script)
    checked = check(tmp_path, options=f"{QUICK} --fsdp-device cpu", target="cpu.py")
    assert "finite" in (checked.with_verdict("pass") if is_seen else checked.unchecked), checked.output
