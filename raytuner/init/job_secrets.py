"""Keeps secrets out of the job file that `init` writes."""

import os
import re
import shlex
from collections.abc import Mapping

from raytuner.core.errors import logger
from raytuner.core.secrets import secrets_in


def without_secrets(text: str, exported: dict[str, str], is_command: bool = True) -> str:
    """Each secret becomes an `{env.NAME}` placeholder. `exported` has the variables of the user's script."""
    try:
        words = shlex.split(text) if is_command else [text]
    except ValueError:
        # Reading the job says what is wrong with it.
        return text
    env, before = {**os.environ, **exported}, [*words]
    for secret in secrets_in(words, env):
        if (holder := next((index for index, word in enumerate(words) if _holds(word, secret)), None)) is not None:
            name = next((name for name, value in env.items() if value == secret), None)
            if name is None:
                name = _variable_for(words[holder].partition(secret)[0] or words[holder - 1], env)
                logger.warning(
                    f"a secret in the command is not in the job file; export it as {name} before you run the job"
                )
                env[name] = secret
            words = [word.replace(secret, f"{{env.{name}}}") if _holds(word, secret) else word for word in words]
    return text if words == before else shlex.join(words) if is_command else words[0]


def _holds(word: str, secret: str) -> bool:
    """A short password may also be part of an ordinary word."""
    return bool(re.search(rf"(?<![\w.-]){re.escape(secret)}(?![\w.-])", word))


def _variable_for(text_before: str, taken: Mapping[str, str]) -> str:
    """Named after the flag or the key that the secret follows."""
    last_name = ["secret", *re.findall(r"[A-Za-z][\w-]*", text_before)][-1]
    name = "URL_PASSWORD" if "://" in text_before else last_name.upper().replace("-", "_")
    return next(each for each in (name, *(f"{name}_{n}" for n in range(2, 1000))) if each not in taken)
