#!/bin/sh
# Builds a Debian cloud image as $1, for BIOS and UEFI, with nothing of vclust in it. Needs root.
set -eu
PATH=/usr/sbin:/usr/bin:/sbin:/bin
work=$(mktemp -d "$1.XXXXXX")
trap 'rm -rf --one-file-system "$work"' EXIT
chmod 755 "$work"
root=$work/root

cat >"$work/finish" <<'END'
set -eu
echo 'datasource_list: [NoCloud]' >/etc/cloud/cloud.cfg.d/90-datasource.cfg
echo 'system_info: {network: {renderers: [networkd]}}' >/etc/cloud/cloud.cfg.d/90-network.cfg
echo 'LABEL=root / ext4 defaults 0 0' >/etc/fstab
echo '127.0.0.1 localhost' >/etc/hosts
echo localhost >/etc/hostname
echo LANG=C.UTF-8 >/etc/default/locale
: >/etc/machine-id
rm -f /etc/ssh/ssh_host_*
: >/etc/resolv.conf
systemctl --quiet enable systemd-networkd
systemctl --quiet mask e2scrub_reap.service apt-daily.timer apt-daily-upgrade.timer fstrim.timer
mkdir -p /boot/grub
cat >/boot/grub/grub.cfg <<MENU
linux /vmlinuz root=LABEL=root rw console=ttyS0 quiet no_timer_check cryptomgr.notests mitigations=off
initrd /initrd.img
boot
MENU
modules='part_msdos ext2 linux normal'
grub-mkimage -O i386-pc -p '(,msdos1)/boot/grub' -o /tmp/core.img biosdisk $modules
grub-mkimage -O x86_64-efi -p '(,msdos1)/boot/grub' -o /tmp/bootx64.efi $modules
mformat -C -i /tmp/esp -T 14336 ::
mmd -i /tmp/esp ::efi ::efi/boot
mcopy -i /tmp/esp /tmp/bootx64.efi ::efi/boot
truncate -s 2G /tmp/disk
dd status=none conv=notrunc if=/usr/lib/grub/i386-pc/boot.img of=/tmp/disk bs=440 count=1
dd status=none conv=notrunc if=/tmp/core.img of=/tmp/disk seek=1
dd status=none conv=notrunc if=/tmp/esp of=/tmp/disk seek=2048
printf '%s\n' 'disk1 : start=16384, type=83, bootable' 'disk2 : start=2048, size=14336, type=ef' |
    sfdisk --quiet /tmp/disk 2>/dev/null
END

packages=systemd-sysv,udev,dbus,cloud-init,cloud-guest-utils,fdisk
packages=$packages,openssh-server,sudo,rsync,iputils-ping,e2fsprogs,zstd,linux-image-cloud-amd64
packages=$packages,grub-pc-bin,grub-efi-amd64-bin,mtools
unshare --mount --pid --fork mmdebstrap --quiet --variant=apt --include="$packages" \
    --dpkgopt=force-unsafe-io --dpkgopt='path-exclude=/usr/share/locale/*' \
    --customize-hook="chroot \"\$1\" sh <'$work/finish' && mv \"\$1/tmp/disk\" '$work/disk'" \
    bookworm "$root" >&2
mke2fs -q -F -t ext4 -L root -d "$root" -E offset=$((8 << 20)) "$work/disk" 2040M >&2
qemu-img convert -O qcow2 "$work/disk" "$work/disk.qcow2"
chmod 644 "$work/disk.qcow2"
mv "$work/disk.qcow2" "$1"
