"""The ready-made jobs, which can be given by name."""

from pathlib import Path

_PACKAGE = Path(__file__).parent.parent


def ready_made_jobs() -> dict[str, Path]:
    # Inside the package once installed, and beside it in a checkout.
    folder = _PACKAGE / "search_spaces" if (_PACKAGE / "search_spaces").is_dir() else _PACKAGE.parent / "search_spaces"
    return {path.stem: path for path in sorted(folder.glob("*.yaml"))}
