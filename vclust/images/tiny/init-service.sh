#!/bin/sh
# Starts the agent in a guest that has an init of its own. cloud-init runs this at each boot.
runtime=/run/vclust/runtime
if [ "${1:-}" = agent ]; then
    modprobe virtio_console 2>/dev/null
    until port=$(grep -slx vclust.agent /sys/class/virtio-ports/*/name); do sleep 0.1; done
    port=${port%/name} own=$runtime/.vclust
    PYTHONHOME=$own PYTHONPATH=$own/python exec $own/lib/loader \
        --library-path $own/lib $own/bin/python -BPS -X utf8 \
        -c 'from vclust.guest.agent import main; main()' vm "/dev/${port##*/}"
fi

mkdir /run/vclust/started 2>/dev/null || exit 0
if [ -d /run/systemd/system ]; then
    # Under SELinux, commands get the domain of a login. They inherit it from the agent, since
    # RHEL's policy lets systemd enter that domain, but not a service. sshd can read etc_t.
    context=unconfined_u:unconfined_r:unconfined_t:s0-s0:c0.c1023
    { printf %s $context >/sys/fs/selinux/context && chcon -t etc_t /run/vclust; } 2>/dev/null ||
        context=
    cat >/run/systemd/system/vclust-agent.service <<END
[Unit]
Description=vclust's guest agent
DefaultDependencies=no
IgnoreOnIsolate=yes
Conflicts=shutdown.target
Before=shutdown.target
After=local-fs.target
# Else needrestart would restart it, and so end all commands, once one of them has an old library.
RefuseManualStop=yes
[Service]
ExecStart=/bin/sh $runtime/start agent
${context:+SELinuxContext=$context}
Restart=always
KillMode=mixed
OOMPolicy=continue
OOMScoreAdjust=-1000
TasksMax=infinity
LimitNOFILE=65536
END
    systemctl start --no-block vclust-agent.service
else
    setsid sh $runtime/start agent </dev/null >/dev/console 2>&1 &
fi

# The user's data finds the VM with its name, its network and its mounts.
tries=1500
while [ ! -e /run/vclust/configured ] && [ $((tries -= 1)) -gt 0 ]; do sleep 0.2; done
