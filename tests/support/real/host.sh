#!/bin/sh
# Makes a newly booted VM a host of the lab. $key is the cluster's munge key.
set -eu
umask 022
case $(hostname) in vm0) hostname login ;; vm1) hostname a ;; vm2) hostname b ;; esac
printf '10.200.0.%s\n' '1 login etcd' '2 a' '3 b' >>/etc/hosts
useradd --uid 61001 --user-group --groups kvm --shell /bin/bash alice
echo "$key" >/etc/munge/munge.key

mkdir -p /etc/slurm/plugstack.conf.d /etc/vclust
cd /etc/slurm
echo 'include /etc/slurm/plugstack.conf.d/*.conf' >plugstack.conf
cat >slurm.conf <<END
ClusterName=real
SlurmctldHost=login
SlurmUser=slurm
StateSaveLocation=/var/lib/slurm/slurmctld
SlurmdSpoolDir=/var/lib/slurm/slurmd
SlurmctldPidFile=/run/slurmctld/pid
SlurmdParameters=config_overrides
ProctrackType=proctrack/cgroup
TaskPlugin=task/affinity,task/cgroup
JobContainerType=job_container/tmpfs
PrologFlags=Contain
SelectType=select/cons_tres
SelectTypeParameters=CR_Core_Memory
DefMemPerCPU=512
GresTypes=gpu
SchedulerParameters=batch_sched_delay=0,sched_min_interval=0,sched_interval=1
MessageTimeout=60
MpiDefault=none
MailProg=/bin/true
ReturnToService=2
NodeName=a,b CPUs=2 RealMemory=2048 Gres=gpu:2
PartitionName=main Nodes=ALL Default=YES
END
printf 'Constrain%s=yes\n' Cores RAMSpace SwapSpace Devices >cgroup.conf
echo 'Name=gpu File=/dev/gpu[0-1] Flags=nvidia_gpu_env' >gres.conf
# On a, each job has a /tmp of its own, on disk. b keeps Debian's, which is in memory.
cat >job_container.conf <<END
NodeName=a AutoBasePath=true BasePath=/var/lib/slurm/jobs Dirs=/tmp,/var/tmp,/dev/shm
NodeName=b BasePath=none
END
# Under emulation, twice over, a boot can take minutes, and each tick of a timer slows it further.
cat >/usr/local/bin/calm-etcd <<'END'
#!/bin/sh
exec etcd "$@" --heartbeat-interval=200 --election-timeout=1000
END
chmod 755 /usr/local/bin/calm-etcd
printf '%s\n' 'boot-timeout: 900' 'etcd: /usr/local/bin/calm-etcd' >/etc/vclust/config.yaml

if [ "$(hostname)" = login ]; then
    install -d -m 700 -o alice -g alice /srv/home/alice
    chmod 755 /srv/home
    echo '/srv/home 10.200.0.0/16(rw,async,root_squash,no_subtree_check)' >/etc/exports
    mkdir /etc/etcd && cd /etc/etcd
    new='-newkey ec -pkeyopt ec_paramgen_curve:prime256v1 -nodes -days 30'
    # shellcheck disable=SC2086
    {
        openssl req -x509 $new -subj /CN=ca -keyout ca.key -out ca.pem
        openssl req -x509 $new -subj /CN=etcd -keyout etcd.key -out etcd.pem -CA ca.pem \
            -CAkey ca.key -addext basicConstraints=CA:FALSE -addext subjectAltName=DNS:etcd
    } 2>/dev/null
    chown etcd etcd.key
    printf 'ETCD_%s\n' LISTEN_CLIENT_URLS=https://10.200.0.1:2379 ENABLE_GRPC_GATEWAY=false \
        ADVERTISE_CLIENT_URLS=https://etcd:2379 CERT_FILE=/etc/etcd/etcd.pem \
        KEY_FILE=/etc/etcd/etcd.key >/etc/default/etcd
    systemctl start munge nfs-server etcd slurmctld
else
    # No driver has these. To open one gives ENXIO, or EPERM if the job has not been given it.
    for number in 0 1; do mknod -m 666 /dev/gpu$number c 120 $number; done
    modprobe kvm_amd
    systemctl start munge
fi
