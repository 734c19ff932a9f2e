"""`raytuner rehearse`: from a job to rehearsals.csv."""

import os
import shlex
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from raytuner.build import JobParts, search_engine
from raytuner.command.rendered import Purpose
from raytuner.core.candidate import Candidate, layout_label, trial_name
from raytuner.core.cluster import ClusterRequest
from raytuner.core.errors import InputError, counted, short_path
from raytuner.core.secrets import hide_secrets, secrets_in
from raytuner.estimate.hardware import hardware_of
from raytuner.job.schema import Job
from raytuner.preflight import (
    check_isolation,
    check_launchable,
    check_program_exists,
    warn_of_command,
    warn_of_contradictions,
)
from raytuner.rehearse.injection import furthest_report, injected, stages_to_rehearse
from raytuner.rehearse.results import Rehearsal, Venue, add_rehearsals, judge_layout, judge_rank, require_same_model
from raytuner.report import formatting
from raytuner.report.terminal import make_console
from raytuner.search.engine import SearchEngine
from raytuner.session.options import Options
from raytuner.space.explain import matches, parse_layout, reasons_for_absence
from raytuner.store.earlier_results import REHEARSALS_FILE
from raytuner.store.files import require_ours
from raytuner.store.folder import OutputFolder
from raytuner.tune.private_ray import user_environment
from raytuner.tune.site import is_ray_running

if TYPE_CHECKING:
    from raytuner.tune.direct_runs import SingleRankRun


_STYLES = {"fits": "green", "oom": "yellow", "unknown": "red"}


def rehearse(job: Job, options: Options, wanted: Sequence[str], count: int) -> list[Rehearsal]:
    """`wanted` names layouts. Without any, the `count` leading ones are rehearsed."""
    _check(parts := JobParts(job).with_gpus_detected())
    session = _Rehearsals(parts, options)
    return session.run([session.best_match(text) for text in wanted] or session.engine.different_leaders(count))


def _check(parts: JobParts) -> None:
    job, file = parts.job, parts.file
    if parts.framework and parts.framework.uses_paddle_launcher:
        raise InputError(f"{file}: only PyTorch trainers can be rehearsed, and {job.framework} is none")
    check_launchable(parts, needs_metric=False)
    if job.model_cfg.global_batch_size is None or job.search_algo.name == "dp_estimation":
        raise InputError(f"{file}: a rehearsal needs a number for model_cfg.global_batch_size, and no dp_estimation")


class _Rehearsals:
    def __init__(self, parts: JobParts, options: Options) -> None:
        self._parts, self._options, self._console = parts, options, make_console()
        job, self._builder = parts.job, parts.builder
        self.engine: SearchEngine = search_engine(parts, self._console.print)
        self._secrets = secrets_in(job.command or (), {**os.environ, **job.env})
        default = Path("raytuner-results", f"{job.source.stem if job.source else 'job'}-rehearsal")
        self._folder = OutputFolder.at(options.out or default)
        self._table = self._folder.root / REHEARSALS_FILE
        warn_of_command(self._builder, options.cpu, is_local=not options.cluster_address)
        warn_of_contradictions(parts)

    def best_match(self, text: str) -> Candidate:
        """The axes that the text leaves out get the values that are best by estimate."""
        space = self.engine.space
        wanted = parse_layout(space.settings, text, "--layout")
        for layout in (*self.engine.ranked_by_estimate(), *space.candidates):
            if matches(layout, wanted):
                return layout
        rules = [*self._parts.rules.all, *space.narrowing]
        raise InputError(
            f"--layout: no candidate has {text}: {'; '.join(reasons_for_absence(space.settings, rules, wanted))}"
        )

    def run(self, layouts: Sequence[Candidate]) -> list[Rehearsal]:
        options, results = self._options, []
        if not (options.cluster_address or is_ray_running()):
            check_program_exists(self._builder)
        require_ours([self._table])
        require_same_model(self._table, self._parts.space)
        limits = replace(self._parts.limits, concurrent_trials=1)
        with options.site(ClusterRequest(1, 1), limits) as site:
            here = site.survey()
            site.check_capacity(Candidate())
            check_isolation(self._parts, site.hosts_without_fence)
            sizes_mib = (hardware_of(self.engine.space.settings.cluster).memory_mib, limits.winner_memory_mib)
            here_mib = here.gpu_memory_gib and here.gpu_memory_gib * 1024
            venue = Venue(options.cpu, here_mib, min(filter(None, sizes_mib), default=None))
            device = "the CPU" if options.cpu else here.gpu_name or "a GPU"
            with self._folder.locked():
                self._console.print(
                    f"Rehearsing {counted(len({*layouts}), 'layout')} of {layouts[0].num_gpus:,} GPUs on {device}"
                )
                from raytuner.tune.direct_runs import one_gpu

                with one_gpu(site) as rank:
                    for layout in dict.fromkeys(layouts):
                        results.append(self._rehearse(rank, layout, venue))
                        add_rehearsals(self._table, results[-1:], self._parts.space, device.removeprefix("the "))
        self._say_what_it_means(results, venue)
        return results

    def _rehearse(self, rank: "SingleRankRun", layout: Candidate, venue: Venue) -> Rehearsal:
        writer = self._parts.order_writer(venue.on_cpu, user_environment())
        self._console.print(layout_label(layout), style="bold")
        ranks: list[Rehearsal] = []
        for stage in stages_to_rehearse(layout):
            folder = self._new_folder(layout, stage)
            command = injected(self._builder.render(layout, Purpose.REHEARSAL), layout, stage, venue.on_cpu)
            outcome, output, has_ended_well = rank.run(writer.orders_for(command, folder))
            result = judge_rank(layout, furthest_report(output), outcome, has_ended_well, venue)
            ranks.append(replace(result, note=hide_secrets(result.note, self._secrets)))
            self._show(ranks[-1], "" if layout.pp_degree == 1 else "last stage: " if stage else "first stage: ", folder)
            if result.status == "oom":
                break
        return judge_layout(ranks)

    def _new_folder(self, layout: Candidate, stage: int) -> Path:
        """A trainer that found its own output from an earlier rehearsal might resume from it."""
        folders = self._folder.root / "rehearsals"
        number = 1 + sum(1 for _ in folders.glob("*"))
        while (folder := folders / f"{trial_name(number, layout)}_PipelineStage{stage}").exists():
            number += 1
        return folder

    def _show(self, rank: Rehearsal, stage: str, folder: Path) -> None:
        peak = f"{formatting.memory(rank.peak_memory_mib)} of tensors" if rank.peak_memory_mib else ""
        line = f"  {stage}{', '.join(filter(None, [rank.status, peak, rank.note]))}"
        self._console.print(line, style=_STYLES[rank.status], soft_wrap=True)
        if rank.status == "unknown":
            self._console.print(f"    log: {short_path(folder / 'workerlog.0')}", style="dim", soft_wrap=True)

    def _say_what_it_means(self, results: Sequence[Rehearsal], venue: Venue) -> None:
        say = self._console.print
        say("\nA peak leaves out the CUDA context, NCCL's buffers and the blocks that the allocator holds back.")
        if venue.on_cpu:
            say("On the CPU, kernels keep other things than they do on a GPU, and offloaded tensors count too.")
        if venue.on_cpu and not venue.real_memory_mib:
            say("The job gives no gpu_name or gpu_memory_gib, so `fits` only means that the rank ran here.")
        if self._parts.job.model_cfg.num_experts:
            caveat = "A mixture of experts shows only the balanced case. A rank with popular experts needs more."
            say(caveat, style="yellow")
        say(f"Results are in {short_path(self._table)}", soft_wrap=True)
        if any(result.status != "unknown" for result in results):
            folder = shlex.quote(short_path(self._folder.root))
            say(f"To use them, add to `plan` or `run`: --from {folder}", soft_wrap=True)
