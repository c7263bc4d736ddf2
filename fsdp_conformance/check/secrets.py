"""Masks tokens, keys and passwords in what `check` prints and stores."""

import re
from collections.abc import Iterable, Mapping, Sequence
from itertools import pairwise

MASK = "***"
_SHORTEST = 4
_ALWAYS = {
    "password",
    "passwd",
    "passphrase",
    "secret",
    "secrets",
    "apikey",
    "credential",
    "credentials",
    "pat",
}
#: These also name things that are no secret, as in `--eos-token` and `--text-key`.
_SOMETIMES = {"token", "key", "auth", "authorization", "webhook", "dsn"}
_SERVICES = {
    "api",
    "access",
    "secret",
    "private",
    "auth",
    "hf",
    "hub",
    "wandb",
    "license",
    "bearer",
    "session",
}
_VOCABULARY = {"eos", "bos", "pad", "unk", "sep", "cls", "mask", "eot", "image", "special", "stop", "per"}
_BY_SHAPE = re.compile(
    r"\b(?:hf_[A-Za-z0-9]{20,}|sk-[\w-]{20,}|gh[pousr]_\w{20,}|github_pat_\w{20,}|glpat-[\w-]{20,}"
    r"|A[KS]IA[A-Z0-9]{16}|xox[a-z]-[\w-]{10,}|AIza[\w-]{30,}|wandb_v\d_\w{20,})"
    r"|(?<=[Bb]earer )[\w.~+/=-]{8,}|(?<=hooks\.slack\.com/)[\w/]+|(?<=login )[0-9a-f]{40}"
)
_IN_URL = re.compile(r"://(?:[^/\s:@]*:([^/\s@]+)|([^/\s:@]{16,}))@")
#: `name=value`, `'name': 'value'` and the like.
_ASSIGNMENT = re.compile(r"""(?<![\w.-])([\w.-]{1,80})["']?(?: ?=|:) ?(?=(["']?)([^\s"',;&(){}\[\]]+))""")


class Secrets:
    """Knows the secrets of a command line and of an environment by their names, and others by their look."""

    def __init__(self, words: Sequence[str], environments: Iterable[Mapping[str, str]]) -> None:
        named = [word.partition("=")[::2] for word in words if re.match(r"[-+\w.]+=", word)]
        named += [
            (a, b) for a, b in pairwise(words) if re.fullmatch(r"-[-\w.]+", a) and not b.startswith("--")
        ]
        self._in_words = {value for name, value in named if _is_secret(name, value)}
        values = {text for each in environments for name, text in each.items() if _is_secret(name, text)}
        values |= self._in_words | {value for word in words for value in _shown_in(word)}
        self._values = {value for value in values if len(value) >= _SHORTEST}

    def learn_from(self, text: str) -> None:
        """A script may print a secret from its config once with its name, and once without."""
        self._values |= {value for value in _shown_in(text) if len(value) >= _SHORTEST}

    def mask(self, text: str) -> str:
        for value in sorted(self._values | set(_shown_in(text)), key=len, reverse=True):
            # A short one could be a part of any word.
            pattern = re.escape(value) if len(value) >= 8 else rf"(?<![^\W_]){re.escape(value)}(?![^\W_])"
            text = re.sub(pattern, MASK, text) if len(value) >= _SHORTEST else text
        return text

    def mask_word(self, word: str) -> str:
        name, equals, value = word.partition("=")
        if value in self._in_words:
            return f"{name}{equals}{MASK}"
        return MASK if word in self._in_words else self.mask(word)


def _shown_in(text: str) -> list[str]:
    values = [*_BY_SHAPE.findall(text), *(password or token for password, token in _IN_URL.findall(text))]
    for name, quote, value in _ASSIGNMENT.findall(text):
        # Unquoted, it may be the name of a variable in a line of source.
        is_literal = quote or any(map(str.isdigit, value))
        values += [value] if is_literal and _is_secret(name, value) else []
    # A command inside one word, as for `bash -c`.
    return values + [
        v for name, v in re.findall(r"(?<!\S)(--[\w.-]+) +([^\s-]\S*)", text) if _is_secret(name, v)
    ]


def _is_secret(name: str, value: str) -> bool:
    parts = [part.lower() for part in re.findall(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+", name)]
    if not parts or value.lower() in ("", "none", "null", "true", "false", MASK) or value.startswith("<"):
        return False
    if parts[-2:] == ["key", "id"] or parts[-2:] == ["webhook", "url"]:
        parts.pop()
    if parts[-1] in _ALWAYS:
        return True
    if parts[-1] not in _SOMETIMES or _VOCABULARY.intersection(parts[-2:]):
        return False
    is_plain_word = parts[-1] == "key" and re.fullmatch(r"[a-z_./]{1,24}|\d{1,6}", value)
    return bool(_SERVICES.intersection(parts)) or not is_plain_word
