"""Lends teams to cases: a warm one where there is one, on devices that no other running case uses."""

from collections import Counter
from dataclasses import dataclass

from fsdp_conformance.authoring.description import Case
from fsdp_conformance.ranks.inbox import Inbox
from fsdp_conformance.ranks.messages import Machine
from fsdp_conformance.ranks.node import Node
from fsdp_conformance.ranks.team import Team
from fsdp_conformance.trial.job import Mode, WorkerConfig
from fsdp_conformance.trial.settings import Settings

#: Idle workers hold memory, and on a GPU a context of up to 1 GiB each.
_WARM_WORKERS, _MORE_PER_JOB = 12, 6


@dataclass(frozen=True)
class World:
    """What makes one team as good as another."""

    mode: Mode
    size: int
    #: For each worker, the number of its node and the index of its device.
    places: tuple[tuple[int, int], ...]


def must_share(case: Case, machines: list[Machine]) -> bool:
    if case.mode in (Mode.THREAD, Mode.FAKE) or machines[0].device == "cpu":
        return False
    per_node = -(-case.world_size // len(machines))
    return any(len(machine.devices) < per_node for machine in machines)


def place(case: Case, machines: list[Machine], taken: set[tuple[int, int]]) -> World | None:
    """The case's world on the first devices that are not `taken`, or `None` if there are too few."""
    workers = 1 if case.mode in (Mode.THREAD, Mode.FAKE) else case.world_size
    # Dealt out in turn, so that even a world of two spans the nodes.
    turns = [divmod(position, len(machines)) for position in range(workers)]
    free = [[d for d in machine.devices if (node, d) not in taken] for node, machine in enumerate(machines)]
    for node, wanted in Counter(node for _, node in turns).items():
        if len(free[node]) < min(wanted, len(machines[node].devices)):
            return None
    places = tuple((node, free[node][turn % len(free[node])] if free[node] else turn) for turn, node in turns)
    return World(case.mode, case.world_size, places)


class Pool:
    def __init__(self, nodes: list[Node], inbox: Inbox, jobs: int) -> None:
        self._nodes, self._inbox, self._jobs = nodes, inbox, jobs
        #: Least recently used first.
        self._idle: dict[Team, World] = {}
        self._busy: dict[Team, tuple[World, Case]] = {}

    def lend(self, case: Case, machines: list[Machine], settings: Settings) -> Team | None:
        """`None` while other cases have the devices that it needs."""
        # Every process has simulated devices of its own.
        is_private = machines[0].device in ("cpu", "sim") and not machines[0].is_exclusive
        rivals = [] if is_private else list(self._busy.values())
        # A case that asks for several devices may use any of them.
        if rivals and any(each.min_devices > 1 for each in (case, *(other for _, other in rivals))):
            return None
        world = place(case, machines, {taken for other, _ in rivals for taken in other.places})
        if world is None:
            return None
        self._retire([team for team in self._idle if not team.usable])
        team = next((team for team in reversed(self._idle) if self._idle[team] == world), None)
        if team is None:
            if any(machine.is_exclusive for machine in machines):
                self._retire([t for t, other in self._idle.items() if set(other.places) & set(world.places)])
            team = Team(self._configs(case, world, machines, settings), self._inbox)
        self._idle.pop(team, None)
        self._busy[team] = world, case
        jobs = self._jobs if is_private else min(self._jobs, sum(len(each.devices) for each in machines))
        most_warm = _WARM_WORKERS + _MORE_PER_JOB * (jobs - 1)
        while self._idle and sum(len(t.members) for t in (*self._idle, *self._busy)) > most_warm:
            self._retire([min(self._idle, key=lambda team: self._idle[team].mode is Mode.PROCESS)])
        return team

    def take_back(self, team: Team, *, keep: bool) -> None:
        self._idle[team] = self._busy.pop(team)[0]
        if not (keep and team.usable):
            self._retire([team])

    def clear(self) -> None:
        self._retire(list(self._idle))

    def _retire(self, teams: list[Team]) -> None:
        for team in teams:
            del self._idle[team]
            team.disband()

    def _configs(
        self, case: Case, world: World, machines: list[Machine], settings: Settings
    ) -> list[tuple[Node, WorkerConfig]]:
        machine, shares = machines[0], must_share(case, machines)
        backend = (machine.shared_backend if shares else None) or machine.backend
        first_rank = case.world_size - 1 if case.mode is Mode.FAKE else 0
        configs = []
        for rank, (node, index) in enumerate(world.places, start=first_rank):
            config = WorkerConfig(
                settings=settings,
                mode=case.mode,
                rank=rank,
                world_size=case.world_size,
                local_rank=index,
                device=machine.device,
                device_index=index if machine.devices else 0,
                backend=backend,
                host=self._nodes[0].host,
                environment=machine.log_switch if case.log_switch else {},
                shares_device=shares,
            )
            configs.append((self._nodes[node], config))
        return configs
