"""Correct scripts that look like mistakes to a check that sees too little, or compares too eagerly."""

import pytest
from checking import FSDP1, FSDP2, check_script

slow = pytest.mark.slow
CRITIC = """
    torch.manual_seed(0)
    model, critic = fully_shard(network()), fully_shard(network(1))
    optimizer, critics = torch.optim.Adam(model.parameters()), torch.optim.Adam(critic.parameters())
    for step in range(1, 13):
        critics.zero_grad()
        (critic(model(batch()){}).mean() - critic(batch()).mean()).backward()
        critics.step()
        if step % {} == 0:
            optimizer.zero_grad()
            (-critic(model(batch())).mean()).backward()
            optimizer.step()
"""
QUEUE = "for _ in range(24):\n    bank.append(batch(1000))\n    {}\n    train(1)"
WARM_UP = """
    torch.manual_seed(0)
    model = fully_shard(network().bfloat16())
    optimizer = torch.optim.AdamW(model.parameters())
    def loss(): return model(batch().bfloat16()).square().mean()
    for step in range(1, 25):
        optimizer.param_groups[0]["lr"] = 1e-2 * min(1, step / 20) ** 8
        train(1)
"""
CLOCK = """
    for _ in range(3):
        rate = torch.tensor(time.time() % 1e-2, device="cuda")
        dist.broadcast(rate, 0)
        optimizer.param_groups[0]["{}"] = rate.item()
        train(1)
"""
NOISE = "def loss(): return (model(batch()) - torch.tensor({}).cuda()).square().mean()\ntrain(3)"


def row(name, parts, options="", passes="", waits="", marks=()):
    return pytest.param(parts, options, passes, waits, id=name, marks=marks)


@pytest.mark.parametrize(
    ("parts", "options", "passes", "waits"),
    [
        row("wgan", [CRITIC.format(".detach()", 1)], passes="trained"),
        row("rare_generator", [CRITIC.format("", 10)], passes="trained", marks=slow),
        row("rare_generator_cut_short", [CRITIC.format("", 10)], "--steps 3", waits="trained", marks=slow),
        row("queue", [FSDP2, "bank = collections.deque(maxlen=12)", QUEUE.format("")], passes="memory"),
        row(
            "queue_cut_short",
            [FSDP2, "bank = collections.deque(maxlen=12)", QUEUE.format("")],
            "--steps 6",
            waits="memory",
            marks=slow,
        ),
        row(
            "trimmed_list_cut_short",
            [FSDP2, "bank = []", QUEUE.format("del bank[:-12]")],
            "--steps 6",
            waits="memory",
            marks=slow,
        ),
        row("warm_up", [WARM_UP], passes="trained"),
        row("warm_up_cut_short", [WARM_UP], "--steps 3", waits="trained", marks=slow),
        row("schedule_by_the_clock", [FSDP2, CLOCK.format("lr")], passes="updates"),
        row("decay_by_the_clock", [FSDP2, CLOCK.format("eps")], waits="updates", marks=slow),
        row(
            "unseeded_numpy", [FSDP2, NOISE.format("numpy.random.default_rng().random()")], passes="gradients"
        ),
        row(
            "fsdp1_saved_while_summoned",
            [
                FSDP1,
                "train(2)",
                "with FSDP.summon_full_params(model): rank or torch.save([*model.parameters()], 'm')",
            ],
            passes="saves",
            marks=slow,
        ),
        row(
            "fsdp1_full_states",
            [
                FSDP1.replace("network()", "network(40)"),
                "train(2); state = model.state_dict(), FSDP.optim_state_dict(model, optimizer)",
                "if rank == 0: torch.save(state, 'm')",
            ],
            passes="saves",
        ),
        row("unseeded_start", [FSDP2.partition("; ")[2], "train(2)"], passes="start"),
        row(
            "head_under_ddp",
            [
                FSDP2,
                """
                head = nn.Linear(6, 2).cuda()
                optimizer = torch.optim.SGD([*model.parameters(), *head.parameters()], 0.1, foreach=False)
                for parameter in head.parameters():
                    parameter.register_post_accumulate_grad_hook(lambda each: dist.all_reduce(each.grad))
                def loss(): return head(model(batch())).square().mean()
                train(3)
                """,
            ],
            passes="replicas",
            marks=slow,
        ),
    ],
)
def test_a_correct_script_gets_no_finding(tmp_path, parts, options, passes, waits):
    checked = check_script(tmp_path, *parts, options=options)
    assert checked.code == 0, checked.output
    assert (passes or waits) in (checked.with_verdict("pass") if passes else checked.unchecked), (
        checked.output
    )


def test_a_script_that_does_not_repeat_itself_blames_nobody(tmp_path):
    checked = check_script(tmp_path, FSDP2, NOISE.format("int.from_bytes(os.urandom(3), 'big') / 2**24"))
    assert checked.code == 2 and not checked.with_verdict("fail")
    assert "does not feed the same batches" in checked.unchecked["gradients"]


@slow
def test_a_failure_of_the_stand_in_is_told_as_ours_with_its_error(tmp_path):
    checked = check_script(
        tmp_path, FSDP2, "assert model[0].weight.to_local().shape[0] == 6, 'no shard'", "train(2)"
    )
    assert checked.code == 2 and not checked.with_verdict("fail")
    why = checked.unchecked["gradients"]
    assert "`check`'s own stand-in" in why and "AssertionError: no shard" in why
