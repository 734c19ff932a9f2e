"""`raytuner schema`."""

import argparse
import json

from raytuner.job.schema import job_json_schema


def main(arguments: argparse.Namespace) -> int:
    print(json.dumps(job_json_schema(), indent=1))
    return 0
