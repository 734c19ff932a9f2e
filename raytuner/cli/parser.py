"""The flags of every subcommand."""

import argparse

from raytuner import __version__
from raytuner.paddle.launch_flags import add_paddle_flags

_EXIT_CODES = "exit codes: 0 a best layout was found, 1 none ran, 2 bad input, 130 interrupted"
_NODES_HELP = "nodes per trial (default: the job's, or detected)"


def _positive(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"expected a whole number above 0, got {text!r}")
    return int(text)


def _add_cluster_flags(parser: argparse.ArgumentParser, nodes_help: str = _NODES_HELP) -> None:
    parser.add_argument("--nodes", metavar="N", help=nodes_help)
    parser.add_argument("--gpus-per-node", metavar="G", help="GPUs per node (default: the job's, or detected)")


def _add_job_flags(parser: argparse.ArgumentParser, nodes_help: str = _NODES_HELP) -> None:
    _add_cluster_flags(parser, nodes_help)
    parser.add_argument(
        "--gpu-name", metavar="NAME", help="such as H100 or A100-40GB (default: the job's, or detected)"
    )
    parser.add_argument(
        "--search", metavar="NAME", help="optuna, grid, random, rule_based, gbs, dp_estimation or customize"
    )
    _add_set_flag(parser)
    parser.add_argument(
        "--from",
        dest="earlier",
        action="append",
        default=[],
        metavar="PATH",
        help="the output folder of an earlier run or rehearsal, or a CSV of results; may be given several times",
    )


def _add_set_flag(parser: argparse.ArgumentParser) -> None:
    summary = "replace a key of the job, as in --set mp_degree=[1,2] or --set model_cfg.num_layers=8"
    parser.add_argument("--set", action="append", default=[], metavar="KEY=VALUE", help=summary)


def _add_address_flag(parser: argparse.ArgumentParser) -> None:
    default = "RAY_ADDRESS, or a private Ray on Slurm's allocation or on this machine"
    parser.add_argument("--address", metavar="A", help=f"a running Ray cluster (default: {default})")


def _add_cost_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--tokens", metavar="N", help="the length of the real training, such as 300B or 15T")
    parser.add_argument("--price", metavar="P", help="of one GPU for one hour, in any currency")


def _add_reading_flags(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("for making a job from COMMAND")
    group.add_argument(
        "--run-script",
        action="store_true",
        help="COMMAND is a launch script: run it up to its training command, with stand-ins for the launchers",
    )
    group.add_argument(
        "--model", metavar="X", help="a Hugging Face name, a folder or a config.json (default: the command's)"
    )
    group.add_argument(
        "--framework",
        metavar="F",
        help="a built-in adapter such as megatron, your own as file.py or file.py:Class, or none (default: recognised)",
    )
    group.add_argument(
        "--global-batch-size",
        metavar="B",
        type=_positive,
        help="samples per step on all GPUs together (default: the command's)",
    )
    group.add_argument(
        "--seq-length", metavar="S", type=_positive, help="tokens (default: the command's, or the model's up to 4096)"
    )


def build_parser(takes_script: bool = False) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="raytuner", description="Finds the fastest parallel layout that fits, for any training command."
    )
    parser.add_argument("--version", action="version", version=f"raytuner {__version__}")
    commands = parser.add_subparsers(dest="subcommand", required=True, metavar="COMMAND")

    def command(name: str, summary: str, usage: str, epilog: str | None = None) -> argparse.ArgumentParser:
        return commands.add_parser(
            name,
            help=summary,
            description=summary,
            usage=f"raytuner {name} {usage}",
            epilog=epilog,
            allow_abbrev=False,
        )

    run = command("run", "Search for the best layout with real trials.", "[JOB] [options] [-- COMMAND...]", _EXIT_CODES)
    if takes_script:
        run.add_argument("script", nargs=argparse.REMAINDER, help="the training script and its arguments")
    else:
        summary = "a JSON or YAML job file, whose command COMMAND replaces; without one, the job is made from COMMAND"
        run.add_argument("job", metavar="JOB", nargs="?", help=summary)
    _add_job_flags(run)
    _add_cost_flags(run)
    run.add_argument("--out", metavar="DIR", help="output folder (default: raytuner-results/<job>); reuse it to resume")
    run.add_argument("--cpu", action="store_true", help="use logical GPUs, to try things out without any")
    _add_address_flag(run)
    run.add_argument("--retry-failed", action="store_true", help="on resume, try the failed layouts again")
    run.add_argument("--json", action="store_true", help="print best.json, and all else to standard error")
    _add_reading_flags(run)
    add_paddle_flags(run)

    plan = command(
        "plan",
        "Show what should fit and be fastest. Launches nothing and needs no GPU.",
        "JOB [options] [-- COMMAND...]",
    )
    plan.add_argument("job", metavar="JOB", help="a JSON or YAML job file, or the name of a ready-made one")
    _add_job_flags(plan, "nodes (default: the job's); a list such as 1,2,4,8 gives a row for each size")
    _add_cost_flags(plan)
    plan.add_argument("--top", metavar="N", type=_positive, default=8, help="how many layouts to show (default: 8)")
    plan.add_argument("--why", metavar="LAYOUT", help='explain one layout, such as "mp4 pp2 mbs1" or mp_degree=16')
    plan.add_argument("--rules", action="store_true", help="list the rules, with how many combinations each removed")
    plan.add_argument("--json", action="store_true", help="print the plan as JSON, for scripts")
    plan.add_argument("--csv", metavar="FILE", help="write every valid candidate, in grid order")

    rehearse = command(
        "rehearse",
        "Run single ranks alone on one GPU, with their peers faked, to see whether layouts fit.",
        "JOB [options] [-- COMMAND...]",
        "exit codes: 0 a layout was found to fit or to overflow, 1 all are unknown, 2 bad input, 130 interrupted",
    )
    rehearse.add_argument("job", metavar="JOB", help="a JSON or YAML job file; -- COMMAND replaces its command")
    _add_job_flags(rehearse, "nodes of the real training (default: the job's)")
    rehearse.add_argument(
        "--layout", metavar="LAYOUT", action="append", default=[], help='such as "mp2 pp4"; may be given several times'
    )
    rehearse.add_argument(
        "--top", metavar="N", type=_positive, default=3, help="without --layout, how many of plan's (default: 3)"
    )
    rehearse.add_argument("--out", metavar="DIR", help="output folder (default: raytuner-results/<job>-rehearsal)")
    rehearse.add_argument("--cpu", action="store_true", help="rehearse on the CPU, and count the bytes of its tensors")
    _add_address_flag(rehearse)

    doctor = command(
        "doctor",
        "Check this machine or cluster, and a job's command, before GPU time is spent.",
        "[JOB] [options]",
        "exit codes: 0 no problem was found, 1 some were, 2 bad input",
    )
    doctor.add_argument("job", metavar="JOB", nargs="?", help="a job file, whose command is then checked too")
    _add_cluster_flags(doctor)
    _add_set_flag(doctor)
    doctor.add_argument("--cpu", action="store_true", help="use logical GPUs, and leave NVML out")
    _add_address_flag(doctor)

    check = command("check-log", "Show how a trainer's log would be read.", "FILE --metric NAME [options]")
    check.add_argument("file", metavar="FILE", help="the log")
    check.add_argument("--metric", metavar="NAME", help="the label of the metric, such as tokens/s")
    check.add_argument("--framework", metavar="F", help="read the log as this framework's; it then needs no --metric")
    check.add_argument(
        "--exit-code", metavar="N", type=int, help="how the trainer exited (default: judged from the log)"
    )
    check.add_argument("--pattern", metavar="REGEX", help="find the metric by the first group of this instead")
    check.add_argument("--oom-pattern", metavar="REGEX", action="append", default=[], help="also means out of memory")

    report = command("report", "Write report.html for a search, finished or not.", "DIR")
    report.add_argument("folder", metavar="DIR", help="the output folder of a run")

    init = command("init", "Write a job file for the command that you train with.", "[options] -- COMMAND...")
    _add_reading_flags(init)
    _add_cluster_flags(init)
    init.add_argument("--gpu-name", metavar="NAME", help="such as H100 or A100-40GB (default: detected)")
    init.add_argument("--out", metavar="FILE", default="job.yaml", help="default: job.yaml")

    command("schema", "Print the JSON Schema of job files.", "")
    return parser


def parse_arguments(words: list[str]) -> argparse.Namespace:
    split = words.index("--") if "--" in words else len(words)
    if any(word.partition("=")[0] == "--auto_tuner_json" for word in words[:split]):
        return build_parser(takes_script=True).parse_args(words)
    arguments = build_parser().parse_args(words[:split])
    arguments.command = words[split + 1 :]
    return arguments
