"""A script that calls `deepspeed.initialize` with a JSON file, and the `deepspeed` program, which starts any script."""

import re
from collections.abc import Iterator, MutableMapping
from dataclasses import replace
from typing import Any, ClassVar

from raytuner import Candidate
from raytuner.frameworks import (
    Constraint,
    Evidence,
    Fact,
    Flags,
    Framework,
    Invocation,
    Launcher,
    LogStyle,
    Ranks,
    Setting,
    Training,
)
from raytuner.frameworks.deepspeed.config import assume_numerics, set_batch_and_stage, sharding_in, shorten_config
from raytuner.frameworks.deepspeed.settings import zero_settings
from raytuner.frameworks.state_sharding import StateSharding, sharding_cautions, sharding_rules

_CONFIG_FLAGS = ("--deepspeed_config", "--ds_config", "--deepspeed")
_STEP_FLAGS = ("--steps", "--max_steps", "--train_steps", "--max_train_steps", "--train_iters")
_OUTPUT_FLAGS = ("--output_dir", "--save_dir", "--checkpoint_dir", "--save")
_RESUME_FLAGS = ("--resume", "--resume_from_checkpoint", "--load_dir", "--load")

_STAGE_FLAGS = ("--zero_stage", "--stage")
_MICRO_BATCH_FLAGS = (
    "--per_device_train_batch_size",
    "--micro_batch_size",
    "--micro_train_batch_size",
    "--train_micro_batch_size_per_gpu",
)
_GLOBAL_BATCH_FLAGS = ("--train_batch_size", "--global_batch_size")
_MORE_SLOTS_THAN_ANY_NODE = 128


class DeepSpeedLauncher(Launcher):
    name = "deepspeed"
    commands = ("deepspeed", "-m deepspeed.launcher.runner")
    switches = (
        *("--no-python", "--module", "-q", "--quiet", "--no-local-rank", "--no-ssh", "--no-ssh-check"),
        *("--force-multi", "--save-pid", "--bind-cores-to-rank"),
    )

    def place(self, call: Invocation, ranks: Ranks, is_final: bool) -> None:
        options = call.launcher
        # With a count or a selection of GPUs, DeepSpeed would ignore the devices that the trial was given.
        options.remove("--num_gpus", "--num_accelerators", "--num_nodes", "--include", "-i", "--exclude", "-e")
        options.remove("--hostfile", "-H", "--no_ssh", "--force_multi", "--node_rank", "--master_addr")
        if not is_final:
            options.remove("--enable_each_rank_log")
        if ranks.nodes == 1:
            self.set_options(call, hostfile="/dev/null", master_port=call.rendezvous["master_port"])
            return
        # Without ssh, DeepSpeed only counts the hosts, so their names do not matter.
        hosts = [f"node{rank}" for rank in range(ranks.nodes)]
        slots = ranks.per_node if is_final else _MORE_SLOTS_THAN_ANY_NODE
        hostfile = call.write("hostfile", "".join(f"{host} slots={slots}\n" for host in hosts))
        # With a hostfile it would take each node's first GPUs. A node uses its own list, and only counts the others'.
        devices = {} if is_final else {"include": "@".join(f"{host}:{call.devices}" for host in hosts)}
        self.set_options(call, "--no_ssh", hostfile=hostfile, **call.rendezvous, **devices)

    def standalone_options(self, ranks: Ranks) -> list[str]:
        return [f"--num_gpus={ranks.per_node}"] * (ranks.nodes == 1)

    def resources(self, call: Invocation) -> dict[str, Fact | None]:
        options = call.launcher
        path, included = options.get("--hostfile", "-H"), options.get("--include", "-i")
        slots = re.findall(r"(?m)^[^#\s]+\s+slots=(\d+)", call.text(path) or "") if path else []
        hosts = [re.findall(r"\d+", host.partition(":")[2]) for host in included.split("@")] if included else []
        nodes = [Fact(options.get("--num_nodes"), "--num_nodes"), Fact(len(hosts), "--include")]
        gpus = [Fact(options.get("--num_gpus"), "--num_gpus"), *(Fact(len(each), "--include") for each in hosts[:1])]
        if slots:
            nodes.append(Fact(len(slots), str(path)))
            gpus.append(Fact(slots[0], str(path)))
        asked = {"nodes": nodes, "gpus_per_node": gpus}
        return {key: next(filter(None, map(Fact.whole, facts)), None) for key, facts in asked.items()}


class DeepSpeed(Framework):
    axes: ClassVar[dict[str, Any]] = {
        "dp_degree": "auto",
        "sharding_degree": "auto",
        "sharding_stage": [1, 2, 3],
        "ep_degree": "auto",
        "micro_batch_size": "auto",
        "offload": "auto",
    }
    example_command = "deepspeed train.py --deepspeed_config ds_config.json"
    log_style = LogStyle(
        "CurrSamplesPerSec",
        # A pipeline prints a line of its own.
        metric_pattern=r"(?:CurrSamplesPerSec=|iter time \(s\): \S+ samples/sec: )([\d.]+(?:e[-+]?\d+)?)",
        step_pattern=r"(?:global_step=|steps: )(\d+)",
        memory_pattern=r"MaxMemAllocated=([\d.]+)GB",
        memory_unit_mib=1024,
    )
    # Only the script knows how to limit its steps, so a trial may have to be cut off.
    defaults: ClassVar[dict[str, Any]] = {"max_time_per_task": 600}
    fixed_by_script: ClassVar[dict[str, str]] = dict.fromkeys(_CONFIG_FLAGS[:2], "sharding_degree")
    launchers = (DeepSpeedLauncher(),)

    def recognize_command(self, call: Invocation) -> Fact | None:
        if re.search(r"\bdeepspeed\.initialize\(", call.source):
            return Fact(Evidence.SOURCE, "the script's source")
        return (fact := call.arguments.get("deepspeed_config", "ds_config")) and Fact(Evidence.ARGUMENT, fact.origin)

    def read_training(self, call: Invocation, ranks: Ranks) -> Training:
        training, path = super().read_training(call, ranks), _config_path(call)
        config = call.read(path) if path else {}

        def stated(key: str, *flags: str) -> Fact | None:
            names = (flag.removeprefix("--") for flag in flags)
            return Fact(config.get(key), f"{key} in {path}").whole() or call.arguments.number(*names)

        micro_batch = stated("train_micro_batch_size_per_gpu", *_MICRO_BATCH_FLAGS)
        accumulation = stated("gradient_accumulation_steps", "--gradient_accumulation_steps")
        if batch := stated("train_batch_size", *_GLOBAL_BATCH_FLAGS):
            training.state(global_batch_size=batch)
            passes = ranks.total * (accumulation.value if accumulation else 1)
            micro_batch = micro_batch or Fact(batch.value // passes, batch.origin).whole()
        else:
            training.state_batch(micro_batch, accumulation, ranks.total)
        assume_numerics(training, config, str(path))
        return replace(training, layout=sharding_in(config).as_layout(ranks, micro_batch), is_distributed=True)

    def oldest_releases(self, call: Invocation) -> dict[str, str]:
        # This is the first release whose log level a JSON file can raise, and those just before it print no speed.
        return {"deepspeed": "0.19.3"}

    def constraints(self, call: Invocation) -> Iterator[Constraint]:
        return sharding_rules(_own_sharding(call), call.job)

    def settings(self, call: Invocation) -> Iterator[Setting]:
        return zero_settings(call, call.read(path) if (path := _config_path(call)) else {}, _config)

    def configure(self, call: Invocation, layout: Candidate) -> None:
        config = _config(call)
        set_batch_and_stage(config, layout)
        _set_scripts_own_flags(call, layout, config["zero_optimization"]["stage"])
        if config.get("tensor_parallel"):
            config["tensor_parallel"]["autotp_size"] = layout.mp_degree if layout.mp_degree > 1 else 0
        if layout.ep_degree != 1:
            config["expert_parallel"] = {**(config.get("expert_parallel") or {}), "enabled": True}
        if config.get("expert_parallel"):
            config["expert_parallel"]["autoep_size"] = layout.ep_degree

    def shorten(self, call: Invocation, layout: Candidate) -> None:
        config = _config(call)
        # Without any one of these, the speed is not printed.
        config.update(steps_per_print=1, log_level="info")
        config.pop("timers", None)
        shorten_config(config, call.trial_loss_scale)
        for flag in filter(call.has, _STEP_FLAGS):
            # The first two steps are not timed.
            _set_as_spelled(call, flag, call.trial_steps + 2)
        for flag in filter(call.get, _OUTPUT_FLAGS):
            _set_as_spelled(call, flag, f"{call.trial_dir}/output")
        call.remove(*_RESUME_FLAGS)

    def cautions(self, call: Invocation, layout: Candidate) -> Iterator[str]:
        return sharding_cautions(_own_sharding(call), layout, call.has(*_RESUME_FLAGS))


def _config_path(call: Invocation) -> str | None:
    paths = (
        path for flag in _CONFIG_FLAGS if (path := call.get(flag)) and (flag != "--deepspeed" or path.endswith(".json"))
    )
    return next(paths, None)


def _own_sharding(call: Invocation) -> StateSharding:
    return sharding_in(call.read(path) if (path := _config_path(call)) else {})


def _config(call: Invocation) -> MutableMapping[str, Any]:
    if path := _config_path(call):
        return call.edit(path)[1]
    if flag := next((word for word in call.words if re.match(r"--[\w.-]*zero[_-]stage\b", word)), None):
        raise call.error(
            f"the script takes {flag} and no JSON file, so it builds DeepSpeed's settings itself, out of this "
            "adapter's reach. Tune without a framework (`init --framework none`), and give the script's own flags the "
            "placeholders {micro_batch_size}, {gradient_accumulation_steps} and {sharding_stage}"
        )
    config: dict[str, Any] = {}
    call.set("--deepspeed_config", call.write("ds_config.json", config))
    return config


def _set_scripts_own_flags(call: Invocation, layout: Candidate, stage: int) -> None:
    """A script may read its data by these, whatever the JSON file says."""
    values = {
        _MICRO_BATCH_FLAGS: layout.micro_batch_size,
        _GLOBAL_BATCH_FLAGS: layout.global_batch_size,
        ("--gradient_accumulation_steps",): layout.gradient_accumulation_steps,
        _STAGE_FLAGS: stage,
    }
    for flags, value in values.items():
        for flag in flags:
            if (call.get(flag) or "").isdecimal():
                _set_as_spelled(call, flag, value)
    has_own_batch = (Flags(call.job.command or ()).get("--batch_size") or "").isdecimal()
    if has_own_batch and call.job.micro_batch_size and not call.has(*_MICRO_BATCH_FLAGS):
        raise call.error(
            "the script has a --batch_size of its own, which may contradict the layout. Write {micro_batch_size} or "
            "{global_batch_size} in place of its number, whichever the script means"
        )


def _set_as_spelled(call: Invocation, flag: str, value: object) -> None:
    """The script's parser may know only the user's spelling."""
    spellings = (flag, flag.replace("_", "-"))
    call.set(next(name for word in call.words if (name := word.partition("=")[0]) in spellings), value)
