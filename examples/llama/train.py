"""Train a Llama-style model on synthetic tokens under a given parallel layout.

Start it once per rank with RANK, WORLD_SIZE, LOCAL_RANK, MASTER_ADDR and MASTER_PORT set, as torchrun does,
or with none of them for a single process:

    torchrun --nproc-per-node 4 examples/llama/train.py --mp 2 --pp 2 --micro-batch-size 2
"""

import os
import sys

from config import ConfigError, parse_config


def main() -> None:
    try:
        config = parse_config(sys.argv[1:], world_size=int(os.environ.get("WORLD_SIZE", "1")))
    except ConfigError as error:
        sys.exit(f"error: {error}")

    # Importing torch takes seconds, which a refused layout should not have to wait for.
    from trainer import run

    run(config)


if __name__ == "__main__":
    main()
