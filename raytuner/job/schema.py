"""The job file: Paddle's auto_tuner schema, with additions. Field docstrings become the JSON Schema."""

import ast
import inspect
import re
from collections.abc import Iterator
from contextlib import suppress
from itertools import pairwise
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal, Self, get_args

from pydantic import BeforeValidator, Field, PlainValidator, WithJsonSchema, create_model, model_validator
from pydantic.json_schema import SkipJsonSchema

from raytuner.core import field_types as f
from raytuner.core.axis import Selector
from raytuner.core.axis_table import AXES, AXIS_BY_NAME
from raytuner.core.errors import brief
from raytuner.core.field_types import Section
from raytuner.core.values import is_auto, parse_bool, parse_custom_value, parse_list, parse_text
from raytuner.model.keys import ModelKeys
from raytuner.results.metric import is_rate_name

STRATEGIES = ("optuna", "grid", "random", "rule_based", "gbs", "dp_estimation", "customize")
_Isolation = Literal["auto", "required", "none"]
_RunMode = Literal["tuner_only", "run_only", "tuner_and_run"]

# Placeholders and result columns, which a custom axis would shadow.
_RESERVED_NAMES = {
    *(axis.name for axis in AXES if not axis.yields_its_name),
    *("global_batch_size", "local_batch_size", "gradient_accumulation_steps", "acc_steps", "num_gpus"),
    *("trial", "trial_dir", "master_addr", "master_port", "node_rank", "nodes", "gpus_per_node"),
    *("job_id", "status", "exec_time", "max_mem_usage", "error_info", "estimated_dp_degree"),
    *("sharding_overlap", "refined_recompute", "search_stage", "run_best_stage"),
}

SHIPPED_SCHEMA = Path(__file__).parent.parent / "config" / "job.schema.json"
"""The job files that `init` has written link to this path, so it must not move."""


def _direction(value: Any) -> str:
    word = str(value).strip().lower().replace("ise", "ize")
    for direction in ("Maximize", "Minimize"):
        if word in (direction.lower(), direction.lower()[:3]):
            return direction
    raise ValueError(f"expected Maximize or Minimize, got {brief(value)}")


def _isolation(value: Any) -> str:
    word = {True: "auto", False: "none"}[value] if isinstance(value, bool) else str(value).strip().lower()
    if word not in get_args(_Isolation):
        raise ValueError(f"expected auto, required or none, got {brief(value)}")
    return word


def _auto_or_bool(value: Any) -> bool:
    try:
        return str(value).strip().lower() == "auto" or parse_bool(value)
    except ValueError:
        raise ValueError(f"expected auto or false, got {brief(value)}") from None


def _speed_settings(value: Any) -> Any:
    """True stands for auto, and a list of names for a mapping in which each is auto."""
    if isinstance(value, dict):
        given = {str(name).strip(): "auto" if each is None or is_auto(each) else each for name, each in value.items()}
        if empty := [name for name, each in given.items() if each == []]:
            raise ValueError(f"{empty[0]} lists no value; give your own value first, and then those to try")
        return {name: each if each == "auto" else parse_list(each, parse_custom_value) for name, each in given.items()}
    with suppress(ValueError):
        return is_auto(value) or (str(value).strip().lower() != "none" and parse_bool(value))
    names = [name for text in parse_list(value, parse_text) for name in text.replace(",", " ").split()]
    return True if [*map(is_auto, names)] == [True] else dict.fromkeys(names, "auto")


def _edited_value(value: Any) -> Any:
    """YAML reads a placeholder without quotes as an object with one key."""
    is_placeholder = isinstance(value, dict) and [*value.values()] == [None]
    return f"{{{next(iter(value))}}}" if is_placeholder else parse_custom_value(value)


_SETTINGS_FORMS = [{"enum": ["auto", True, False]}, {"type": "array", "items": {"type": "string"}}, {"type": "object"}]
_SpeedSettings = Annotated[Any, PlainValidator(_speed_settings), f.AS_IT_IS, WithJsonSchema({"anyOf": _SETTINGS_FORMS})]
_AutoOrFalse = Annotated[bool, BeforeValidator(_auto_or_bool), WithJsonSchema({"enum": ["auto", True, False]})]


class MetricKeys(Section):
    name: f.Word | None = None
    """The label of the metric in the trainer's log, as plain text."""
    OptimizationDirection: Annotated[Literal["Maximize", "Minimize"], BeforeValidator(_direction)] | None = None
    pattern: f.Regex | None = None
    """A regular expression whose first group is the metric; replaces the search for the label."""
    per: Annotated[Literal["step", "micro_batch"], f.choice("step", "micro_batch")] | None = None
    """What a rate or a time counts: optimizer steps, or micro-batches as many progress bars do."""
    running_average: f.Bool | None = None
    """The metric is an average since the start of training. Default: told from the logged values."""

    @property
    def maximize(self) -> bool:
        if self.OptimizationDirection:
            return self.OptimizationDirection == "Maximize"
        return is_rate_name(self.name or "")

    @model_validator(mode="after")
    def _pattern_captures(self) -> Self:
        if self.pattern and not re.compile(self.pattern).groups:
            raise ValueError("pattern needs a (group) round the number")
        return self


class CustomAxisKeys(Section):
    value: f.CustomValues = Field(min_length=1)
    prune: f.Bool = False
    """With search_algo.prune_slower: values are listed from fastest to slowest."""

    @model_validator(mode="before")
    @classmethod
    def _accept_bare_list(cls, data: Any) -> Any:
        return {"value": data} if isinstance(data, list) else data


class ConversionKeys(Section):
    step_time: f.Word | None = None
    """The label of the seconds per step in the log."""
    comm_bw: f.Positives = (100,)
    """Bandwidths between replicas to predict for, in GB/s. The first one ranks."""
    model_size_b: f.Positive = 7
    """Billions of parameters."""
    amp: f.Bool = False
    need_unify: f.Bool = False
    """Unified columns are the metric per GPU, instead of tokens per GPU."""


class SearchKeys(Section):
    name: Annotated[str, f.choice(*STRATEGIES), Field(json_schema_extra={"enum": [*STRATEGIES]})] | None = None
    """Default optuna; grid where schedule_mode, schedule_prior or need_baseline asks for an order."""
    sampler: f.Sampler = "physics"
    """optuna: which sampler chooses the next layout. From Python, it may be any Optuna sampler."""
    seed: f.Count = 0
    stop_when_converged: f.Bool = True
    """optuna: end when no untried layout is likely to be more than 2% better."""
    prune_slower: f.Bool = False
    """Skip layouts that Paddle guesses to be slower than one that ran. Can lose the best layout."""
    estimated_num_gpus: f.Whole | None = None
    """dp_estimation: the size of the cluster to predict."""
    conversion: ConversionKeys = Field(default_factory=ConversionKeys)
    sharding_overlap: dict[str, Any] = {}
    """Extra run_cmd entries by kind of layout: sharding_mp, sharding_pp, sharding_mp_pp, no_overlap."""

    @model_validator(mode="before")
    @classmethod
    def _accept_bare_name(cls, data: Any) -> Any:
        return {"name": data} if isinstance(data, str) else data


if TYPE_CHECKING:

    class _AxisKeys(Section):
        def __getattr__(self, name: str) -> Selector: ...

else:
    _AxisKeys = create_model(
        "_AxisKeys",
        __base__=Section,
        **{axis.name: (f.selector_type(axis), Field(None, description=axis.description)) for axis in AXES},
    )


class Job(_AxisKeys):
    """A raytuner job. Make one with `raytuner.load_job`. Besides the keys below, it has one for each axis."""

    command: f.CommandLine | None = None
    """The training command. {axis} placeholders are filled in; it is never given to a shell."""
    framework: f.Word | None = None
    """megatron, deepspeed, huggingface, axolotl, lightning, torchtitan, paddlenlp, or your own."""
    uneven_pipeline: f.Bool = False
    """Also try pipelines that do not divide the layers, where the framework can run them."""
    launcher: Annotated[Literal["per_rank", "per_node"], f.choice("per_rank", "per_node")] | None = None
    """One process per GPU, or one per node. Default: per_node for a command that starts its own ranks."""
    env: dict[str, f.Text] = {}
    """Environment variables for the command; placeholders are filled in."""
    cwd: f.Word | None = None
    """Where the command runs. Default: the working directory."""
    config_edits: dict[f.Word, dict[f.Word, Annotated[Any, BeforeValidator(_edited_value)]]] = {}
    """{file: {dotted.key: "{placeholder}"}}: what is set in a trial's copy of a JSON, YAML or TOML file."""
    ambiguous_batch: f.Word | None = None
    """The argument whose meaning `init` had to guess. The search stops if the first trial counts another batch."""
    trial_args: f.CommandLine | None = None
    """Arguments that are added to the command in trials, but not in the real training."""
    srun_options: f.CommandLine | None = None
    """Words for the srun of best/train.sbatch, such as a container's options."""
    isolation: Annotated[_Isolation, BeforeValidator(_isolation)] | None = None
    """auto: trials cannot change your files, where the kernel allows. required: or else refuse. Default: none."""
    writable: f.Words = ()
    """Folders that isolated trials may really change, such as a data cache."""
    observe: _AutoOrFalse = True
    """auto: watch the optimizer steps inside a PyTorch trainer, so that the job needs no metric_cfg."""
    run_cmd: dict[str, Any] = {}
    """Paddle's way to pass axes: appended flags, and keys of JSON or YAML files."""
    model_cfg: ModelKeys
    metric_cfg: MetricKeys = Field(default_factory=MetricKeys)
    oom_patterns: f.Regexes = ()
    """More log lines that mean out of memory."""
    builtin_oom_patterns: f.Bool = True
    """Set false to use oom_patterns alone."""

    nodes: f.Whole | None = None
    """Nodes per trial. Default: detected."""
    gpus_per_node: f.Whole | None = None
    """GPUs per node and trial. Default: detected."""
    num_gpus: f.Whole | None = None
    """Used only where gpus_per_node is missing."""
    gpu_name: f.Word | None = None
    gpu_memory_gib: f.Positive | None = None
    gpu_tflops: f.Positive | None = None
    """Peak dense bf16 speed. This and the bandwidths default to a table of common GPUs."""
    gpu_memory_gb_s: f.Positive | None = None
    intra_node_gb_s: f.Positive | None = None
    """Between two GPUs of a node, in one direction."""
    inter_node_gb_s: f.Positive | None = None
    """Between nodes, for each GPU, in one direction."""
    nvlink_domain: f.Whole | None = None
    """The GPUs that share NVLink, where that is more than a node: 72 in an NVL72 rack."""

    refined_recompute: f.Words = ()
    """Ops that are exempted from full recompute, layer by layer, in this order."""
    custom_search_dim: dict[f.Word, CustomAxisKeys] = {}
    """Your own axes."""
    settings: _SpeedSettings = False
    """Speed settings to search with the layout: auto, a list of the adapter's names, or {name: [reference, others]}."""
    allow_numerics: f.Words = ()
    """The settings that may be searched although they change the numerics or the batches, such as fp8 and packing."""
    pin: dict[f.Word, Any] = {}
    """Fixes these axes, and searches the others that the job leaves out."""
    current_layout: dict[f.Word, Any] = {}
    """The axis values that you train with today. They are tried first, and the winner is compared with them."""
    configs_csv: f.Word | None = None
    """A CSV whose rows are the candidates."""

    constraints: f.Words = ()
    """Expressions over the axes that every candidate must satisfy."""
    invalid_strategy: f.Words = ()
    """Patterns such as stage3_mp* that are never tried."""
    use_sequence_parallel: f.Bool = False
    """The trainer always uses sequence parallelism with mp."""
    enable_mp_prune: f.Bool = True
    """Keep an automatic mp inside one node, or inside the nvlink_domain."""
    enable_pp_prune: f.Bool = True
    """On several nodes, keep an automatic pp at or below nodes + 1."""

    narrow_auto: f.Bool = False
    """Leave out of `auto` the kinds of layout that seldom win. A space that passes the limit is narrowed anyway."""

    search_algo: SearchKeys = Field(default_factory=SearchKeys)
    schedule_mode: f.Word | None = None
    """Grid order: "memory" (smallest first) or "performance"."""
    schedule_prior: f.Words = ()
    """Patterns that the grid tries first."""
    need_baseline: f.Bool = False
    """The grid first finds a layout that runs, then goes for speed."""
    task_limit: f.Whole = 100
    """Most trials, resumed ones included."""
    max_time_per_task: f.Positive = 1800
    """Seconds after which a trial is stopped and judged on its log."""
    warmup_time: f.Positive | None = None
    """The same for the first trial, which may compile or download."""
    max_stall_time: f.Positive = 600
    """Seconds without output from any rank after which a trial counts as hung."""
    max_search_time: f.Positive | None = None
    """Seconds after which no new trial starts."""
    max_mem_usage: f.Positive | None = None
    """MiB per GPU that the winner may use."""
    buffer: f.NotNegative | None = None
    """MiB of max_mem_usage that the winner must leave free."""
    memory_estimation_tool: f.Word | None = None
    """A Python script that prints a layout's MiB; layouts above max_mem_usage are dropped."""
    earlier_results: f.Words = ()
    """Output folders or CSVs of earlier runs and rehearsals. They inform the estimates, and use no trials."""
    resume_csv_file_path: f.Word | None = None
    """A history CSV, such as Paddle's, whose results are taken over."""
    run_best: f.Bool | None = None
    """Train with the winner afterwards. Default: only under --auto_tuner_json."""
    best_cfg_dir: f.Word | None = None
    """The log folder of that training."""
    tuner_save_path: f.Word | None = None
    """Where to save the winner as a plan."""
    tuner_load_path: f.Word | None = None
    """A saved plan to reuse without a trial, if the job and the cluster match."""
    tuner_run_mode: Annotated[_RunMode, f.choice(*get_args(_RunMode))] | None = None
    """Stop after planning, train from the saved plan without searching, or do both. Overrides run_best."""
    max_concurrent_trials: f.Whole | None = None
    """Most trials side by side where there is room (default 4). Neighbours can disturb timings."""
    max_retries: f.Count = 2
    """Further attempts at a trial that failed through its node, its port or a busy GPU."""
    max_wait_time: f.Positive = 600
    """Seconds to wait for GPUs while no trial runs."""
    autoscaling: f.Bool | None = None
    """Wait for nodes that the cluster does not have yet. Default: detected."""
    early_stop: f.Bool = True
    """End a trial once its place in the ranking is clear."""
    warmup_steps: f.Count | None = None
    """The first steps of a trial, which never count. Default: those until the step time has settled."""
    confirm_steps: f.Count = 60
    """optuna: the length of the run that confirms the winner, fewer by default if steps are long. 0 for none."""
    short_steps: _AutoOrFalse = True
    """auto: optuna screens layouts with fewer micro-batches, where that saves time. The winner runs your own batch."""
    max_gpu_hours: f.Positive | None = None
    """The most GPU time that the search may take, with the confirmation of its winner."""
    remeasure: f.Count = 2
    """Most repeats of each layout that may still be the best. 0 turns off repeats, confirmation and short steps."""
    mode: f.Word | None = None
    """Accepted for Paddle's files; no effect."""

    source: Annotated[Path | None, SkipJsonSchema()] = None
    """The file that the job was read from; set by load_job."""

    @model_validator(mode="after")
    def _check_companions(self) -> Self:
        for key in ("buffer", "memory_estimation_tool"):
            if getattr(self, key) is not None and self.max_mem_usage is None:
                raise ValueError(f"{key} needs max_mem_usage, in MiB")
        if self.buffer and self.max_mem_usage and self.buffer >= self.max_mem_usage:
            raise ValueError("buffer leaves nothing of max_mem_usage; both are in MiB")
        if self.search_algo.name == "customize" and not self.configs_csv:
            raise ValueError("the strategy customize needs configs_csv")
        if self.model_cfg.global_batch_size is None and (
            self.configs_csv or self.search_algo.name in ("dp_estimation", "rule_based")
        ):
            raise ValueError("configs_csv, dp_estimation and rule_based need a number for model_cfg.global_batch_size")
        if self.tuner_run_mode == "run_only" and not self.tuner_load_path:
            raise ValueError("tuner_run_mode run_only needs tuner_load_path")
        return self

    @model_validator(mode="after")
    def _check_names(self) -> Self:
        names = [*self.custom_search_dim, *self.refined_recompute]
        setting_names = [*self.settings] if isinstance(self.settings, dict) else []
        if taken := [name for name in setting_names if name in AXIS_BY_NAME]:
            raise ValueError(f"settings: {taken[0]} is an axis of the layout; give it as a key of the job")
        names += setting_names
        for name in names:
            is_taken = name in _RESERVED_NAMES or (name in AXIS_BY_NAME and getattr(self, name))
            if is_taken or names.count(name) > 1 or name == self.metric_cfg.name:
                raise ValueError(f"the axis name {name!r} is already in use; choose another")
            if not re.fullmatch(r"\w[\w.-]{0,63}", name):
                raise ValueError(f"the axis name {brief(name)} may hold only letters, digits, _, . and -")
        for name in self.env:
            if not name or "=" in name or "\0" in name:
                raise ValueError(f"env: {brief(name)} is not a variable name")
        return self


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
