"""A command refuses an option that would have no effect."""

import argparse
from types import SimpleNamespace

import pytest

from fsdp_conformance.cli import main, mutate_package
from fsdp_conformance.spec.errors import SetupError

PACKAGE = "mutants --package reference_impl --fsdp-impl reference"


@pytest.mark.parametrize(
    ("words", "complaint"),
    [
        ("mutants --sample 5", "--sample has no effect without --package"),
        ("mutants --seconds-each 5", "--seconds-each has no effect without --package"),
        ("mutants --state s.json", "--state has no effect without --package"),
        (f"{PACKAGE} --quick", "about the planted mutants"),
        (f"{PACKAGE} --assertions", "about the planted mutants"),
        ("fuzz --program clip=two --minutes 3", "runs one program"),
        ("report --schema reports/latest", "Give it alone"),
        ("spec --markdown parity", "Give it no names"),
    ],
)
def test_it_is_refused(capsys, words, complaint):
    assert main(words.split()) == 2
    assert complaint in capsys.readouterr().err


def test_a_package_is_changed_only_on_the_device_of_its_reach():
    def settings(device):
        args = argparse.Namespace(fsdp_device=device, fsdp_impl="reference", fsdp_timeout=1)
        return mutate_package._settings(args, SimpleNamespace(device="sim", seed=0))

    assert settings(None).device == settings("sim").device == "sim"
    with pytest.raises(SetupError, match="`reach` ran on sim"):
        settings("cpu")
