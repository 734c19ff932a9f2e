"""Everything that can be set for a trainer without an adapter: in its command, in its files, and by its own parser."""

import ast
import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path
from typing import Any

from raytuner.command.config_files import flattened
from raytuner.command.flags import OVERRIDE
from raytuner.command.scripts import text_of
from raytuner.core.errors import InputError, logger
from raytuner.frameworks.arguments import CONFIG_SUFFIXES, config_files_in
from raytuner.frameworks.invocation import Invocation

OF_THE_PARSER = "the script's"
_MOST_MODULES_READ = 40


@dataclass(frozen=True)
class Knob:
    name: str
    """In lower case and with `_`. That of a nested key has its dots."""
    value: Any
    spelling: str
    """The flag or the key, as the trainer takes it."""
    origin: str
    word: int | None = None
    """Where it stands in the script's arguments. For `--flag value`, that is the flag."""
    file: str | None = None
    """The JSON, YAML or TOML file that holds it, if that is the only way to set it."""
    is_switch: bool = False
    """A flag without a value."""
    is_default: bool = False
    """Only the script knows of it."""
    help: str = ""

    @property
    def leaf(self) -> str:
        return self.name.rpartition(".")[2]


def plain(spelling: str) -> str:
    return spelling.lstrip("-+").replace("-", "_").lower()


class TrainerSource:
    """The script, and the modules beside it that it imports. Nothing is run."""

    def __init__(self, call: Invocation, cwd: Path) -> None:
        words = call.words
        script = next((word for word in words if word.endswith(".py")), "")
        module = next((after for word, after in pairwise(words) if word == "-m"), words[0] if words else "")
        self.folder = cwd / Path(script).parent
        main = call.source or text_of(cwd / f"{module.replace('.', '/')}.py") or ""
        imported = re.findall(r"(?m)^\s*(?:from|import) \.*([\w.]+)", main)[:_MOST_MODULES_READ]
        paths = (folder / f"{name.replace('.', '/')}.py" for name in imported for folder in (self.folder, cwd))
        others = (text for path in dict.fromkeys(paths) if "add_argument(" in (text := text_of(path) or ""))
        self.texts = [main, *others]

    def has(self, pattern: str) -> bool:
        return any(re.search(pattern, text) for text in self.texts)


def knobs_of(call: Invocation, source: TrainerSource, cwd: Path) -> list[Knob]:
    """Of two with one name, only the one that wins is there."""
    declared = [*(each for text in source.texts for each in _declared(text))]
    aliases = {flag: knob for knob, flags in declared for flag in flags}
    found = [*(knob for knob, _ in declared), *_in_python_configs(call, source, cwd), *_in_hydras_file(call, source)]
    for path, section in config_files_in(call.words):
        values = flattened(_keys_of(call, path), section).items()
        found += [
            Knob(plain(key), value, key.removeprefix(f"{section}."), f"{key} in {path}", file=path)
            for key, value in values
        ]
    return [*{knob.name: knob for knob in (*found, *_in_words(call.words, aliases))}.values()]


def _keys_of(call: Invocation, path: str) -> Mapping[str, Any]:
    """The trainer may have a syntax of its own, so a file that we cannot parse is no error."""
    try:
        return call.read(path, optional=True) or call.read(path)
    except (InputError, OSError) as error:
        logger.warning("no axis is wired into %s, as it cannot be read: %s", path, error)
        return {}


def _in_words(words: list[str], aliases: dict[str, Knob]) -> Iterator[Knob]:
    for index, (word, following) in enumerate(zip(words, [*words[1:], "--"])):
        if re.match(r"--?[A-Za-z]", word) and not (word == "-m" and index < 2):
            flag, equals, value = word.partition("=")
            declared = aliases.get(flag)
            is_bare = not equals and (bool(re.match(r"--?[A-Za-z]|--$", following) or OVERRIDE.fullmatch(following)))
            is_bare = declared.is_switch if declared and not equals else is_bare
            name, text = (declared.name, declared.help) if declared else (plain(flag), "")
            yield Knob(
                name,
                True if is_bare else value if equals else following,
                flag,
                flag,
                index,
                is_switch=is_bare,
                help=text,
            )
        elif match := OVERRIDE.fullmatch(word):
            yield Knob(plain(match["name"]), match["value"], word.partition("=")[0], f"{match['name']}=", index)


def _declared(text: str) -> Iterator[tuple[Knob, list[str]]]:
    """The options of argparse, click and Fire, each with all its flags."""
    with suppress(SyntaxError, ValueError, RecursionError):
        tree = ast.parse(text)
        started = {*re.findall(r"\b(?:Fire|CLI|typer\.run)\((\w+)", text)}
        for node in ast.walk(tree):
            if isinstance(node, ast.Call) and getattr(node.func, "attr", "") in ("add_argument", "option"):
                flags = [flag for flag in map(_literal, node.args) if isinstance(flag, str) and flag.startswith("-")]
                keys = {each.arg: _literal(each.value) for each in node.keywords}
                is_switch = keys.get("action") == "store_true" or bool(keys.get("is_flag"))
                if flags and (is_switch or "action" not in keys):
                    flag = next((each for each in flags if each.startswith("--")), flags[0])
                    value = bool(keys.get("default")) if is_switch else keys.get("default")
                    yield _default(flag, value, is_switch, str(keys.get("help") or "")), flags
            elif isinstance(node, ast.FunctionDef) and node.name in started and "typer.run" not in text:
                for name, default in zip(node.args.args[::-1], node.args.defaults[::-1]):
                    yield _default(f"--{name.arg}", _literal(default)), [f"--{name.arg}"]


def _default(flag: str, value: Any, is_switch: bool = False, text: str = "") -> Knob:
    return Knob(plain(flag), value, flag, f"{OF_THE_PARSER} {flag}", is_switch=is_switch, is_default=True, help=text)


def _in_python_configs(call: Invocation, source: TrainerSource, cwd: Path) -> Iterator[Knob]:
    """nanoGPT and its descendants keep their settings in global variables, which `--name=value` overrides."""
    if source.has(r"exec\(open\(.*configurator"):
        files = [word for word in call.words if word.endswith(".py")]
        for name in files:
            with suppress(SyntaxError, ValueError):
                for node in ast.parse(text_of(cwd / name) or "").body:
                    if isinstance(node, ast.Assign) and isinstance(target := node.targets[0], ast.Name):
                        origin = f"{target.id} in {name}"
                        yield Knob(plain(target.id), _literal(node.value), f"--{target.id}", origin, is_default=True)


def _in_hydras_file(call: Invocation, source: TrainerSource) -> Iterator[Knob]:
    """The file that the script names itself. Its keys are set by overrides."""
    if main := re.search(r"hydra(?:\.main|_runner)\(([^)]*)\)", source.texts[0]):
        given = dict(re.findall(r"""config_(path|name)\s*=\s*["']([^"']*)""", main[1]))
        folder, name = (
            call.get(f"--config-{part}", f"-c{part[0]}") or given.get(part, "") for part in ("path", "name")
        )
        path = source.folder / folder / (name if name.endswith(CONFIG_SUFFIXES) else f"{name}.yaml")
        for key, value in flattened(call.read(str(path), optional=True)).items():
            yield Knob(plain(key), value, key, f"{key} in {path.name}")


def _literal(node: ast.expr) -> Any:
    if isinstance(node, ast.BinOp) and isinstance(node.op, ast.Mult):
        left, right = _literal(node.left), _literal(node.right)
        return left * right if type(left) is type(right) is int else None
    return node.value if isinstance(node, ast.Constant) else None
