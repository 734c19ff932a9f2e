"""The job file's JSON Schema, for editors. `raytuner schema > job.schema.json` refreshes the shipped copy."""

from pathlib import Path
from typing import Any

from raytuner.config.schema import Job

SHIPPED_SCHEMA = Path(__file__).with_name("job.schema.json")


def job_json_schema() -> dict[str, Any]:
    schema = Job.model_json_schema()
    for section in (schema, *schema["$defs"].values()):
        for field in section["properties"].values():
            field.pop("title", None)
    # The short forms that the reader also takes.
    names = schema["$defs"]["SearchAlgorithm"]["properties"]["name"]["anyOf"][0]
    schema["properties"]["search_algo"] = {"anyOf": [schema["properties"]["search_algo"], names]}
    custom = schema["properties"]["custom_search_dim"]
    custom["additionalProperties"] = {"anyOf": [custom["additionalProperties"], {"type": "array", "minItems": 1}]}
    return {"$schema": "https://json-schema.org/draft/2020-12/schema", **schema, "title": "raytuner job"}
