"""Fingerprints: digests of what must stay the same for stored results to hold. The values are never stored."""

import hashlib
import json
from typing import Any

Fingerprint = dict[str, str]
"""A digest for each part, under the name by which a message speaks of that part."""


def digest(value: Any) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True, default=str).encode()).hexdigest()[:16]


def cluster_facts(cluster: dict[str, Any]) -> dict[str, Any]:
    memory_gib = cluster["gpu_memory_gib"]
    return {
        "GPU model": cluster["gpu_name"],
        # In whole GiB, as drivers differ a little in what they report.
        "GPU memory": memory_gib and round(memory_gib),
        "node count": cluster["nodes"],
        "GPU count": cluster["nodes"] * cluster["gpus_per_node"],
    }


def cluster_fingerprint(cluster: dict[str, Any]) -> Fingerprint:
    return {part: digest(fact) for part, fact in cluster_facts(cluster).items()}


def differences(stored: Fingerprint, current: Fingerprint) -> list[str]:
    """Parts that a later release added are not compared."""
    return [part for part, value in stored.items() if current.get(part, value) != value]
