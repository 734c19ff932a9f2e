"""`raytuner doctor`: what would go wrong in a search here, and how to mend it."""

import argparse
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace

from rich.console import Console

from raytuner.api import load_job
from raytuner.build import JobParts
from raytuner.cli.job_flags import flag_overrides
from raytuner.command.sources import python_in_container
from raytuner.core.candidate import Candidate
from raytuner.core.cluster import Cluster, ClusterRequest
from raytuner.core.errors import InputError, RunError, counted
from raytuner.estimate.hardware import hardware_of
from raytuner.frameworks.registry import BUILT_IN, find_framework
from raytuner.job.schema import Job
from raytuner.job.settings import Isolation
from raytuner.job.splitting import cluster_request
from raytuner.node.gpus import slices_problem
from raytuner.node.inspection import Needs, NodeFindings, Problem, inspect_node
from raytuner.node.slurm import idle_nodes_problem
from raytuner.preflight import check_launchable, missing_container, scripts_of
from raytuner.report.terminal import make_console
from raytuner.session.options import RESULTS_FOLDER, Options
from raytuner.tune.site import Site

_WAIT_FOR_GPUS_S = 10
_SLOW_SHARE = 0.25
_NETWORK_FIX = "run with NCCL_DEBUG=INFO, and check NCCL_SOCKET_IFNAME, GLOO_SOCKET_IFNAME, RDMA and the firewall"


def main(arguments: argparse.Namespace) -> int:
    overrides = flag_overrides(argparse.Namespace(**vars(arguments), search=None, gpu_name=None))
    job = load_job(arguments.job or {"model_cfg": {"num_layers": 1}}, overrides)
    # In containers the nodes meet in this folder, and the job's is the one that all of them are known to see.
    folder = job.source.parent / RESULTS_FOLDER if job.source else None
    options = Options(folder, cpu=arguments.cpu, address=arguments.address)
    return 0 if options.is_left_to_another_task() or examine(job, bool(arguments.job), options) else 1


def examine(job: Job, has_job: bool, options: Options) -> bool:
    """Whether all is well. Without `has_job`, only the job's cluster keys mean anything."""
    parts = JobParts(job)
    console, limits = make_console(), replace(parts.limits, gpu_wait_s=_WAIT_FOR_GPUS_S)
    needs, problems = _needs_of(parts) if has_job else (Needs(), [])
    isolation = needs.isolation if has_job else Isolation()
    needs = replace(needs, packages=_trainers_packages(parts), isolation=isolation)
    with options.site(cluster_request(job), limits) as site:
        if site.is_cluster:
            site.connect()
            from raytuner.tune.direct_runs import inspect_cluster

            nodes = inspect_cluster(needs, not options.cpu)
        else:
            nodes = [inspect_node(needs, not options.cpu)]
        for node in nodes:
            gpus = "; ".join(f"{count} x {name}" for name, count in Counter(node.gpus).items()) or "no GPU"
            versions = ", ".join(f"{name} {version}" for name, version in node.versions.items())
            fence = f"; isolation by {node.fence}" if node.fence else ""
            console.print(f"{node.host}: {gpus}; {versions}{fence}", soft_wrap=True)
            for note in node.notes:
                console.print(f"    {note}", soft_wrap=True)
        if (allocation := options.allocation()) and (idle := idle_nodes_problem(allocation)):
            problems.append(Problem(idle, "start it with `srun --ntasks-per-node=1`"))
        problems += [Problem(f"{node.host}: {what}", fix) for node in nodes for what, fix in node.problems]
        problems += differences(nodes)
        # These are shown at once, as the all-reduce takes a while.
        _show(console, problems)
        if options.cpu or all(node.gpus for node in nodes):
            _show(console, of_links := [*_bandwidth_problems(console, site, nodes, job)])
            problems += of_links
    console.print(f"Found {counted(len(problems), 'problem')}." if problems else "Found no problem.", style="bold")
    return not problems


def _show(console: Console, problems: Sequence[Problem]) -> None:
    for what, fix in problems:
        console.print(f"problem: {what}", style="red", soft_wrap=True)
        console.print(f"    fix: {fix}", soft_wrap=True)


def _trainers_packages(parts: JobParts) -> tuple[str, ...]:
    adapters = [*map(find_framework, BUILT_IN), *filter(None, [parts.framework])]
    bare = parts.changed(command=None, cwd=None)
    return tuple(dict.fromkeys(package for each in adapters for package in each.oldest_releases(bare.call())))


def _needs_of(parts: JobParts) -> tuple[Needs, list[Problem]]:
    try:
        check_launchable(parts)
        isolation = parts.isolation
    except InputError as error:
        return Needs(), [Problem(str(error), "correct the job; `raytuner plan` shows the commands that it gives")]
    builder, words = parts.builder, parts.command.settings.words
    program = "" if "{" in words[0] else words[0]
    needs = Needs(program, parts.job.env.get("PATH"), str(builder.cwd), scripts_of(builder), isolation=isolation)
    if builder.settings.container:
        needs = replace(needs, container_python=tuple(python_in_container(builder.settings)))
    problems = (
        (missing_container(parts.job), "start the doctor and the search with that srun line"),
        (slices_problem(parts.job.gpu_name, parts.job.gpus_per_node), "set gpus_per_node to 1, or use whole GPUs"),
    )
    return needs, [Problem(what, fix) for what, fix in problems if what]


def differences(nodes: Sequence[NodeFindings]) -> Iterator[Problem]:
    answered = [node for node in nodes if node.versions]
    for name in dict.fromkeys(name for node in answered for name in node.versions):
        first_host_with = {node.versions.get(name, "none"): node.host for node in reversed(answered)}
        if len(first_host_with) > 1:
            found = ", ".join(f"{version} on {host}" for version, host in sorted(first_host_with.items()))
            yield Problem(f"the nodes differ in their {name}: {found}", "use one image or one environment on all nodes")


def _bandwidth_problems(console: Console, site: Site, nodes: Sequence[NodeFindings], job: Job) -> Iterator[Problem]:
    try:
        found: ClusterRequest = site.survey()
        cluster = Cluster(found.nodes or 1, found.gpus_per_node or 1, found.gpu_name)
        shape = Candidate(dp_degree=cluster.gpus, nodes=cluster.nodes)
        site.check_capacity(shape)
    except (InputError, RunError) as error:
        yield Problem(str(error), "give the job the nodes and GPUs that there are")
        return
    if cluster.gpus == 1 or not all("torch" in node.versions for node in nodes):
        console.print(
            f"No all-reduce was tried, as {'there is one GPU' if cluster.gpus == 1 else 'torch is not installed'}."
        )
        return
    from raytuner.tune.direct_runs import all_reduce_gb_s

    try:
        gb_s = all_reduce_gb_s(site, shape, {name: text for name, text in job.env.items() if "{" not in text})
    except RunError as error:
        yield Problem(f"an all-reduce among {cluster.gpus} ranks failed: {error}", _NETWORK_FIX)
        return
    console.print(
        f"An all-reduce among {cluster.gpus} ranks on {counted(cluster.nodes, 'node')} reached {gb_s:.3g} GB/s."
    )
    hardware = hardware_of(replace(cluster, intra_node_gb_s=job.intra_node_gb_s, inter_node_gb_s=job.inter_node_gb_s))
    between_bytes_s = hardware.inter_node_bytes_s * cluster.gpus_per_node
    usual_gb_s = min(hardware.intra_node_bytes_s, between_bytes_s if cluster.nodes > 1 else float("inf")) / 1e9
    if hardware.is_known and not site.cpu and gb_s < _SLOW_SHARE * usual_gb_s:
        fix = f"{_NETWORK_FIX}; if the links are that slow, set intra_node_gb_s and inter_node_gb_s"
        yield Problem(f"the links of such GPUs usually carry about {usual_gb_s:.0f} GB/s", fix)
