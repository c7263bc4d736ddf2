"""Each fault gets its verdict for that case alone, and the next case is unaffected."""

import os
import signal

import fault_cases
import psutil
import pytest
from inner_runs import wait_until

#: A verdict that comes within half of the usual timeout did not wait for it.
PROMPTLY = 30
SHORT_TIMEOUT = 2.0
on_one_and_all = pytest.mark.parametrize("on", ["one", "all"])


@pytest.fixture
def suffer(run_case):
    def suffer(method, cases=fault_cases.Processes, **settings):
        result = run_case(cases, f"test_{method}", **settings)
        following = run_case(cases, "test_healthy")
        assert following.verdict == "pass", following.ranks
        assert "".join(rank.output for rank in following.ranks).count("healthy") == cases.world_size
        assert result.seconds < PROMPTLY
        return result

    return suffer


@on_one_and_all
@pytest.mark.parametrize(
    ("fault", "verdict", "words"),
    [
        ("exception", "fail", "ValueError: on purpose"),
        ("unpicklable_exception", "fail", "Unpicklable: it holds a lock"),
        ("unprintable_exception", "fail", "Unprintable"),
        ("system_exit", "crash", "SystemExit"),
        ("hard_exit", "crash", "exited with status 0"),
        ("segfault", "crash", "killed by SIGSEGV"),
        ("sigkill", "crash", "killed by SIGKILL"),
        ("destroyed_group", "fail", "Default process group has not been initialized"),
    ],
)
def test_a_rank_raises_or_dies(suffer, fault, verdict, words, on):
    result = suffer(f"fault_{fault}_{on}")
    assert result.verdict == verdict
    assert words in result.message
    assert on == "all" or result.ranks[0].rank == 1
    assert fault != "segfault" or "in segfault" in result.ranks[0].traceback


@on_one_and_all
@pytest.mark.parametrize("fault", ["sigstop", "endless_loop", "holding_the_interpreter", "endless_flood"])
def test_a_rank_hangs(suffer, fault, on):
    result = suffer(f"fault_{fault}_{on}", timeout=SHORT_TIMEOUT)
    assert result.verdict == "timeout"
    last = next(rank for rank in result.ranks if rank.rank == 1)
    assert last.state == "hung"
    assert "in test_fault" in last.traceback
    assert len(last.output) < 200_000
    assert on == "all" or "rank 1" in result.message


@on_one_and_all
def test_a_hang_in_teardown(suffer, on):
    result = suffer(f"hang_in_teardown_{on}", timeout=SHORT_TIMEOUT)
    assert result.verdict == "timeout"
    assert result.message.endswith({"one": "rank 1", "all": "ranks 0, 1"}[on])


@on_one_and_all
@pytest.mark.parametrize(
    "change",
    ["default_dtype", "grad_mode", "environment", "working_folder", "warnings_as_errors", "closed_output"],
)
def test_changed_global_state_ends_with_its_case(suffer, change, on):
    # The all-reduce after a change of dtype on one rank has two sizes, at which gloo aborts.
    expected = "crash" if (change, on) == ("default_dtype", "one") else "pass"
    assert suffer(f"fault_{change}_{on}").verdict == expected


@pytest.mark.parametrize("method", ["group_destroyed_last", "collective_left_pending"])
def test_a_spoilt_group_is_replaced(suffer, method):
    assert suffer(method).verdict == "pass"


@on_one_and_all
def test_a_flood_keeps_its_two_ends(suffer, on):
    result = suffer(f"fault_flood_{on}")
    output = result.ranks[-1].output
    assert result.verdict == "pass"
    assert len(output) < 100_000
    assert "bytes left out" in output
    assert output.endswith("the last line\n")


@pytest.mark.parametrize(
    "method",
    ["missing_collective", "each_in_its_own_group", "missing_send_one", "missing_send_all", "skip_then_hang"],
)
def test_a_deadlock_does_not_wait_for_the_timeout(suffer, method):
    result = suffer(method)
    assert result.verdict == "timeout"
    assert "deadlocked" in result.message


@pytest.mark.parametrize(
    ("method", "deed", "stacks"),
    [("missing_collective", "finished without it", 2), ("mismatched_collective", "issued #1 broadcast", 3)],
)
def test_a_hang_report_names_who_diverged(run_case, method, deed, stacks):
    result = run_case(fault_cases.Trio, f"test_{method}")
    assert result.verdict == "timeout"
    assert result.seconds < PROMPTLY
    assert f"rank 1 diverged: rank 1 {deed}" in result.message
    assert "ranks 0, 2 issued #1 all_reduce" in result.message
    assert sum(f"in test_{method}" in rank.traceback for rank in result.ranks) == stacks
    assert {rank.collectives[0] for rank in result.ranks} == {"#0 all_reduce 16 B float32 on [0,1,2]"}


def test_a_group_that_cannot_be_made_is_a_deadlock(run_case):
    result = run_case(fault_cases.Trio, "test_group_that_one_member_skips")
    assert result.verdict == "timeout"
    assert "deadlocked; rank 0 waits for rank 1 to make a process group of ranks 0, 1" in result.message
    assert run_case(fault_cases.Trio, "test_group_with_a_late_member").verdict == "pass"


def test_watching_a_rank_keeps_none_of_its_tensors_alive(suffer):
    assert suffer("locals_die_with_their_frame").verdict == "pass"


def test_slow_work_is_no_deadlock(suffer):
    assert suffer("slow_rank").verdict == "pass"
    assert suffer("long_loop_of_collectives", fault_cases.Threads).verdict == "pass"


@pytest.mark.parametrize(
    ("method", "verdict"),
    [
        ("fault_exception_one", "fail"),
        ("fault_system_exit_one", "crash"),
        ("fault_segfault_one", "crash"),
        ("missing_collective", "timeout"),
        ("fault_default_dtype_all", "pass"),
        ("fault_grad_mode_one", "pass"),
    ],
)
def test_faults_in_threads(suffer, method, verdict):
    assert suffer(method, fault_cases.Threads).verdict == verdict


def test_a_hung_thread_is_killed(suffer):
    result = suffer("fault_endless_loop_one", fault_cases.Threads, timeout=SHORT_TIMEOUT)
    assert result.verdict == "timeout"


def is_gone(pid):
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def test_what_a_rank_started_ends_with_it(suffer):
    children = [int(rank.output) for rank in suffer("child_process").ranks]
    assert len(children) == 2
    assert wait_until(lambda: all(map(is_gone, children)), PROMPTLY)


def test_a_worker_that_dies_between_cases_is_not_blamed_on_the_next(run_case, cpu_runner):
    worker = int(run_case(fault_cases.Processes, "test_process_id").ranks[0].output)
    os.kill(worker, signal.SIGKILL)
    assert cpu_runner.nodes[0].connection.poll(PROMPTLY)
    assert run_case(fault_cases.Processes, "test_healthy").verdict == "pass"
