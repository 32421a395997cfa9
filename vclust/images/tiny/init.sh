#!/bin/sh
# Process 1 of the tiny image, until it becomes the guest agent.
mount -t proc proc /proc
mount -t sysfs sysfs /sys
mount -t devtmpfs devtmpfs /dev
# Without that option, which is from Linux 6.0, each task waits 15 ms to enter its cgroup.
mount -t cgroup2 -o favordynmods cgroup2 /sys/fs/cgroup 2>/dev/null ||
    mount -t cgroup2 cgroup2 /sys/fs/cgroup
mkdir -m 1777 /dev/pts /dev/shm
mount -t devpts devpts /dev/pts
ln -s /proc/self/fd /dev/fd
ln -s fd/0 /dev/stdin
ln -s fd/1 /dev/stdout
ln -s fd/2 /dev/stderr
ip link set lo up

# IPv6 would have every VM announce itself to all the others as it starts.
[ ! -d /proc/sys/net/ipv6 ] || echo 1 >/proc/sys/net/ipv6/conf/default/disable_ipv6
ulimit -n 65536 # the agent has pipes to every command

for module in /.vclust/modules/*.ko; do
    [ ! -f "$module" ] || insmod "$module"
done
rm -r /.vclust/modules
ip link set eth0 up # once here, and not in every clone
if [ ! -d /sys/bus/virtio/drivers/virtio_console ] || [ ! -d /sys/bus/pci/drivers/virtio-pci ]; then
    echo "vclust: kernel $(uname -r) needs virtio_pci, virtio_console and virtio_net, either"
    echo "vclust: built in or as modules in lib/modules/$(uname -r) beside or above the kernel file"
    sleep 0.2 # lets the console drain
    poweroff -f
fi

modules=/lib/modules/$(uname -r)
mkdir -p "$modules"
[ ! -b /dev/vdb ] || mount -t ext4 -o ro /dev/vdb "$modules"
[ ! -f /proc/sys/kernel/modprobe ] || echo /.vclust/bin/modprobe >/proc/sys/kernel/modprobe
for card in /sys/bus/pci/devices/*/boot_vga; do # only with `remote-display`
    [ ! -e "$card" ] || modprobe -q bochs || modprobe -q bochs_drm
done
if nat=$(grep -slx 52:54:00:12:34:56 /sys/class/net/*/address); then
    nat=${nat%/address}
    ip link set "${nat##*/}" name nat0
fi

# The port appears when QEMU has answered the driver, and gets its name once it is connected.
until port=$(grep -slx vclust.agent /sys/class/virtio-ports/*/name); do sleep 0.01; done
port=${port%/name}

PYTHONHOME=/.vclust PYTHONPATH=/.vclust/python exec /.vclust/lib/loader \
    --library-path /.vclust/lib /.vclust/bin/python -BPS -X utf8 \
    -c 'from vclust.guest.agent import main; main()' vm "/dev/${port##*/}"
