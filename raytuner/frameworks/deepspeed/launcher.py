"""The `deepspeed` program, which also starts the scripts of other trainers."""

import re

from raytuner.frameworks import Fact, Invocation, Launcher, Ranks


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
        hosts = "".join(f"node{rank} slots={ranks.per_node}\n" for rank in range(ranks.nodes))
        self.set_options(call, "--no_ssh", hostfile=call.write("hostfile", hosts), **call.rendezvous)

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
        return {
            key: next(filter(None, map(Fact.whole, facts)), None)
            for key, facts in (("nodes", nodes), ("gpus_per_node", gpus))
        }
