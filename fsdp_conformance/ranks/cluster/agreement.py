"""Refuses nodes that differ: their ranks would disagree, and the implementation would get the blame."""

from collections.abc import Sequence

from fsdp_conformance.ranks.messages import Machine
from fsdp_conformance.spec.errors import SetupError


def check_alike(names: Sequence[str], machines: Sequence[Machine]) -> None:
    first = _facts(machines[0])
    for name, machine in zip(names[1:], machines[1:], strict=True):
        facts = _facts(machine)
        differences = [
            f"{fact} is {first.get(fact, 'absent')} on {names[0]} but {facts.get(fact, 'absent')} on {name}"
            for fact in first | facts
            if first.get(fact) != facts.get(fact)
        ]
        if differences:
            raise SetupError(
                f"The nodes differ: {'; '.join(differences)}. "
                "Give them all the same devices, and the same environment at the same path."
            )


def _facts(machine: Machine) -> dict[str, str]:
    return machine.versions | {
        "the implementation": machine.adapter_name,
        "the set of features": ",".join(sorted(machine.features)),
        "the device": f"{machine.device} ({machine.device_name})",
        "the backend": machine.backend,
        "the suites' folder": machine.suites,
    }
