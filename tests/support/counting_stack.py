"""A stack that counts into its output and into a volume, which its two services share."""

import re
import subprocess
from base64 import b64encode

from .containers import busybox_system, write_image

# `count` ends once /stop is there, and on TERM it takes 3 s to write its last line.
_COMPOSE = """
x-base: &base {image: box, mem_limit: 256m, volumes: ["data:/data"]}
services:
  store: {<<: *base, command: sleep 99999}
  count:
    <<: *base
    command:
      - sh
      - -c
      - |
        trap 'sleep 3; echo last >>/data/numbers; echo bye; exit' TERM
        until [ -e /stop ]; do echo $$((n += 1)); echo $$n >>/data/numbers; sleep .2; done
    depends_on: [store]
    stop_grace_period: 15s
volumes: {data: }
"""


def install(lab, directory):
    """Give the lab's user the image, and stack.yaml. `directory` is a place on this machine."""
    layout = write_image(directory / "box", busybox_system(), Env=["PATH=/bin"])
    archive = subprocess.check_output(["tar", "-C", layout.path, "-c", "."])
    lab.sh(
        "base64 -d >box.tar && vclust image import box.tar box", feed=b64encode(archive).decode()
    )
    lab.sh("cat >stack.yaml", feed=_COMPOSE)
    lab.sh("echo 'services: {count: {scale: 0}}' >reader.yaml")


def numbers(text):
    return [int(found) for found in re.findall(r"^(?:count \| )?([0-9]+)$", text, re.MULTILINE)]


def take_volume(lab):
    """What is in the volume, which is then deleted."""
    text = lab.out(
        "vclust alloc -f stack.yaml -f reader.yaml -- vclust run -w store -- cat /data/numbers"
    )
    lab.sh("vclust volume delete alice_data && vclust image delete box")
    return text
