"""Each hazard is reported without its synchronization, and is quiet with it."""

import io

import hypothesis
import hypothesis.strategies as st
import pytest
import torch
import torch.distributed as dist
from sim_process import on_sim

from fsdp_conformance import Change, sim, torch_has
from fsdp_conformance.sim import RaceKind
from fsdp_conformance.sim.regions import overlap


def ones(*shape):
    return torch.ones(*shape or (4,), device="sim")


def read_after_write(side, x, pinned, safe):
    x.add_(1)
    if safe:
        side.wait_stream(torch.sim.current_stream())
    with side:
        x.sum()


def write_after_read(side, x, pinned, safe):
    with side:
        x.sum()
    if safe:
        torch.sim.current_stream().wait_event(side.record_event())
    x.zero_()


def event_recorded_too_early(side, x, pinned, safe):
    early = side.record_event()
    with side:
        x.add_(1)
    (side.record_event() if safe else early).wait()
    x.sum()


def host_waits_for_the_wrong_stream(side, x, pinned, safe):
    with side:
        x.add_(1)
        if safe:
            x[0].item()
    torch.sim.current_stream().synchronize()
    x.sum()


def host_waits_for_the_wrong_device(side, x, pinned, safe):
    with side:
        x.add_(1)
    torch.sim.synchronize(0 if safe else 1)
    x.sum()


def upload_does_not_block(side, x, pinned, safe):
    with side:
        x.copy_(torch.ones(4), non_blocking=not safe)
    x.sum()


def interleaved_views(side, x, pinned, safe):
    x[::2].zero_()
    with side:
        x[1 if safe else 2 :: 2].zero_()


def collective_not_awaited(side, x, pinned, safe):
    work = dist.all_reduce(x, async_op=True)
    if safe:
        work.wait()
    x.sum()


def collective_awaited_on_another_stream(side, x, pinned, safe):
    future = dist.all_reduce(x, async_op=True).get_future()
    with torch.sim.stream(None if safe else side):
        future.wait()
    x.sum()


def backward_reads_a_side_stream(side, x, pinned, safe):
    loss = (ones().requires_grad_() * x).sum()
    side.wait_stream(torch.sim.current_stream())
    with side:
        x.data.add_(1)
    if safe:
        torch.sim.current_stream().wait_stream(side)
    loss.backward()


def freed_without_record_stream(side, x, pinned, safe):
    temporary = ones()
    side.wait_stream(torch.sim.current_stream())
    with side:
        temporary.sum()
    if safe:
        temporary.record_stream(side)
    del temporary
    ones()


def storage_freed_before_the_wait(side, x, pinned, safe):
    with side:
        x.sum()
    x.untyped_storage().resize_(0)
    if safe:
        torch.sim.current_stream().wait_stream(side)
    ones()


def fresh_buffer_written_on_another_stream(side, x, pinned, safe):
    ones()
    buffer = torch.empty_like(x)
    if safe:
        side.wait_stream(torch.sim.current_stream())
    with side:
        buffer.zero_()


def upload_source_overwritten(side, x, pinned, safe):
    x.copy_(pinned, non_blocking=True)
    if safe:
        torch.sim.current_stream().synchronize()
    pinned.mul_(2)


def download_only_awaited_by_a_stream(side, x, pinned, safe):
    with side:
        downloaded = x.to("cpu", non_blocking=True)
    side.synchronize() if safe else torch.sim.current_stream().wait_stream(side)
    downloaded + 1


def pageable_download_blocks(side, x, pinned, safe):
    (torch.empty(4) if safe else pinned).copy_(x, non_blocking=True).sum()


HAZARDS = {
    read_after_write: RaceKind.MISSING_WAIT,
    write_after_read: RaceKind.MISSING_WAIT,
    event_recorded_too_early: RaceKind.MISSING_WAIT,
    host_waits_for_the_wrong_stream: RaceKind.MISSING_WAIT,
    host_waits_for_the_wrong_device: RaceKind.MISSING_WAIT,
    upload_does_not_block: RaceKind.MISSING_WAIT,
    interleaved_views: RaceKind.MISSING_WAIT,
    collective_not_awaited: RaceKind.MISSING_WAIT,
    collective_awaited_on_another_stream: RaceKind.MISSING_WAIT,
    backward_reads_a_side_stream: RaceKind.MISSING_WAIT,
    freed_without_record_stream: RaceKind.REUSE,
    storage_freed_before_the_wait: RaceKind.REUSE,
    fresh_buffer_written_on_another_stream: RaceKind.REUSE,
    upload_source_overwritten: RaceKind.HOST_ACCESS,
    download_only_awaited_by_a_stream: RaceKind.HOST_ACCESS,
    pageable_download_blocks: RaceKind.HOST_ACCESS,
}


@pytest.mark.parametrize("hazard", HAZARDS)
@on_sim(ranks=1)
def test_hazard_is_reported_unless_synchronized(hazard):
    for safe, expected in ((True, set()), (False, {HAZARDS[hazard]})):
        operands = torch.sim.Stream(), ones(), torch.ones(4).pin_memory()
        with sim.record_races() as report:
            hazard(*operands, safe)
        assert {race.kind for race in report.races} == expected, (safe, report)
        assert report.accesses > 0


def step_optimizer(gradient, **variant):
    weight = torch.ones(4, requires_grad=True)
    weight.grad = gradient
    torch.optim.Adam([weight], **variant).step()


HOST_READS = {
    "item": lambda tensor: tensor[0].item(),
    "clone": lambda tensor: tensor.clone(),
    "cat": lambda tensor: torch.cat([tensor, tensor]),
    "tolist": lambda tensor: tensor.tolist(),
    "numpy": lambda tensor: tensor.numpy(),
    "save": lambda tensor: torch.save(tensor, io.BytesIO()),
    "foreach_optimizer": lambda tensor: step_optimizer(tensor, foreach=True),
    "fused_optimizer": lambda tensor: step_optimizer(tensor, fused=True),
}


@pytest.mark.parametrize("read", HOST_READS)
@on_sim
def test_host_read_of_a_download_in_flight(read):
    with sim.record_races() as report:
        HOST_READS[read](ones().to("cpu", non_blocking=True))
    assert {race.kind for race in report.races} == {RaceKind.HOST_ACCESS}


@on_sim
def test_describing_or_dropping_pinned_memory_is_no_access():
    with sim.record_races() as report:
        downloaded = ones().to("cpu", non_blocking=True)
        assert downloaded.view(2, 2).detach().contiguous().cpu()[0].is_pinned()
        torch.zeros_like(downloaded)
        downloaded.to("sim", non_blocking=True)
        del downloaded
        torch.ones(4).pin_memory().to("sim", non_blocking=True).sum()
    assert report.races == []


@on_sim
def test_report_names_operations_streams_and_lines_once():
    side, x = torch.sim.Stream(), ones()
    with sim.record_races() as report:
        for _ in range(3):
            read_after_write(side, x, None, safe=False)
            torch.sim.synchronize()
        with pytest.raises(RuntimeError, match="cannot be nested"), sim.record_races():
            pass
    (race,) = report.races
    line = read_after_write.__code__.co_firstlineno
    source = f"{__file__}:{line + 1} in read_after_write"
    assert race.first == sim.Operation("aten::add_", "the default stream of sim:0", source, writes=True)
    assert f"aten::sum reads on stream {side.stream_id} of sim:0, at {__file__}:{line + 5}" in str(race)
    assert report.streams == 2


def bytes_of(region):
    offset, run, *outer = region
    covered = set(range(offset, offset + run))
    for count, stride in zip(outer[::2], outer[1::2], strict=True):
        covered = {byte + step * stride for byte in covered for step in range(count)}
    return covered


REGIONS = st.builds(
    lambda offset, run, outer: (offset, run, *(number for dimension in outer for number in dimension)),
    st.integers(0, 20),
    st.integers(1, 4),
    st.lists(st.tuples(st.integers(2, 4), st.integers(1, 16)), max_size=2),
)


@hypothesis.settings(max_examples=300, derandomize=True, deadline=None, database=None)
@hypothesis.given(REGIONS, REGIONS)
def test_overlap_is_exact(first, second):
    assert overlap(first, second) == bool(bytes_of(first) & bytes_of(second))


@on_sim
def test_assigning_a_number_at_two_indices_waits_only_where_cuda_uploads_it():
    x, table = torch.ones(4, device="sim"), torch.ones(2, 2, device="sim")
    index, side = torch.zeros(1, dtype=torch.long, device="sim"), torch.sim.Stream()
    with sim.record_races() as report:
        x.add_(1)
        table[index, index] = 2.0
        with torch.sim.stream(side):
            x.sum()
    assert bool(report.races) == torch_has(Change.ASSIGNMENT_DOES_NOT_WAIT)
