"""`image build` from a cloud image, whose result must boot as one."""

import pytest

from tests.support import debian_image

pytestmark = [pytest.mark.slow, pytest.mark.timeout(2400)]
RECIPE = """FROM debian
RUN useradd --create-home built && test ! -s /etc/machine-id && ! ls /etc/ssh/ssh_host_*
COPY <<EOF /etc/systemd/system/built.service
[Service]
ExecStart=/bin/touch /run/built
[Install]
WantedBy=multi-user.target
EOF
RUN systemctl enable built && df --output=size -BG / >/size
"""
INSPECTION = """FROM made
RUN set -x; test ! -s /etc/machine-id && test ! -e /var/lib/cloud/instance && ! id {user} \\
 && ! grep -rl vclust /etc && test ! -e /.vclust && test "$(cat /etc/hostname)" = localhost
"""


def test_a_recipe_gives_a_cloud_image_that_has_never_booted(owner):
    owner.write("src/Dockerfile", RECIPE)
    owner.write("src/Inspection", INSPECTION.format(user=owner.account.uid))
    owner.sh("vclust image resize debian 6G")
    for _ in range(2):
        assert owner.sh("vclust image build -t made src", timeout=600).out == "made@1\n"
    facts = owner.json("vclust image show --json made")
    assert (facts["kind"], facts["size"]) == ("disk", 6 << 30)
    owner.sh("vclust image build -t inspected -f src/Inspection src", timeout=600)
    check = "systemctl start built; ls /run/built /var/lib/cloud/instance/boot-finished /home/built"
    run = f"vclust run --new made -- sh -ec '{check}; tail -1 /size'"
    assert owner.sh(run, timeout=1200).out.split()[-1] == "6G"


def test_new_files_get_their_labels_for_selinux(owner):
    owner.sh(f"vclust image import {debian_image.obtain('rhel-like')} confined")
    owner.write("src/Dockerfile", "FROM confined\nRUN echo 1 >/etc/new\n")
    owner.write("src/Inspection", "FROM made\nRUN ls -Z /etc/new\n")
    owner.sh("vclust image build -t made src", timeout=1200)
    said = owner.sh("vclust image build -t inspected -f src/Inspection src", timeout=1200).err
    assert ":etc_t:" in said
