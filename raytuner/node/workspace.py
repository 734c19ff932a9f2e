"""Where one trial's command runs on this node: its folder, isolation and container, and what is injected."""

import json
import os
import shutil
import socket
from dataclasses import replace
from pathlib import Path
from typing import Any

from raytuner.command.rendered import Command
from raytuner.command.scripts import launch_script, shell_line, variables_after
from raytuner.command.wrappers import split_at_container
from raytuner.core.errors import RunError
from raytuner.injected import install
from raytuner.job.settings import Isolation
from raytuner.node.container_launch import ContainerLaunch
from raytuner.node.isolation import NO_FENCE, Confinement, scratch_folder
from raytuner.node.mirror import MIRROR_PREFIX
from raytuner.node.orders import NodeOrders
from raytuner.node.processes import Fence, ProcessSpec
from raytuner.node.ranks import Rendezvous

_MOST_CHANGES_REPORTED = 20


class Workspace:
    def __init__(self, orders: NodeOrders, meeting: Rendezvous, node_rank: int, devices: list[str]) -> None:
        self._orders, self._devices = orders, devices
        self._container: ContainerLaunch | None = None
        self._has_container = bool(split_at_container(orders.command.argv)[1])
        self._injected_path = ""
        self._confinement: Confinement | None = None
        self.scratch = [] if orders.command.is_final and not self._has_container else [scratch_folder()]
        """The folders to remove afterwards."""
        try:
            self._prepare(meeting, node_rank)
        except BaseException:
            self.remove()
            raise

    @property
    def fence(self) -> Fence | None:
        return self._confinement.fence if self._confinement else None

    @property
    def records(self) -> Path | None:
        """The folder into which the observer writes."""
        return self.scratch[0] / "records" if self._orders.command.injected.get("module") == "observer" else None

    @property
    def ending(self) -> list[str]:
        """The command that ends what a kill of the processes would not. Empty if there is nothing of that kind."""
        return self._container.ending if self._container else []

    def process(self, env: dict[str, str], placement: dict[str, str]) -> ProcessSpec:
        """`placement` has the variables that say where a process stands. A container gets those, and the job's."""
        if self._container is None:
            return ProcessSpec(self.command.argv, env, str(self.cwd))
        command, own = self.command, self._confinement.env if self._confinement else {}
        names = {*command.env, *command.trial_env, *own, *placement, "RAYTUNER_INJECTED"} - {"PWD", "PYTHONPATH"}
        path = os.pathsep.join(filter(None, [self._injected_path, command.env.get("PYTHONPATH")]))
        argv = self._container.argv({name: env[name] for name in sorted(names & env.keys())}, command.unset_env, path)
        # Apptainer would hand the host's PYTHONPATH on, and an engine keeps files of its own below TMPDIR.
        outside = {name: value for name, value in env.items() if name not in (*own, "PYTHONPATH")}
        outside |= {name: self._users_env[name] for name in (*own, "PYTHONPATH") if name in self._users_env}
        return ProcessSpec(argv, outside | (own if self.fence else {}), str(self.cwd))

    def changes(self) -> tuple[str, ...]:
        """What the trial has done to its mirror, if this node made that."""
        mirror = self._confinement.mirror if self._confinement else None
        return tuple(mirror.changes())[:_MOST_CHANGES_REPORTED] if mirror else ()

    def outside_mirror(self, text: str) -> str:
        return self._confinement.outside_mirror(text) if self._confinement else text

    def remove(self) -> None:
        if self._container:
            self._container.close()
        for folder in self.scratch:
            shutil.rmtree(folder, ignore_errors=True)

    def _prepare(self, meeting: Rendezvous, node_rank: int) -> None:
        orders = self._orders
        self.trial_dir = self._place_files()
        self._users_env = {**(os.environ if orders.user_env is None else orders.user_env)}
        env = self._users_env | orders.command.env
        late = {"trial_dir": self.trial_dir, "node_rank": node_rank, "devices": ",".join(self._devices)}
        late |= orders.command.variable_values
        self.command = orders.command.resolve(master_addr=meeting.hosts[0], master_port=meeting.master_port, **late)
        env |= self.command.env | self.command.trial_env
        self.env = {name: value for name, value in env.items() if name not in self.command.unset_env}
        self.cwd = Path(orders.cwd if orders.cwd_is_required or Path(orders.cwd).is_dir() else Path.cwd())
        users_cwd = self.cwd.resolve()
        if orders.isolation and self.cwd.is_dir():
            self._confine(orders.isolation, meeting, node_rank)
        if self.command.injected:
            self._inject(self.command)
        if self._has_container:
            argv, is_final = self.command.argv, self.command.is_final
            self._container = ContainerLaunch(argv, users_cwd, self.scratch[0], is_final, orders.logical_gpus)
            self._container.mount(self.trial_dir, self._confinement)

    def _place_files(self) -> Path:
        """Returns the trial's folder on this node."""
        orders, folder = self._orders, Path(self._orders.trial_dir)
        if orders.command.is_final:
            # The real training may save its checkpoints there, so on a node of its own the folder is made to stay.
            try:
                folder.mkdir(parents=True, exist_ok=True)
            except OSError as error:
                host = socket.gethostname()
                raise RunError(f"{folder} cannot be made on {host}: {error.strerror}; set best_cfg_dir") from None
        elif not os.access(folder, os.W_OK):
            (folder := self.scratch[0] / "trial").mkdir()
        for name, text in orders.command.files.items():
            path, content = folder / name, text.replace(orders.trial_dir, str(folder)).encode(errors="backslashreplace")
            # On a shared file system the driver has written it already, and another node may be reading it.
            if not path.exists() or path.read_bytes() != content:
                path.parent.mkdir(parents=True, exist_ok=True)
                path.write_bytes(content)
        return folder

    def _confine(self, isolation: Isolation, meeting: Rendezvous, node_rank: int) -> None:
        script = launch_script(self.command.argv, self.cwd)
        script_text = shell_line(self.command.argv) or (script and script.text) or ""
        # The script may say where the caches are.
        confinement = Confinement(isolation, self.cwd, variables_after(script_text, self.env), self.scratch[0])
        if confinement.fence is None and isolation.is_required and not isolation.is_by_engine:
            raise RunError(f"the job has `isolation: required`, but on {socket.gethostname()} {NO_FENCE}")
        confinement.allow(self.trial_dir)
        # Data-set caches are keyed by absolute paths, so all trials on the same GPUs have their mirror in one place.
        is_shared = self.trial_dir == Path(self._orders.trial_dir)
        root = (self.trial_dir if is_shared else self.scratch[0]).parent.resolve() / f"{MIRROR_PREFIX}{meeting.slot}"
        # Nodes share the first one's mirror only if it is of this launch, and of the very folder that they see.
        mark = root / ".launch"
        launch = f"{self._orders.trial_dir} {meeting.master_port} {self.cwd} {self.cwd.stat().st_ino}"
        is_made = node_rank > 0 and mark.is_file() and mark.read_text() == launch
        root = root if is_made or node_rank == 0 else root.with_name(f"{root.name}-{node_rank}")
        self.scratch += [] if is_made else [root]
        texts = [*self.command.argv, *self.command.env.values(), *self.command.files.values()]
        confinement.use_mirror(root, [*texts, script_text], is_made)
        if confinement.mirror and node_rank == 0:
            mark.write_text(launch)
        self._confinement, self.cwd, self.env = confinement, confinement.cwd, self.env | confinement.env
        self.command = replace(self.command, argv=[*map(confinement.in_mirror, self.command.argv)])

    def _inject(self, command: Command) -> None:
        install(folder := self.scratch[0] / "python")
        self._injected_path = str(folder)
        # A launch script may set these again, so they are also put right inside the trainer's process.
        variables = {**command.trial_env, **command.injected.get("variables", {})}
        settings: dict[str, Any] = {**command.injected, "variables": variables, "unset": command.unset_env}
        if records := self.records:
            records.mkdir()
            settings["folder"] = str(records)
        path = os.pathsep.join(filter(None, [str(folder), self.env.get("PYTHONPATH")]))
        self.env |= {"RAYTUNER_INJECTED": json.dumps(settings), "PYTHONPATH": path}
        # A PYTHONPATH in front of the command would take the place of ours.
        argv = [f"PYTHONPATH={folder}:{word[11:]}" if word.startswith("PYTHONPATH=") else word for word in command.argv]
        self.command = replace(command, argv=argv)
