"""Keeps tokens, keys and passwords out of the files that people pass on: the report, CSVs, journal and job."""

import re
from collections.abc import Iterable, Iterator, Mapping

MASK = "<hidden>"
_SHORTEST_SECRET_CHARS = 4
_SECRET_NAME = re.compile(
    r"(?:^|_)(?:token|secret|password|passwd|passphrase|credentials?|authorization|apikey|pat)$|secret_|password_"
    r"|(?:api|access|secret|private|auth|licen[sc]e|wandb|hf|hub|account|subscription)_key"
)
_TEXT_TOKEN = re.compile(
    r"(?:[be]os|eo[dt]|pad|unk|sep|cls|mask|start|end|stop|special|image|per|next|first|last)_token$"
)
_NO_SECRET = re.compile(r"true|false|none|null|auto|[\d.]{0,7}", re.IGNORECASE)
_TOKEN = re.compile(r"(?<![\w/.-])(?:hf_[A-Za-z0-9]{30,}|(?:ghp_|github_pat_|sk-|glpat-)[\w-]{20,})")
_WELL_KNOWN = re.compile(r"\b(?:hf_|ghp_|github_pat_|sk-|glpat-)[\w-]{20,}|(?<=://)[^\s/:@]{1,100}:[^\s/@]{1,200}(?=@)")
_URL_PASSWORD = re.compile(r"://[^\s/:@]{0,100}:([^\s/@]{1,200})@")
_KEY_AND_VALUE = re.compile(
    r"""(?<![\w.-])([\w.-]{1,80})\\?["']?\s*:\s*\\?["']?(?:(?i:bearer|basic|token) +)?([^\s"'\\,{}]+)"""
)
"""As in an HTTP header, or in JSON."""
_SERVICE = re.compile(r"(?:^|[._-])(?:wandb|comet|neptune|swanlab)$", re.IGNORECASE)
_LOOKS_LIKE_A_KEY = re.compile(r"(?=.*\d)(?=.*[A-Za-z])[\w=+-]{20,}")
_ASSIGNMENT = re.compile(
    r"""(?<![\w.-])(?P<name>--?[\w.-]{1,80}(?==| )|[\w.-]{1,80}(?==))[= ](?P<value>'[^']*'|"[^"]*"|[^\s'"-]\S*)"""
)


def is_secret_name(name: str) -> bool:
    """For a flag, a key or a variable. A tokenizer's tokens, such as --eos_token, are no secrets."""
    plain = re.sub(r"[.-]", "_", name.lower()).strip("_")
    return bool((_SECRET_NAME.search(plain) or name.endswith("_KEY")) and not _TEXT_TOKEN.search(plain))


def _is_secret(name: str, value: str) -> bool:
    """OpenRLHF, for one, takes the key as the value of --use_wandb."""
    return is_secret_name(name) or bool(_SERVICE.search(name) and _LOOKS_LIKE_A_KEY.fullmatch(value))


def _assignments_in(word: str) -> Iterator[tuple[str, str]]:
    """Also those within another's value, as in a container's `--env=A=1,KEY=secret`."""
    position = 0
    while match := _ASSIGNMENT.search(word, position):
        position, value = match.start("value"), match["value"].strip("'\"")
        yield from ((match["name"], text) for text in (value, re.split(r",\w+=", value, maxsplit=1)[0]))


def secrets_in(words: Iterable[str], env: Mapping[str, str]) -> tuple[str, ...]:
    """The secret values of a command and its environment, longest first."""
    words = [*words]
    pairs = [*env.items(), *((flag, value) for flag, value in zip(words, words[1:]) if flag.startswith("-"))]  # noqa: RUF007
    pairs += [pair for word in words for pair in _assignments_in(word)]
    texts = [*words, *env.values()]
    pairs += [pair for text in texts for pair in _KEY_AND_VALUE.findall(text) if not pair[1].startswith("//")]
    found = {value for name, value in pairs if _is_secret(name, value) and not value.startswith("--")}
    found |= {password for text in texts for password in _URL_PASSWORD.findall(text)}
    found |= {token for text in texts for token in _TOKEN.findall(text)}
    usable = [value for value in found if len(value) >= _SHORTEST_SECRET_CHARS and not _NO_SECRET.fullmatch(value)]
    return tuple(sorted(usable, key=lambda value: (-len(value), value)))


def hide_secrets(text: str, secrets: Iterable[str] = ()) -> str:
    """Also hides what follows a secret's name, and the tokens of well-known services, whatever their values."""
    for secret in secrets:
        text = text.replace(secret, MASK)
    position = 0
    while match := _ASSIGNMENT.search(text, position):
        position = match.start("value")
        if _is_secret(match["name"], match["value"].strip("'\"")) and not _NO_SECRET.fullmatch(match["value"]):
            text = text[:position] + MASK + text[match.end() :]
    return _WELL_KNOWN.sub(MASK, text)
