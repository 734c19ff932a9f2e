import os

# These tests need the hosts of two_hosts.sh.
collect_ignore_glob = [] if "SLURM_HOSTS_STATE" in os.environ else ["test_*.py"]
