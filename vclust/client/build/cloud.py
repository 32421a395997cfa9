"""The steps that vclust adds for a cloud image, in place of what its first boot would do.

A build never boots the image, so it leaves no identity in it, and cloud-init has yet to run.
"""

from ...guest.building.orders import Process
from .steps import Run, Stage, Step

_GROW = """
read -r device _ kind _ <<END
$(grep '^/dev/vda[0-9]* / ' /proc/mounts)
END
growpart /dev/vda "${device#/dev/vda}" >/dev/null 2>&1 || [ "$device" = /dev/vda ] || exit 0
case $kind in
xfs) xfs_growfs / ;;
btrfs) btrfs filesystem resize max / ;;
*) resize2fs "$device" ;;
esac >/dev/null 2>&1 || echo "cannot grow its file system"
"""
# The build's kernel has no policy, so new files have no label.
_LABEL = """
[ -f /etc/selinux/config ] && . /etc/selinux/config && [ "$SELINUX" != disabled ] || exit 0
contexts=/etc/selinux/$SELINUXTYPE/contexts/files/file_contexts
[ -f "$contexts" ] || exit 0
set -- $(awk '/^.dev.vda/ && $3 != "vfat" { print $2 }' /proc/mounts)
setfiles -e /proc -e /sys -e /dev -e /run "$contexts" "$@"
"""


def begin(stage: Stage, place: str) -> None:
    if stage.steps and not (isinstance(stage.base, Stage) and _has_steps(stage.base)):
        stage.steps.insert(0, _step(place, "growing its root to fill the disk", _GROW))


def finish(stage: Stage, place: str) -> None:
    if _has_steps(stage):
        stage.steps.append(_step(place, "labelling its files, if it has SELinux", _LABEL))


def _has_steps(stage: Stage) -> bool:
    return bool(stage.steps) or (isinstance(stage.base, Stage) and _has_steps(stage.base))


def _step(place: str, text: str, script: str) -> Step:
    return Step(place, text, Run(Process(("/bin/sh", "-c", script))))
