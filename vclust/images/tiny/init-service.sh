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
    cat >/run/systemd/system/vclust-agent.service <<END
[Unit]
Description=vclust's guest agent
DefaultDependencies=no
IgnoreOnIsolate=yes
Conflicts=shutdown.target
Before=shutdown.target
After=local-fs.target
[Service]
ExecStart=/bin/sh $runtime/start agent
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
