"""Puts together the job that `raytuner init` writes, from what a command says and what has to be guessed."""

import re
import shlex
from contextlib import suppress
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

from raytuner.build import JobParts
from raytuner.command.containers import container_options, with_folder_mounted
from raytuner.command.flags import Flags
from raytuner.command.placeholders import passed_names
from raytuner.command.wrappers import run_script_advice, split_wrappers
from raytuner.core.cluster import Cluster, ClusterRequest
from raytuner.core.errors import InputError, logger, short_path
from raytuner.estimate.hardware import hardware_of
from raytuner.frameworks import BUILT_IN, find_framework
from raytuner.frameworks.arguments import Fact
from raytuner.frameworks.invocation import launcher_of
from raytuner.frameworks.launcher import slurm_resources
from raytuner.frameworks.registry import known_launchers, named_adapters, recognized_framework
from raytuner.frameworks.training import Training
from raytuner.init.first_space import offered_axes, settle_space
from raytuner.init.job_draft import JobDraft
from raytuner.init.job_secrets import without_secrets
from raytuner.init.script_run import LearnedCommand, learn_command
from raytuner.init.wiring import wire
from raytuner.model.config_keys import NoEstimatesError
from raytuner.model.parameter_count import checked_shape
from raytuner.node.gpus import with_local_gpus
from raytuner.preflight import warn_of_contradictions
from raytuner.store.entries import digest
from raytuner.store.files import replace_file

_USUAL_TOKENS = 4096
_SEQUENCES_PER_GPU = 8
_PLAIN_COMMAND = (
    "python train.py --dp {dp_degree} --tp {mp_degree} --pp {pp_degree} --vpp {vpp_degree} "
    "--sharding {sharding_degree} --zero-stage {sharding_stage} --micro-batch {micro_batch_size} "
    "--recompute {use_recompute} --recompute-granularity {recompute_granularity}"
)


@dataclass(frozen=True)
class Wishes:
    """What the user said to `init`. All of it wins over what the command says."""

    command: list[str]
    out: Path
    runs_script: bool
    framework: str | None
    model: str | None
    gpu_name: str | None
    cluster: dict[str, int]
    model_cfg: dict[str, int]
    may_assume_one_gpu: bool = False
    """For a try on the CPU, where there is no GPU to count."""


def first_job(wishes: Wishes) -> JobDraft:
    draft, from_slurm = _with_command(wishes)
    if framework := _framework(wishes, draft.parts()):
        draft.framework, draft.trainer = framework, {"framework": framework.value} | draft.trainer
    if not wishes.command:
        draft.trainer["command"] = find_framework(framework.value).example_command if framework else _PLAIN_COMMAND
        draft.advice.append("The command in it is only an example; put yours there.")
    draft.cluster = _cluster(wishes, from_slurm | draft.parts().stated_resources)
    parts = draft.parts()
    training = _training(wishes, parts)
    shape = _shape_of_named_model(wishes, parts, training)
    if wishes.command and not framework and not passed_names(parts.command.settings):
        _wire(draft, parts, training, wishes, shape)
    draft.model_cfg, draft.trainer = _model_cfg(wishes, parts, training, shape), draft.trainer | training.job_keys
    if parts.framework and not wishes.command and "num_experts" in draft.model_cfg:
        draft.trainer["command"] = f"{draft.trainer['command']} {parts.framework.example_flags_for_experts}".strip()
    if draft.axes.get("micro_batch_size") == "auto" and "vocab_size" not in draft.model_cfg:
        draft.advice.append(
            "Batch normalisation and contrastive losses depend on the micro batch. To keep yours, set micro_batch_size."
        )
    draft.axes = draft.axes or offered_axes(draft, parts, training)
    if "pp_degree" in draft.axes:
        draft.space_keys["enable_pp_prune"] = False
    if parts.framework and parts.framework.has_uneven_pipeline:
        draft.space_keys["uneven_pipeline"] = True
    is_pytorch = "torch" in parts.call().source or launcher_of(parts.call())
    if not (parts.job.metric_cfg.name or "metric_cfg" in draft.trainer or framework or is_pytorch):
        draft.advice.append(
            "Trials are timed inside PyTorch. For another trainer, set metric_cfg.name to its log's speed."
        )
    draft.trainer |= {"isolation": "auto", "settings": draft.trainer.pop("settings", "auto")}
    _check(draft, wishes)
    settle_space(draft, training)
    return draft


def _wire(draft: JobDraft, parts: JobParts, training: Training, wishes: Wishes, shape: dict[str, Fact]) -> None:
    layers = (training.model_cfg | shape).get("num_layers")
    training.model_cfg |= {key: shape[key] for key in ("num_experts",) if key in shape}
    wiring = wire(parts, training, wishes.model_cfg.get("global_batch_size"), layers and layers.value)
    training.state_objective((call := parts.call()).arguments, call.words, call.source)
    command = parts.command.settings.parts
    words = [*command.program, *command.options, *wiring.words]
    own_keys = {
        "config_edits": wiring.config_edits,
        "ambiguous_batch": wiring.ambiguous_batch,
        "settings": wiring.settings,
    }
    # The first reading of the command has warned of what it leaves out.
    for warning in parts.command.warnings:
        logger.warning("%s", warning)
    if parts.command.obstacles:
        raise InputError(parts.command.obstacles[0])
    draft.trainer |= {"command": shlex.join(words)} | {key: value for key, value in own_keys.items() if value}
    rests_on_ranks = training.has_batch_per_rank and _are_ranks_assumed(parts, training)
    draft.does_a_trial_check_the_batch = bool(wiring.ambiguous_batch) and not rests_on_ranks
    draft.axes, draft.wired, draft.advice = wiring.axes, wiring.choices, draft.advice + wiring.advice


def _with_command(wishes: Wishes) -> tuple[JobDraft, dict[str, Fact]]:
    if not wishes.runs_script:
        # A command that was put in quotes as a whole is one word.
        is_one_line = len(wishes.command) == 1 and not Path(wishes.command[0][:250]).exists()
        line = wishes.command[0] if is_one_line else shlex.join(wishes.command)
        draft = JobDraft({"command": without_secrets(line, {}) or None})
        words = draft.parts().job.command or ()
        srun_words = [word for each in split_wrappers(words)[0] if each.name == "srun" for word in each.words]
        if not (options := container_options(srun_words)):
            return draft, {}
        command = shlex.join(words).replace(f"{shlex.join(srun_words)} ", "", 1)
        return JobDraft({"command": command, **_srun_keys(options, wishes)}), slurm_resources(Flags(srun_words))
    learned = learn_command(wishes.command, known_launchers(*named_adapters(wishes.framework)))
    _keep_passing_files(learned, wishes.out)
    for note in learned.notes:
        logger.warning("%s", note)
    trainer = {
        "command": without_secrets(shlex.join(learned.words), learned.secret_env),
        "env": {
            name: without_secrets(text, learned.secret_env, is_command=False) for name, text in learned.env.items()
        },
        "cwd": learned.cwd != Path.cwd() and str(learned.cwd),
        **_srun_keys(container_options(learned.srun_words), wishes),
    }
    return JobDraft({key: value for key, value in trainer.items() if value}), learned.resources


def _srun_keys(options: list[str], wishes: Wishes) -> dict[str, Any]:
    return {"srun_options": with_folder_mounted(options, wishes.out.absolute().parent)} if options else {}


def _keep_passing_files(learned: LearnedCommand, job_file: Path) -> None:
    """Trials run without the script, so a config that it made for one launch is saved beside the job."""
    passing, folder = learned.passing_files, job_file.absolute().with_name(f"{job_file.stem}-files")
    copies = {
        name: folder / f"{digest(text)[:8]}-{Path(name).name}" for name, text in passing.items() if text is not None
    }

    def repointed(text: str) -> str:
        return re.sub(r"[\w./+~-]+", lambda match: str(copies.get(match[0], match[0])), str(copies.get(text, text)))

    for name, text in passing.items():
        if text is None:
            learned.notes.append(
                f"the script made {name} for one launch, and it is not kept; check that the training does not need it"
            )
        else:
            replace_file(copies[name], repointed(text))
            learned.notes.append(
                f"the script made {name} for this one launch, so it is kept as {short_path(copies[name])}"
            )
    learned.words = [*map(repointed, learned.words)]
    learned.env = {name: repointed(value) for name, value in learned.env.items()}


def _framework(wishes: Wishes, parts: JobParts) -> Fact | None:
    if not (name := wishes.framework):
        # Whoever writes placeholders passes the layout by hand.
        return recognized_framework(parts.job) if wishes.command and not passed_names(parts.command.settings) else None
    if not name.endswith(".py"):
        return None if name == "none" else Fact(name.lower() if name.lower() in BUILT_IN else name, "--framework")
    if recognized := recognized_framework(parts.job, name):
        return recognized
    raise InputError(f"no adapter in {name} recognises the command; name the class too, as in {name}:MyFramework")


def _cluster(wishes: Wishes, stated: dict[str, Fact]) -> dict[str, Fact]:
    facts = stated | {key: Fact(value, f"--{key.replace('_', '-')}") for key, value in wishes.cluster.items()}
    facts |= {"gpu_name": Fact(wishes.gpu_name, "--gpu-name")} if wishes.gpu_name else {}
    detected = with_local_gpus(ClusterRequest(**{key: fact.value for key, fact in facts.items()}))
    if detected.gpus_per_node is None and wishes.may_assume_one_gpu:
        facts["gpus_per_node"] = Fact(1, "--cpu, as the command names no other")
        detected = replace(detected, gpus_per_node=1)
    if detected.gpus_per_node is None:
        raise InputError(
            "the command does not say how many GPUs it uses, and none was found here; pass --gpus-per-node"
        )
    detected = replace(detected, nodes=detected.nodes or 1)
    origins = {"nodes": "the command, which names no other"}
    found = {
        key: facts.get(key) or Fact(value, origins.get(key, "this machine"))
        for key, value in asdict(detected).items()
        if value
    }
    if detected.nodes != 1 and (domain := hardware_of(Cluster(1, 1, detected.gpu_name)).nvlink_domain):
        found["nvlink_domain"] = Fact(domain, "an NVL72 rack; set it to the GPUs that share NVLink", is_guess=True)
    return found


def _training(wishes: Wishes, parts: JobParts) -> Training:
    if not wishes.command:
        return Training(job_keys=parts.training.job_keys)
    return (parts.framework and parts.framework.load_training(parts.call(), parts.stated_ranks)) or parts.training


def _are_ranks_assumed(parts: JobParts, training: Training) -> bool:
    """Whether the command has neither a number of GPUs nor a launcher that would take them all."""
    takes_all = (launcher := launcher_of(parts.call())) and launcher.takes_all_gpus
    return parts.stated_ranks.total > 1 and not (
        "gpus_per_node" in parts.stated_resources or takes_all or training.is_distributed
    )


def _model_cfg(wishes: Wishes, parts: JobParts, training: Training, shape: dict[str, Fact]) -> dict[str, Fact]:
    has_patches = "vocab_size" in shape and shape["vocab_size"].value == 0
    longest = _USUAL_TOKENS if has_patches else shape.pop("seq_length", Fact(_USUAL_TOKENS, "")).value
    guesses = {
        "global_batch_size": Fact(
            _SEQUENCES_PER_GPU * parts.stated_ranks.total,
            f"{_SEQUENCES_PER_GPU} per GPU; set it to your training's",
            True,
        ),
        "seq_length": Fact(min(longest, _USUAL_TOKENS), "a usual length; set it to your training's", True),
        "precision": Fact("bf16", "the usual one; set it to fp32 if the model trains in that", True),
    }
    own = {key: fact for key, fact in training.model_cfg.items() if not (wishes.model and key == "unmodelled")}
    facts = guesses | shape | own | (shape if wishes.model else {})
    if training.has_batch_per_rank and _are_ranks_assumed(parts, training):
        batch = facts["global_batch_size"]
        facts["global_batch_size"] = Fact(batch.value, f"{batch.origin}, if it runs on that many today", is_guess=True)
    facts |= {key: Fact(value, f"--{key.replace('_', '-')}") for key, value in wishes.model_cfg.items()}
    if "num_layers" not in facts:
        if parts.framework and "pp_degree" in parts.framework.axes:
            advice = f". For a script, {run_script_advice(wishes.command)}" if parts.sources.script else ""
            raise InputError(
                f"the command does not tell the model's shape; pass --model with its name or folder{advice}"
            )
        # Nothing says that it reads sequences at all.
        facts = {key: fact for key, fact in facts.items() if key == "global_batch_size" or fact is not guesses.get(key)}
        stages = training.layout.get("pp_degree", 1)
        facts["num_layers"] = Fact(
            stages, "the model is unknown, so there are no estimates; for a transformer, pass --model", True
        )
    return facts


def _shape_of_named_model(wishes: Wishes, parts: JobParts, training: Training) -> dict[str, Fact]:
    if wishes.model:
        with suppress(NoEstimatesError):
            return {key: Fact(value, f"--model {wishes.model}") for key, value in checked_shape(wishes.model).items()}
        return {}
    if training.model is None or training.model.is_guess or {"num_layers", "hidden_size"} <= training.model_cfg.keys():
        return {}
    name, local = training.model.value, parts.sources.cwd / training.model.value
    try:
        shape = checked_shape(str(local) if local.exists() else name)
    except NoEstimatesError:
        return {}
    except InputError as error:
        logger.warning("the model of %s is not known: %s", training.model.origin, error)
        return {}
    return {key: Fact(value, f"the config of {name} ({training.model.origin})") for key, value in shape.items()}


def _check(draft: JobDraft, wishes: Wishes) -> None:
    """Goes through what `plan` and `run` will, so that they accept what `init` writes."""
    parts = draft.parts()
    builder = parts.builder
    if wishes.command:
        # A missing file may be on the cluster, but nothing will mend a command that trials cannot reach.
        if lasting := [each for editor in builder.editors for each in editor.obstacles]:
            raise InputError(lasting[0])
        for warning in builder.warnings:
            logger.warning("%s", warning)
        warn_of_contradictions(parts)
        if parts.sources.script:
            draft.advice.append("The script's variables are hidden from init; with --run-script it reads them too.")
        draft.trainer["command"] = shlex.join(builder.settings.words)
    if guesses := [key for key, fact in draft.model_cfg.items() if fact.is_guess and key != "num_layers"]:
        consequence = " The trials and the best command will use that batch." * (
            "global_batch_size" in guesses and bool(parts.framework)
        )
        draft.advice.insert(0, f"Check what had to be guessed: {', '.join(guesses)}.{consequence}")
