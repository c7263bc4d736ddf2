from fsdp_conformance.cli import main


def test_doctor_on_cpu_says_what_is_missing_and_how_to_get_it(capsys):
    assert main(["doctor", "--fsdp-device", "cpu"]) == 0
    printed = " ".join(capsys.readouterr().out.split())
    assert "Two ranks started and trained a step." in printed
    assert "not-run: needs 1 accelerator" in printed
    assert "apt-get install g++" in printed
    assert "torch-fsdp2: ready" in printed
