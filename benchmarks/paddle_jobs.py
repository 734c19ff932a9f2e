"""Plans every auto_tuner job file below a folder, and runs it through the drop-in with the stub trainer.

    python benchmarks/paddle_jobs.py FOLDER

The files' relative paths must resolve from FOLDER. It is copied first, and never written to.
"""

import json
import re
import shutil
import sys
from pathlib import Path

from stub_runs import stub_job

import raytuner
from tests.support import STUB, read_csv


def main(folder: Path) -> None:
    for path in sorted(folder.rglob("*.json")):
        job = json.loads(path.read_text())
        if "run_cmd" not in job:
            continue
        search = raytuner.Search(raytuner.load_job(path, {"gpus_per_node": 8}))
        with stub_job() as stub:
            shutil.copytree(folder, stub.folder, dirs_exist_ok=True, copy_function=shutil.copyfile)
            stub.script(label=job["metric_cfg"]["name"])
            copy = stub.folder / path.relative_to(folder)
            files = sorted(set(re.findall(r'"([^"]+\.(?:json|ya?ml))"', json.dumps(job["run_cmd"]))))
            flags = ["--cpu", "--nproc_per_node", "8", "--set", "task_limit=4", "--auto_tuner_json", copy]
            stub.run(words=[*flags, STUB, stub.folder / "script.json", *files])
            statuses = [row["status"] for row in read_csv(copy.with_name(f"{copy.stem}_history.csv"))]
            print(f"{path.name}: {len(search.candidates)} candidates; {statuses}; {len(stub.launches())} launches")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
