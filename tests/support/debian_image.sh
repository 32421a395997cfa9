#!/bin/sh
# Builds a Debian cloud image as $1, for BIOS and UEFI, with nothing of vclust in it. Needs root.
# With `rhel-like` as $2, it also has what sets other distributions' images apart from Debian's.
set -eu
PATH=/usr/sbin:/usr/bin:/sbin:/bin
work=$(mktemp -d "$1.XXXXXX")
trap 'rm -rf --one-file-system "$work"' EXIT
chmod 755 "$work"
root=$work/root

cat >"$work/finish" <<'END'
set -eu
echo 'datasource_list: [NoCloud]' >/etc/cloud/cloud.cfg.d/90-datasource.cfg
echo 'LABEL=root / ext4 defaults 0 0' >/etc/fstab
echo '127.0.0.1 localhost' >/etc/hosts
echo localhost >/etc/hostname
echo LANG=C.UTF-8 >/etc/default/locale
: >/etc/machine-id
rm -f /etc/ssh/ssh_host_*
: >/etc/resolv.conf
systemctl --quiet mask e2scrub_reap.service apt-daily.timer apt-daily-upgrade.timer fstrim.timer

cat >/etc/default/grub <<MENU
GRUB_TIMEOUT=0
GRUB_TERMINAL_OUTPUT=serial
GRUB_SERIAL_COMMAND='serial --speed=115200'
GRUB_CMDLINE_LINUX='rw console=ttyS0 quiet no_timer_check cryptomgr.notests mitigations=off'
MENU
mkdir -p /boot/grub/fonts /boot/grub/i386-pc /boot/grub/x86_64-efi
cp /usr/share/grub/unicode.pf2 /boot/grub/fonts
for platform in i386-pc x86_64-efi; do
    cp /usr/lib/grub/$platform/*.mod /usr/lib/grub/$platform/*.lst /boot/grub/$platform
done
# The disk that grub-probe would look at is not made yet, so a script answers in its place.
mv /usr/sbin/grub-probe /tmp
cat >/usr/sbin/grub-probe <<'PROBE'
#!/bin/sh
case "$*" in
*=device*) echo LABEL=root ;;
*=fs) echo ext2 ;;
*=partmap) echo msdos ;;
*=compatibility_hint) echo hd0,msdos1 ;;
*=fs_uuid) exit 1 ;;
esac
PROBE
chmod +x /usr/sbin/grub-probe
grub-mkconfig -o /boot/grub/grub.cfg 2>/dev/null
mv /tmp/grub-probe /usr/sbin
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

if [ "${2:-}" = rhel-like ]; then
    packages=$packages,network-manager,needrestart,libnss-systemd,libnss-sss
    packages=$packages,selinux-policy-default,policycoreutils
    cat >"$work/begin" <<'END'
set -eu
echo 'system_info: {network: {renderers: [network-manager], activators: [network-manager]}}' \
    >/etc/cloud/cloud.cfg.d/90-network.cfg
printf '[main]\nplugins=keyfile\n' >/etc/NetworkManager/NetworkManager.conf
systemctl --quiet mask networking.service NetworkManager-wait-online.service
# As on RHEL, NetworkManager runs before cloud-init does.
sed '/^Before=sysinit.target/d; s/^After=networking.service/After=NetworkManager.service/' \
    /lib/systemd/system/cloud-init.service >/etc/systemd/system/cloud-init.service
sed -i -E 's/^(passwd|group):.*/\1: sss files systemd/' /etc/nsswitch.conf
echo '$nrconf{restart} = "a";' >/etc/needrestart/conf.d/automatic.conf
sed -i 's/^SELINUX=.*/SELINUX=enforcing/' /etc/selinux/config
# Debian's policy knows nothing of cloud-init.
cat >/tmp/like-rhel.cil <<POLICY
(typepermissive systemd_generator_t)
(typepermissive mount_t)
POLICY
semodule --noreload --install /tmp/like-rhel.cil 2>/dev/null
mkdir -p /etc/default/grub.d
cat >/etc/default/grub.d/rhel-like.cfg <<MENU
GRUB_TERMINAL_OUTPUT='gfxterm serial'
GRUB_CMDLINE_LINUX_DEFAULT=security=selinux
MENU
END
else
    cat >"$work/begin" <<'END'
set -eu
echo 'system_info: {network: {renderers: [networkd]}}' >/etc/cloud/cloud.cfg.d/90-network.cfg
systemctl --quiet enable systemd-networkd
END
fi

unshare --mount --pid --fork mmdebstrap --quiet --variant=apt --include="$packages" \
    --dpkgopt=force-unsafe-io --dpkgopt='path-exclude=/usr/share/locale/*' \
    --customize-hook="chroot \"\$1\" sh <'$work/begin'" \
    --customize-hook="chroot \"\$1\" sh <'$work/finish' && mv \"\$1/tmp/disk\" '$work/disk'" \
    bookworm "$root" >&2
if [ "${2:-}" = rhel-like ]; then # only now, as mmdebstrap's clean-up makes files too
    unshare --mount --pid --fork --mount-proc="$root/proc" chroot "$root" \
        setfiles -F -e /proc /etc/selinux/default/contexts/files/file_contexts /
fi
mke2fs -q -F -t ext4 -L root -d "$root" -E offset=$((8 << 20)) "$work/disk" 2040M >&2
qemu-img convert -O qcow2 "$work/disk" "$work/disk.qcow2"
chmod 644 "$work/disk.qcow2"
mv "$work/disk.qcow2" "$1"
