"""Puts together the job that `raytuner init` writes, from what a command says and what has to be guessed."""

import logging
import shlex
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any

from raytuner.command.placeholders import passed_names
from raytuner.command.wrappers import run_script_advice, runnable
from raytuner.core.axis_table import AXES, AXIS_BY_NAME
from raytuner.core.cluster import Cluster, ClusterRequest
from raytuner.core.errors import InputError
from raytuner.core.labels import layout_label
from raytuner.core.rule import broken_rules
from raytuner.core.wording import model_size
from raytuner.discovery.arguments import Fact
from raytuner.discovery.parameter_count import checked_shape
from raytuner.discovery.recognition import recognised_framework
from raytuner.discovery.resources import stated_resources
from raytuner.discovery.script_run import learn_command
from raytuner.discovery.torchtitan_recipe import with_recipe
from raytuner.discovery.training import Training, as_written, read_training, warn_of_contradictions
from raytuner.estimate.hardware import hardware_of
from raytuner.frameworks import BUILT_IN, find_framework
from raytuner.frameworks.invocation import script_of
from raytuner.job.schema import Job
from raytuner.job.splitting import command_settings
from raytuner.node.gpus import with_local_gpus
from raytuner.space.axis_values import axis_values
from raytuner.space.current_layout import current_candidate
from raytuner.space.enumeration import Grid, SpaceTooLargeError
from raytuner.wiring.command_setup import command_builder
from raytuner.wiring.loading import load_job
from raytuner.wiring.search_setup import job_space, rule_book, search_engine
from raytuner.wiring.worthwhile_axes import MEMORY_SAVING_AXES, worthwhile_axes

logger = logging.getLogger("raytuner")

_USUAL_TOKENS = 4096
_SEQUENCES_PER_GPU = 8
_MOST_LAYOUTS_UNNARROWED = 5000
_PLAIN_COMMAND = (
    "python train.py --dp {dp_degree} --tp {mp_degree} --pp {pp_degree} --vpp {vpp_degree} "
    "--sharding {sharding_degree} --zero-stage {sharding_stage} --micro-batch {micro_batch_size} "
    "--recompute {use_recompute} --recompute-granularity {recompute_granularity}"
)


@dataclass(frozen=True)
class Wishes:
    """What the user said to `init`. All of it wins over what the command says."""

    command: list[str]
    runs_script: bool
    framework: str | None
    model: str | None
    gpu_name: str | None
    cluster: dict[str, int]
    model_cfg: dict[str, int]


@dataclass
class FirstJob:
    trainer: dict[str, Any]
    """The command, and the keys that go with it."""
    framework: Fact | None = None
    cluster: dict[str, Fact] = field(default_factory=dict)
    model_cfg: dict[str, Fact] = field(default_factory=dict)
    axes: dict[str, Any] = field(default_factory=dict)
    space_keys: dict[str, bool] = field(default_factory=dict)
    """The switches that shape the space."""
    current_layout: dict[str, Any] = field(default_factory=dict)
    current_label: str = ""
    layouts: int = 0
    model_size: str = ""
    advice: list[str] = field(default_factory=list)

    def loaded(self) -> Job:
        """As far as it is known yet."""
        cluster, model_cfg = (
            {key: fact.value for key, fact in facts.items()} for facts in (self.cluster, self.model_cfg)
        )
        return load_job(
            {
                **self.trainer,
                **cluster,
                "model_cfg": model_cfg or {"num_layers": 1},
                **self.axes,
                **self.space_keys,
            }
        )


def first_job(wishes: Wishes) -> FirstJob:
    first, from_slurm = _with_command(wishes)
    first.framework = _framework(wishes, first.loaded())
    name = first.framework.value if first.framework else None
    framework = find_framework(name) if name else None
    if not wishes.command:
        first.trainer["command"] = framework.example_command if framework else _PLAIN_COMMAND
        first.advice.append("The command in it is only an example; put yours there.")
    first.trainer = ({"framework": name} if name else {}) | first.trainer
    first.cluster = _cluster(wishes, first.loaded(), from_slurm)
    training = _training(wishes, first.loaded())
    first.model_cfg = _model_cfg(wishes, first.loaded(), training)
    first.axes = _axes(first, training)
    if "pp_degree" in first.axes:
        first.space_keys["enable_pp_prune"] = False
    if framework and framework.has_uneven_pipeline:
        first.space_keys["uneven_pipeline"] = True
    if not framework:
        first.trainer["metric_cfg"] = {"name": "tokens_per_second", "OptimizationDirection": "Maximize"}
        if not passed_names(command_settings(first.loaded())):
            first.advice.append("No framework is known for this command, so give each axis a {placeholder} in it.")
        first.advice.append("Set metric_cfg to the speed figure in your trainer's log.")
    elif name == "huggingface" and not training.has_even_samples:
        # The Trainer counts padding as tokens, which would flatter large micro batches.
        first.trainer["metric_cfg"] = {"name": "train_steps_per_second"}
    _check(first, training, wishes)
    return first


def _with_command(wishes: Wishes) -> tuple[FirstJob, dict[str, Fact]]:
    if not wishes.runs_script:
        # A command that was put in quotes as a whole is one word.
        is_one_line = len(wishes.command) == 1 and not Path(wishes.command[0][:250]).exists()
        return FirstJob({"command": wishes.command[0] if is_one_line else shlex.join(wishes.command) or None}), {}
    learned = learn_command(wishes.command)
    for note in learned.notes:
        logger.warning("%s", note)
    trainer = {
        "command": shlex.join(learned.words),
        "env": learned.env,
        "cwd": learned.cwd != Path.cwd() and str(learned.cwd),
    }
    return FirstJob({key: value for key, value in trainer.items() if value}), learned.resources


def _framework(wishes: Wishes, job: Job) -> Fact | None:
    if name := wishes.framework:
        return None if name == "none" else Fact(name.lower() if name.lower() in BUILT_IN else name, "--framework")
    settings = command_settings(job)
    # Whoever writes placeholders passes the layout by hand.
    return (
        recognised_framework(as_written(job), settings.working_directory)
        if job.command and not passed_names(settings)
        else None
    )


def _cluster(wishes: Wishes, job: Job, from_slurm: dict[str, Fact]) -> dict[str, Fact]:
    facts = from_slurm | stated_resources(as_written(job), [*(job.command or ())], job.env)
    facts |= {key: Fact(value, f"--{key.replace('_', '-')}") for key, value in wishes.cluster.items()}
    facts |= {"gpu_name": Fact(wishes.gpu_name, "--gpu-name")} if wishes.gpu_name else {}
    detected = with_local_gpus(ClusterRequest(**{key: fact.value for key, fact in facts.items()}))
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


def _training(wishes: Wishes, job: Job) -> Training:
    training = read_training(job)
    if not wishes.command:
        return replace(training, model=None, model_cfg={}, layout={})
    if job.framework == "torchtitan":
        try:
            return with_recipe(job, training)
        except InputError as error:
            logger.warning("%s", error)
    return training


def _model_cfg(wishes: Wishes, job: Job, training: Training) -> dict[str, Fact]:
    shape = _shape_of_named_model(wishes, job, training)
    longest = shape.pop("seq_length", Fact(_USUAL_TOKENS, "")).value
    guesses = {
        "global_batch_size": Fact(
            _SEQUENCES_PER_GPU * training.ranks.total, f"{_SEQUENCES_PER_GPU} per GPU; set it to your training's", True
        ),
        "seq_length": Fact(min(longest, _USUAL_TOKENS), "a usual length; set it to your training's", True),
        "precision": Fact("bf16", "the usual one", True),
    }
    own = {key: fact for key, fact in training.model_cfg.items() if not (wishes.model and key == "unmodelled")}
    facts = guesses | shape | own | (shape if wishes.model else {})
    if training.are_ranks_assumed and "data-parallel" in (batch := facts["global_batch_size"]).origin:
        facts["global_batch_size"] = Fact(batch.value, f"{batch.origin}, if it runs on that many today", is_guess=True)
    facts |= {key: Fact(value, f"--{key.replace('_', '-')}") for key, value in wishes.model_cfg.items()}
    if "num_layers" not in facts:
        if job.framework and "pp_degree" in find_framework(job.framework).axes:
            advice = f". For a script, {run_script_advice(wishes.command)}" if script_of(as_written(job)) else ""
            raise InputError(
                f"the command does not tell the model's shape; pass --model with its name or folder{advice}"
            )
        facts["num_layers"] = Fact(1, "the model is unknown, so there are no estimates; pass --model", True)
    return facts


def _shape_of_named_model(wishes: Wishes, job: Job, training: Training) -> dict[str, Fact]:
    if wishes.model:
        return {key: Fact(value, f"--model {wishes.model}") for key, value in checked_shape(wishes.model).items()}
    if training.model is None or "num_layers" in training.model_cfg:
        return {}
    name, local = training.model.value, command_settings(job).working_directory / training.model.value
    try:
        shape = checked_shape(str(local) if local.exists() else name)
    except InputError as error:
        logger.warning("the model of %s is not known: %s", training.model.origin, error)
        return {}
    return {key: Fact(value, f"the config of {name} ({training.model.origin})") for key, value in shape.items()}


def _axes(first: FirstJob, training: Training) -> dict[str, Any]:
    if first.framework:
        axes = dict(find_framework(first.framework.value).axes)
    else:
        passed = passed_names(command_settings(first.loaded())) & AXIS_BY_NAME.keys()
        passed |= {"sharding_degree"} if "sharding_stage" in passed else set()
        axes = {a.name: "auto" for a in AXES if (a.name in {*passed, "dp_degree"} if passed else not a.is_optional)}
    if "num_experts" not in first.model_cfg:
        axes.pop("ep_degree", None)
    if first.framework and first.cluster["nodes"].value * first.cluster["gpus_per_node"].value == 1:
        # With nothing to shard there is no stage to search, and the command's own one stays.
        axes["sharding_stage"] = training.layout.get("sharding_stage", axes.get("sharding_stage"))
    return axes


def _fit_axes_to_the_job(first: FirstJob, training: Training) -> None:
    """Narrows a large space, and searches the axes that only save memory where they can matter."""
    offered = {name: first.axes.pop(name) for name in MEMORY_SAVING_AXES if first.framework and name in first.axes}
    if "offload" in offered:
        first.axes["offload"] = training.layout.get("offload", "none")
    if _is_large(first):
        first.space_keys["narrow_auto"] = True
        if (
            first.axes.get("recompute_granularity") == ["full", "core_attn"]
            and first.loaded().model_cfg.flash_attention
        ):
            first.axes["recompute_granularity"] = "full"
    if not offered:
        return
    engine = search_engine(replace(first, axes=first.axes | offered).loaded())
    searched = worthwhile_axes(engine, training.layout) | ({"recompute_layers"} & training.layout.keys())
    first.axes |= {name: selector for name, selector in offered.items() if name in searched}


def _is_large(first: FirstJob) -> bool:
    settings = job_space(job := first.loaded())
    try:
        Grid(settings, axis_values(settings), rule_book(job, settings).all, _MOST_LAYOUTS_UNNARROWED).candidates()
    except SpaceTooLargeError:
        return True
    return False


def _check(first: FirstJob, training: Training, wishes: Wishes) -> None:
    """Goes through what `plan` and `run` will, so that they accept what `init` writes."""
    job = first.loaded()
    builder = command_builder(job)
    if wishes.command:
        # A missing file may be on the cluster, but nothing will mend a command that trials cannot reach.
        if lasting := [each for editor in builder.editors for each in editor.obstacles]:
            raise InputError(lasting[0])
        for warning in builder.warnings:
            logger.warning("%s", warning)
        warn_of_contradictions(job)
        if script_of(as_written(job)):
            first.advice.append("The script's variables are hidden from init; with --run-script it reads them too.")
        first.trainer["command"] = shlex.join(runnable(command_settings(job)).settings.words)
    if guesses := [key for key, fact in first.model_cfg.items() if fact.is_guess]:
        consequence = " The trials and the best command will use that batch." * (
            "global_batch_size" in guesses and bool(job.framework)
        )
        first.advice.insert(0, f"Check what had to be guessed: {', '.join(guesses)}.{consequence}")
    _fit_axes_to_the_job(first, training)
    space = search_engine(job := first.loaded()).space
    first.layouts = len(space.candidates)
    first.model_size = "" if "hidden_size" in space.settings.model.missing else model_size(space.settings.model)
    layout = {name: value for name, value in training.layout.items() if name in first.axes}
    if layout.get("micro_batch_size") is None:
        return
    rules = rule_book(job, space.settings)
    try:
        current = current_candidate(replace(space.settings, current_layout=layout), rules, space.candidates[0])
        problem = next((rule.reason for rule in broken_rules(rules.all, current)), None)
    except InputError as error:
        problem = str(error).rpartition(": ")[2]
    if problem:
        logger.warning("the command's own layout is not tried first, as it is not valid here: %s", problem)
        return
    shown = ("micro_batch_size", "sharding_stage")
    first.current_layout = {
        name: value for name, value in layout.items() if name in shown or AXIS_BY_NAME[name].is_in_use(value)
    }
    first.current_label = layout_label(current)
