#!/usr/bin/env bash
# two_hosts.sh COMMAND...: run a command on h1, the first of two test hosts, which form a real Slurm cluster.
# Each host has its own address, hostname and /tmp, and two stand-in GPUs. All else is shared, so work outside /tmp.
# `on-host h2 COMMAND...` runs on the other. Nothing can leave the hosts' bridge, and all of it ends with the command.
# Needs root, and Debian's slurmctld, slurmd, slurm-client and munge.
set -euo pipefail
if [ -z "${SLURM_HOSTS_STATE:-}" ]; then
  state=$(mktemp -d /var/tmp/slurm-hosts-XXXX); trap 'rm -rf "$state"' EXIT; chmod 755 "$state"
  SLURM_HOSTS_STATE=$state unshare -n -m -p -f --mount-proc --kill-child "$0" "$@"
  exit
fi
s=$SLURM_HOSTS_STATE
mkdir "$s"/{bin,state,home,munge}
echo '{}' > "$s/home/ray_bootstrap_config.yaml"
export XDG_CACHE_HOME=${XDG_CACHE_HOME:-$HOME/.cache} HOME=$s/home PATH=$s/bin:$PATH SLURM_CONF=$s/slurm.conf
export RAY_USAGE_STATS_ENABLED=0 RAY_USAGE_STATS_REPORT_URL=disabled
printf '127.0.0.1 localhost\n10.77.0.1 h1\n10.77.0.2 h2\n' > "$s/hosts"; mount --bind "$s/hosts" /etc/hosts
printf '#!/bin/sh\nhost=$1; shift\nexec nsenter -t "$(cat %s/$host.pid)" -n -u -m --wdns="$PWD" "$@"\n' "$s" > "$s/bin/on-host"
chmod +x "$s/bin/on-host"

ip link set lo up; ip link add br0 type bridge; ip link set br0 up
for i in 1 2; do
  mkdir -m 1777 "$s/tmp$i"; mkdir "$s/spool-h$i"; mknod "$s/gpu$((i - 1))" c 1 3
  unshare -n -u -m sleep infinity & echo $! > "$s/h$i.pid"
  until [ "$(cat /proc/$!/comm)" = sleep ]; do sleep 0.05; done
  ip link add "v$i" type veth peer name eth0 netns $!; ip link set "v$i" master br0 up
  on-host "h$i" sh -c "hostname h$i; mount --bind $s/tmp$i /tmp; ip link set lo up; ip addr add 10.77.0.$i/24 dev eth0; ip link set eth0 up"
done

cat > "$SLURM_CONF" <<CONF
ClusterName=test
SlurmctldHost=h1
SlurmUser=root
AuthInfo=socket=$s/munge/socket
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
MpiDefault=none
SelectType=select/cons_tres
GresTypes=gpu
SlurmdParameters=config_overrides
StateSaveLocation=$s/state
SlurmdSpoolDir=$s/spool-%n
SlurmctldPidFile=$s/slurmctld.pid
SlurmdPidFile=$s/slurmd-%n.pid
NodeName=h[1-2] CPUs=4 RealMemory=8000 Gres=gpu:2
PartitionName=all Nodes=ALL Default=YES State=UP
CONF
echo "Name=gpu File=$s/gpu[0-1]" > "$s/gres.conf"
(umask 077; head -c 1024 /dev/urandom > "$s/munge/key")
munged -f --socket="$s/munge/socket" --key-file="$s/munge/key" --pid-file="$s/munge/pid" --seed-file="$s/munge/seed" --log-file="$s/munge/log"
on-host h1 slurmctld -D -c > "$s/slurmctld.log" 2>&1 &
for host in h1 h2; do on-host $host slurmd -D > "$s/$host.log" 2>&1 & done
for _ in $(seq 60); do [ "$(on-host h1 sinfo -h -t idle -o %D 2>/dev/null)" = 2 ] && break; sleep 0.5; done
on-host h1 "$@"
