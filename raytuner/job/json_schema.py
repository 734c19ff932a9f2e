"""The job file's JSON Schema, for editors. `raytuner schema > job.schema.json` refreshes the shipped copy."""

import ast
import inspect
from collections.abc import Iterator
from itertools import pairwise
from pathlib import Path
from typing import Any

from raytuner.job.schema import Job

SHIPPED_SCHEMA = Path(__file__).parent.parent / "config" / "job.schema.json"
"""The job files that `init` has written link to this path, so it must not move."""


def job_json_schema() -> dict[str, Any]:
    schema = Job.model_json_schema()
    sections = {"Job": schema, **schema["$defs"]}
    for section in sections.values():
        for field in section["properties"].values():
            field.pop("title", None)
    for section_name, key, description in _field_docstrings():
        sections[section_name]["properties"].get(key, {})["description"] = description
    # The short forms that the reader also takes.
    names = schema["$defs"]["SearchKeys"]["properties"]["name"]["anyOf"][0]
    schema["properties"]["search_algo"] = {"anyOf": [schema["properties"]["search_algo"], names]}
    custom = schema["properties"]["custom_search_dim"]
    custom["additionalProperties"] = {"anyOf": [custom["additionalProperties"], {"type": "array", "minItems": 1}]}
    return {"$schema": "https://json-schema.org/draft/2020-12/schema", **schema, "title": "raytuner job"}


def _field_docstrings() -> Iterator[tuple[str, str, str]]:
    """pydantic can collect these too, but only as each class is made, which slows every command by 0.1 s."""
    for section in ast.parse(Path(inspect.getfile(Job)).read_text(encoding="utf-8")).body:
        if isinstance(section, ast.ClassDef):
            for pair in pairwise(section.body):
                match pair:
                    case ast.AnnAssign(target=ast.Name(id=key)), ast.Expr(value=ast.Constant(value=str(text))):
                        yield section.name, key, text
