#!/bin/sh
# A Debian root with only Python and apt. Needs root.
#   make ROOT RELEASE [OPTION...] builds it, with options for mmdebstrap
#   enter ROOT HOME COMMAND...    runs a command there as an ordinary user, in new namespaces
# The user can write only in /tmp, /var/tmp and the directory HOME, which is the home there.
set -eu
umask 022
PATH=/usr/sbin:/usr/bin:/sbin:/bin
root=$2

if [ "$1" = make ]; then
    release=$3
    shift 3
    rm -rf --one-file-system "$root.new"
    unshare --mount --pid --fork --kill-child mmdebstrap --quiet --mode=root --variant=minbase \
        --include=python3-venv --dpkgopt=force-unsafe-io "$@" "$release" "$root.new"
    exec mv "$root.new" "$root"
fi
[ $$ = 1 ] || exec unshare --mount --pid --fork --kill-child sh "$0" "$@"

outside=$3
shift 3
home="/home/$(basename "$outside")"
# With what it takes to reach packages as this machine does.
apt-config dump Acquire::http Acquire::https Acquire::Check-Valid-Until Acquire::Check-Date \
    >"$root/etc/apt/apt.conf.d/99machine"
for file in /etc/hosts /etc/resolv.conf /etc/pip.conf /etc/ssl/certs/ca-certificates.crt; do
    [ ! -f $file ] || install -m 644 $file "$root$file"
done
uid=$(stat -c %u "$outside")
sed -i /^newcomer:/d "$root/etc/passwd"
echo "newcomer:x:$uid:$uid::/home:/bin/sh" >>"$root/etc/passwd"

mount --bind -o ro "$root" "$root"
cd "$root"
mount -t proc proc proc
mount --rbind /sys sys
for place in dev home tmp var/tmp; do mount -t tmpfs -o mode=755 tmpfs $place; done
chmod 1777 tmp var/tmp
for device in null zero random urandom; do cp -a /dev/$device dev; done
mkdir ".$home"
mount --bind "$outside" ".$home"
# Not chroot, in which user namespaces are refused.
pivot_root . mnt
cd "$home"
umount --lazy /mnt
# This shell stays, since process 1 must reap orphans.
setpriv --reuid="$uid" --regid="$uid" --clear-groups --no-new-privs \
    env -i PATH=/usr/bin:/bin HOME="$home" \
    ${http_proxy:+"http_proxy=$http_proxy"} ${https_proxy:+"https_proxy=$https_proxy"} "$@"
exit
