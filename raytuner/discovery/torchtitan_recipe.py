"""What a torchtitan recipe trains. A recipe is Python, so it has to be loaded, and by the trainer's own interpreter."""

import json
import logging
import subprocess
from dataclasses import replace

from raytuner.command.sources import command_environment, programs_folder
from raytuner.core.errors import InputError
from raytuner.discovery.arguments import Fact
from raytuner.discovery.training import Training, as_written
from raytuner.injected import source_of
from raytuner.job.schema import Job
from raytuner.job.splitting import command_settings

logger = logging.getLogger("raytuner")

_LIMIT_S = 180


def with_recipe(job: Job, training: Training) -> Training:
    """Raises InputError if the recipe cannot be loaded on this machine."""
    call, settings = as_written(job), command_settings(job)
    name, programs = [call.get("--module") or "", call.get("--config") or ""], programs_folder(settings)
    source = source_of("torchtitan_reader")
    words = [str(programs / "python3") if programs else "python3", "-c", source, *name, str(training.ranks.total)]
    try:
        done = subprocess.run(
            words,
            cwd=settings.working_directory,
            env=command_environment(settings),
            capture_output=True,
            text=True,
            timeout=_LIMIT_S,
            check=True,
        )
    except (OSError, subprocess.SubprocessError) as error:
        reason = (
            str(getattr(error, "stderr", None) or getattr(error, "strerror", "it took too long"))
            .strip()
            .rpartition("\n")[2]
        )
        raise InputError(f"the recipe {'.'.join(name)} cannot be loaded here ({reason})") from None
    model_cfg, layout = json.loads(done.stdout.splitlines()[-1])
    facts = {key: Fact(value, f"the recipe {name[1]}") for key, value in model_cfg.items() if value is not None}
    if unread := model_cfg.get("unmodelled"):
        logger.warning(
            "the estimates leave out the recipe's %s; pass --model with its Hugging Face config", ", ".join(unread)
        )
    return replace(training, model_cfg=facts, layout=layout)
