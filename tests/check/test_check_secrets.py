import pytest
from checking import FSDP2, check, write_script

from fsdp_conformance.check.secrets import Secrets

TOKEN = "hf_" + "a1B2" * 8


def masked(line):
    words = line.split()
    return " ".join(map(Secrets(words, ()).mask_word, words))


@pytest.mark.parametrize(
    ("line", "shown"),
    [
        ("t.py --api-key=made1up", "t.py --api-key=***"),
        ("t.py --hub_token madeup --lr 3", "t.py --hub_token *** --lr 3"),
        ("t.py --password abc", "t.py --password ***"),
        ("t.py +logger.wandbApiKey=madeup", "t.py +logger.wandbApiKey=***"),
        ("-- env AWS_SECRET_ACCESS_KEY=made/up torchrun", "-- env AWS_SECRET_ACCESS_KEY=*** torchrun"),
        ("t.py --data https://me:madeup@host/x", "t.py --data https://me:***@host/x"),
        ("t.py --data https://host/x?token=made1up&a=1", "t.py --data https://host/x?token=***&a=1"),
        (f"t.py {TOKEN}", "t.py ***"),
        ('t.py --options {"auth_token":"madeup"}', 't.py --options {"auth_token":"***"}'),
    ],
)
def test_a_secret_is_masked(line, shown):
    assert masked(line) == shown


def test_what_only_sounds_like_a_secret_stays():
    line = (
        "t.py --tokenizer gpt2 --max-tokens 4096 --eos_token END --text-key content --use-auth-token --lr 3"
    )
    assert masked(line) == line


def test_no_report_and_no_output_shows_a_secret(tmp_path):
    script = """
        import sys
        print(sys.argv, sys.argv[2][10:], {"db_password": "third3made3up"}, "third3made3up")
        train(1)
        raise ValueError(f"cannot log in with {sys.argv[1][10:]}")
    """
    write_script(tmp_path, FSDP2, script)
    checked = check(tmp_path, "--api-key=first1made1up HUB_TOKEN=second2made2up", target="small.py")
    texts = [checked.output, *(path.read_text() for path in (tmp_path / "reports/check").iterdir())]
    assert len(texts) == 5 and all("cannot log in with" in text for text in texts)
    assert not any(f"{number}made{number}up" in text for number in "123" for text in texts)
