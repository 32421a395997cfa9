#!/bin/sh
# Process 1 of the lab's login node. /opt, /home and /etc are the lab's own, and shared by its nodes.
# Arguments: the installed vclust, a cache that holds the tiny image, and any unpacked packages.
set -eu
umask 022
exec 3<"$1" 4<"$2" 5<"$(dirname "$0")"
for place in ${3:+bin sbin lib share}; do
    (cd "$3" && mount -t overlay -o "lowerdir=usr/$place:/usr/$place" packages "/usr/$place")
done
[ -z "${3:-}" ] || exec 6<"$3"
for place in /opt /home /run; do mount -t tmpfs -o mode=755 lab $place; done
mount -t tmpfs tmp /tmp
mkdir -p /opt/lab/disks
mount --bind "$DISKS" /opt/lab/disks
install -d -m 1777 /opt/lab/disks/login
mount --bind /opt/lab/disks/login /var/tmp
if [ -n "${3:-}" ]; then
    mkdir -p /opt/lab/var/upper /opt/lab/var/work
    [ ! -d /proc/self/fd/6/var/lib ] || cp -R /proc/self/fd/6/var/lib/. /opt/lab/var/upper
    mount -t overlay -o lowerdir=/var/lib,upperdir=/opt/lab/var/upper,workdir=/opt/lab/var/work \
        var /var/lib
fi
mkdir -p /opt/lab/etc/upper /opt/lab/etc/work /opt/lab/munge /opt/lab/log /opt/lab/tls /opt/lab/pids \
    /run/munge
mount -t overlay -o lowerdir=/etc,upperdir=/opt/lab/etc/upper,workdir=/opt/lab/etc/work etc /etc
mount --bind /opt/lab/munge /run/munge
rm -rf /etc/vclust /etc/slurm /etc/sudoers.d/*
mkdir -p /etc/slurm/plugstack.conf.d
echo 'include /etc/slurm/plugstack.conf.d/*.conf' >/etc/slurm/plugstack.conf
cp /proc/self/fd/5/node.sh /opt/lab/
mkdir -p /opt/lab/bin/upper /opt/lab/bin/work
mount -t overlay -o lowerdir=/usr/local/bin,upperdir=/opt/lab/bin/upper,workdir=/opt/lab/bin/work \
    bin /usr/local/bin
rm -f /usr/local/bin/vclust
cat >/usr/local/bin/on <<'END'
#!/bin/sh
# on NODE COMMAND...: what ssh to a node is at a site, for the lab's root.
pid=$(cat "/opt/lab/pids/${1:?give a node and a command}") && shift &&
    exec nsenter --target "$pid" --mount --net --pid --uts --ipc "$@"
END
chmod +x /usr/local/bin/on

cp -R --preserve=timestamps /proc/self/fd/3/. /opt/vclust
sed -i '1s|^#!.*|#!/opt/vclust/bin/python|' /opt/vclust/bin/vclust* /opt/vclust/bin/pytest
ln -sf /opt/vclust/bin/pytest /usr/local/bin/
chmod -R go=u,go-w /opt/vclust

for user in alice:61001 bob:61002; do
    name=${user%:*} uid=${user#*:}
    echo "$name:*:$uid:$uid::/home/$name:/bin/bash" >>/etc/passwd
    echo "$name:x:$uid:" >>/etc/group
    install -d -m 700 "/home/$name" "/home/$name/.cache"
    cp -R --preserve=timestamps,mode /proc/self/fd/4/. "/home/$name/.cache"
    echo "PS1='\\u@\\h:\\w\\\$ '" >"/home/$name/.bashrc"
    chown -R "$name:" "/home/$name"
done
mkdir /home/root
exec 3<&- 4<&- 5<&- 6<&-

hostname login
ip link set lo up
ip link add lan type bridge
ip address add 10.77.0.1/16 dev lan
ip link set lan address 02:00:00:00:00:01 up
printf '127.0.0.1 localhost\n10.77.0.1 login etcd\n' >/etc/hosts

(umask 077 && head -c 128 /dev/urandom >/opt/lab/munge.key)
munged --force --key-file /opt/lab/munge.key --log-file /opt/lab/log/munge \
    --pid-file /run/munged.pid --seed-file /opt/lab/munge.seed </dev/null >&2

cd /opt/lab/tls
key='-newkey ec -pkeyopt ec_paramgen_curve:prime256v1 -nodes -days 30'
# shellcheck disable=SC2086
{
    openssl req -x509 $key -subj /CN=ca -keyout ca.key -out ca.pem
    openssl req -x509 $key -subj /CN=etcd -keyout etcd.key -out etcd.pem -CA ca.pem -CAkey ca.key \
        -addext basicConstraints=CA:FALSE -addext subjectAltName=DNS:etcd,IP:10.77.0.1
} 2>/dev/null
cd /
echo ready
# A shell that waits reaps the orphans that pass to process 1. The lab ends with its stdin.
cat >/dev/null
