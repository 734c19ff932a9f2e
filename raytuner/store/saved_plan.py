"""Saved plans: a winner that later runs reuse without a trial. docs/results.md describes the format."""

import contextlib
import json
import logging
import math
from pathlib import Path
from typing import Any

from raytuner.core.errors import InputError
from raytuner.job.documents import parse_json
from raytuner.job.text import read_text
from raytuner.store.digests import Fingerprint, cluster_facts, differences
from raytuner.store.safe_writes import replace_file

logger = logging.getLogger("raytuner")

FORMAT_VERSION = 1
_MAX_PLAN_BYTES = 64 * 1024 * 1024


def save_plan(path: Path, best: dict[str, Any], fingerprint: Fingerprint) -> None:
    with contextlib.suppress(OSError, ValueError, KeyError, TypeError):
        if not best["measured"] and json.loads(path.read_text())["measured"]:
            logger.warning("%s holds a measured plan, so the estimate is not saved over it", path)
            return
    replace_file(path, json.dumps({"format": FORMAT_VERSION, **best, "fingerprint": fingerprint}, indent=2) + "\n")


def load_plan(path: Path, fingerprint: Fingerprint, cluster: dict[str, Any]) -> dict[str, Any] | None:
    """The plan if it holds for this job and cluster. Otherwise a warning says why not."""
    if not path.exists():
        logger.warning("there is no saved plan at %s yet", path)
        return None
    try:
        plan = parse_json(read_text(path, _MAX_PLAN_BYTES), str(path))
        if plan["format"] > FORMAT_VERSION:
            logger.warning("the saved plan %s is not used: format %s is from a newer raytuner", path, plan["format"])
            return None
        changed = differences(plan["fingerprint"], fingerprint)
        parts_are_whole = {"model", "command", "GPU model", "GPU count"} <= set(plan["fingerprint"])
        if not (parts_are_whole and isinstance(plan["candidate"], dict) and plan["global_batch_size"] > 0):
            raise ValueError("parts of it are missing")
        if plan["metric"] is not None and not math.isfinite(plan["metric"]):
            raise ValueError("its metric is not a number")
        notes = [_describe(part, plan["cluster"], cluster) for part in changed]
    except (InputError, ValueError, KeyError, TypeError, AttributeError) as error:
        logger.warning("the saved plan %s is damaged and not used (%s)", path, error)
        return None
    if changed:
        logger.warning("the saved plan %s is not used: %s", path, "; ".join(notes))
    return None if changed else plan


def _describe(part: str, then: dict[str, Any], now: dict[str, Any]) -> str:
    before, after = cluster_facts(then), cluster_facts(now)
    if part not in after:
        return f"the job's {part} differs"
    return f"the {part} differs (was {before[part]}, is {after[part]})"
