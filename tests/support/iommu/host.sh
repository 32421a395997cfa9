#!/bin/sh
# Makes a hostfs guest a host with users, etcd and vclust. $1 has the archives from this machine.
set -eu
umask 022
rm -rf /etc/vclust /etc/slurm /etc/sudoers.d/*
mkdir -p /opt/vclust /etc/vclust /run/home
mount -t tmpfs -o mode=755 vclust /opt/vclust
tar -xf "$1/vclust.tar" -C /opt/vclust --no-same-owner --no-same-permissions
sed -i '1s|^#!.*|#!/opt/vclust/bin/python|' /opt/vclust/bin/vclust*
install -m 644 "$1"/*.py /run
for user in alice:61001 bob:61002; do
    name=${user%:*} uid=${user#*:}
    echo "$name:x:$uid:$uid::/run/home/$name:/bin/sh" >>/etc/passwd
    echo "$name:x:$uid:" >>/etc/group
    echo "$name:*:20000::::::" >>/etc/shadow
    install -d -m 700 "/run/home/$name" "/run/home/$name/.cache"
    tar -xf "$1/cache.tar" -C "/run/home/$name/.cache"
    chown -R "$name:" "/run/home/$name"
done
install -d -m 700 /run/home/root
printf '%s\n' 'boot-timeout: 900' 'nat: false' >/etc/vclust/config.yaml

for module in kvm_amd nvme tun vhost_net bridge; do /.vclust/bin/modprobe $module; done
chmod 666 /dev/kvm /dev/net/tun
# This machine may have no kmod.
[ -e /usr/sbin/modprobe ] || ln -s /.vclust/bin/modprobe /usr/sbin/modprobe

setsid etcd --data-dir /run/etcd --heartbeat-interval=500 --election-timeout=2500 \
    --listen-client-urls http://127.0.0.1:2379 --advertise-client-urls http://127.0.0.1:2379 \
    </dev/null >/run/etcd.log 2>&1 &
until grep -q 'serving insecure' /run/etcd.log; do kill -0 $!; sleep 0.2; done
