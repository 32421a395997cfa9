#!/bin/sh
# Process 1 of a compute node. Arguments: its hostname, then the cgroups that slurmd may use.
set -eu
hostname "$1"
install -d -m 1777 "/opt/lab/disks/$1"
mount --bind "/opt/lab/disks/$1" /var/tmp
shift
mount -t tmpfs tmp /tmp
mount -t tmpfs -o mode=755 run /run
mkdir /run/munge /run/cgroup
mount --bind /opt/lab/munge /run/munge
for controller in cpuset freezer; do
    [ $# != 0 ] || break
    mkdir /run/cgroup/$controller
    mount --bind "$1" /run/cgroup/$controller
    shift
done
# As on most hosts, any user may open the tun device.
if [ -d /dev/net ]; then
    mount -t tmpfs -o mode=755 net /dev/net
    mknod -m 666 /dev/net/tun c 10 200
fi
ip link set lo up
echo ready
cat >/dev/null
