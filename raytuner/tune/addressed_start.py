"""`ray start` for a node whose address is known: `IP FLAGS...`. Runs as a script, below a guardian.

Ray's processes look for their own address by a route to a public DNS server, even when they are told it. Their
environment therefore says that Ray spans no hosts, which stops that. Only this process has to know better.
"""

import sys

import ray
from ray._private import ray_constants, services
from ray.scripts import scripts


def main(ip: str, *flags: str) -> None:
    if not (hasattr(ray_constants, "ENABLE_RAY_CLUSTER") and hasattr(services, "get_node_ip_address")):
        sys.exit(
            "This release of Ray lacks names that raytuner needs to start it. Start Ray yourself, and pass --address"
        )
    ray_constants.ENABLE_RAY_CLUSTER = True
    services.get_node_ip_address = ray.util.get_node_ip_address = lambda address=None: ip
    scripts.start([f"--node-ip-address={ip}", *flags])


if __name__ == "__main__":
    main(*sys.argv[1:])
