#!/bin/sh
# Starts a Slurm of one node that constrains devices. $1 and $2 are the files of its two GRES.
set -eu
umask 022
mkdir -p /etc/slurm /run/munge /run/slurm-state /sys/fs/cgroup/system.slice
(umask 077 && head -c 128 /dev/urandom >/run/munge.key)
munged --force --key-file /run/munge.key --log-file /run/munge.log --pid-file /run/munged.pid \
    --seed-file /run/munge.seed </dev/null >&2
cd /etc/slurm
cat >slurm.conf <<END
ClusterName=iommu
SlurmctldHost=$(hostname)(127.0.0.1)
SlurmUser=root
StateSaveLocation=/run/slurm-state
SlurmdSpoolDir=/run/slurmd
SlurmctldLogFile=/run/slurmctld.log
SlurmdLogFile=/run/slurmd.log
SlurmdParameters=config_overrides
ProctrackType=proctrack/cgroup
TaskPlugin=task/cgroup
SelectType=select/cons_tres
SelectTypeParameters=CR_Core_Memory
DefMemPerCPU=512
GresTypes=disk
SchedulerParameters=batch_sched_delay=0,sched_min_interval=0,sched_interval=1
MessageTimeout=100
MpiDefault=none
MailProg=/bin/true
NodeName=n1 NodeHostname=$(hostname) NodeAddr=127.0.0.1 CPUs=4 RealMemory=4096 Gres=disk:2
PartitionName=main Nodes=ALL Default=YES
END
printf '%s\n' CgroupPlugin=cgroup/v2 IgnoreSystemd=yes ConstrainDevices=yes >cgroup.conf
printf 'Name=disk File=%s\n' "$@" >gres.conf
: >plugstack.conf
for parent in /sys/fs/cgroup /sys/fs/cgroup/system.slice; do
    echo '+cpuset +cpu +memory' >$parent/cgroup.subtree_control
done
slurmctld
vclust admin init --type slurm --etcd-servers 127.0.0.1 --etcd-auth-type none
# As systemd would start it. Its jobs inherit that limit on locked memory.
prlimit --memlock=8388608 slurmd -N n1
for _ in $(seq 200); do [ "$(sinfo -h -o %t)" != idle ] || exit 0; sleep 0.5; done
tail /run/slurm*.log >&2
exit 1
