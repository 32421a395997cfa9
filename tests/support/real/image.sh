#!/bin/sh
# Builds the hosts' Debian 13 image in the new directory $1: a disk, a kernel and an initrd.
# $2 is the checkout, which is installed for its dependencies. Needs root.
set -eu
umask 022
PATH=/usr/sbin:/usr/bin:/sbin:/bin
work=$(mktemp -d "$1.XXXXXX")
trap 'rm -rf --one-file-system "$work"' EXIT
chmod 755 "$work"
mkdir "$work/source" "$work/image"
(cd "$2" && cp -R pyproject.toml README.md vclust schemas etc spank "$work/source")

# With what it takes to reach packages as this machine does.
cat >"$work/prepare" <<'END'
set -eu
cp -R "$(dirname "$0")/source" "$1/tmp"
for file in /etc/hosts /etc/pip.conf /etc/ssl/certs/ca-certificates.crt; do
    [ ! -f $file ] || install -m 644 $file "$1$file"
done
END

cat >"$work/finish" <<'END'
set -eu
python3 -m venv /opt/vclust
env -u PIP_FIND_LINKS /opt/vclust/bin/pip install --quiet --no-cache-dir /tmp/source
rm -rf /tmp/source /etc/pip.conf

echo 'datasource_list: [NoCloud]' >/etc/cloud/cloud.cfg.d/90-datasource.cfg
echo 'system_info: {network: {renderers: [networkd]}}' >/etc/cloud/cloud.cfg.d/90-network.cfg
echo '/dev/vda / ext4 defaults 0 0' >/etc/fstab
echo '127.0.0.1 localhost' >/etc/hosts
echo localhost >/etc/hostname
echo LANG=C.UTF-8 >/etc/default/locale
: >/etc/machine-id
: >/etc/resolv.conf
rm -f /etc/ssh/ssh_host_*
systemctl --quiet enable systemd-networkd
# Each host starts those that it needs, once they are configured.
echo 'disable *' | install -D -m 644 /dev/stdin /etc/systemd/system-preset/00-lab.preset
systemctl --quiet disable etcd slurmctld slurmd munge nfs-server nfs-blkmap rpcbind rpcbind.socket
systemctl --quiet mask e2scrub_reap.service e2scrub_all.timer apt-daily.timer \
    apt-daily-upgrade.timer dpkg-db-backup.timer fstrim.timer getty@.service

printf '%s\n' virtio_pci virtio_blk ext4 crc32c_generic >/etc/initramfs-tools/modules
echo MODULES=list >/etc/initramfs-tools/conf.d/modules
update-initramfs -u
END

packages=systemd-sysv,udev,dbus,dbus-user-session,libpam-systemd,cloud-init,openssh-server,sudo
packages=$packages,linux-image-amd64,initramfs-tools,zstd,xz-utils,e2fsprogs,ca-certificates
packages=$packages,procps,iproute2,nftables,rsync,openssl,nfs-kernel-server,munge,etcd-server
packages=$packages,slurmctld,slurmd,slurm-client,libslurm-dev,gcc,libc6-dev
packages=$packages,python3-venv,qemu-system-x86,qemu-utils,busybox-static
unshare --mount --pid --fork --kill-child mmdebstrap --quiet --variant=apt --include="$packages" \
    --dpkgopt=force-unsafe-io --dpkgopt='path-exclude=/usr/share/locale/*' \
    --customize-hook="sh '$work/prepare' \"\$1\" && chroot \"\$1\" sh <'$work/finish'" \
    trixie "$work/root" >&2
mke2fs -q -t ext4 -d "$work/root" "$work/disk" 12G >&2
qemu-img convert -O qcow2 "$work/disk" "$work/image/disk.qcow2"
install -m 644 "$work"/root/boot/vmlinuz-* "$work/image/kernel"
install -m 644 "$work"/root/boot/initrd.img-* "$work/image/initrd"
mv "$work/image" "$1"
