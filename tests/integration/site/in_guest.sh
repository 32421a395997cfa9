# Runs in a guest with cgroup v2, two memory nodes and two threads a core. It makes a root file
# system from the host's /usr, sets a site up in it, and prints what its jobs see.
set -eu
mkdir -p /r && mount -t tmpfs -o mode=755 root /r && cd /r
mkdir -p usr run/opt/vclust tmp proc sys dev home/alice
for name in bin sbin lib lib64; do ln -s usr/$name $name; done
cp -a /shared/etc etc
cp /etc/hosts etc
chmod 1777 tmp
chown 61001 home/alice
# Again, with caching: Python would take minutes to start without it.
for share in /shared-usr:usr /shared-vclust:run/opt/vclust; do
    tag=$(awk -v path="${share%:*}" '$2 == path { print $1 }' /proc/mounts)
    umount "${share%:*}"
    mount -t 9p -o ro,trans=virtio,version=9p2000.L,msize=512000,cache=loose,access=any "$tag" "${share#*:}"
done
for name in proc sys dev; do mount -o rbind /$name $name; done

cat >run/site.sh <<'END'
set -eu
export PATH=/run/opt/vclust/bin:/usr/sbin:/usr/bin
etcd --data-dir /run/etcd --listen-client-urls http://127.0.0.1:2379 \
    --advertise-client-urls http://127.0.0.1:2379 >/run/etcd.log 2>&1 &
vclust admin init --etcd-servers 127.0.0.1 --etcd-auth-type none >&2

# As systemd lays it out: a slice with the site's limit, two sessions, and the user's own tree.
cd /sys/fs/cgroup
mkdir -p user.slice/session.scope user.slice/capped.scope user.slice/manager/app
for parent in . user.slice user.slice/manager; do
    echo '+cpu +memory +pids' >$parent/cgroup.subtree_control
done
echo 900M >user.slice/memory.max
echo '350000 100000' >user.slice/capped.scope/cpu.max
echo 280M >user.slice/manager/memory.max
chown alice user.slice/manager user.slice/manager/app
cd /home/alice

as_alice() {
    HOME=$PWD sh -c 'echo $$ >/sys/fs/cgroup/user.slice/$0/cgroup.procs
        exec setpriv --reuid=alice --regid=alice --clear-groups "$@"' "$@"
}
cat >show <<'SHOW'
cd "/sys/fs/cgroup$(cut -d: -f3 /proc/self/cgroup)"
echo "$1 parent=${PWD%/*}"
for file in cpuset.cpus cpuset.mems memory.max; do echo "$1 $file=$(cat $file)"; done
SHOW
cat >first <<'FIRST'
sh show first
vclust run -- sh -c 'echo "cpus=$(taskset -cp $$ | cut -d" " -f6)"
    echo "memory=$(head -1 /proc/self/numa_maps | cut -d" " -f2)"'
sh -c 'echo 1000 >/proc/self/oom_score_adj; exec tail /dev/zero' 2>/dev/null
echo "first greedy=$?"
echo '[ $1 -gt 0 ] && setsid env -i sh ./hop $(($1 - 1)) &' >hop
sh hop 9999
FIRST
as_alice session.scope vclust alloc --exclusive --mem-per-cpu 16M host:2 -- sh first
as_alice session.scope vclust alloc --core-set 1 --mem-per-cpu 100M host -- sh show second
for place in capped.scope manager/app; do
    as_alice $place vclust alloc host -- sh show $place 2>/dev/null | grep parent=
done
echo "left cgroups=$(find /sys/fs/cgroup -name 'vclust-*' | wc -l)"
echo "left processes=$(find /proc -maxdepth 1 -user alice | wc -l)"
kill $!
END
exec chroot /r /bin/sh /run/site.sh
