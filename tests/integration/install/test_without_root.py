"""`doctor --fix`, for an ordinary user in a Debian root that has only Python."""

import json
import shutil
from pathlib import Path

import pytest

from tests.support import bare_debian, image_registry
from tests.support.bare_debian import INSTALL
from tests.support.containers import small_system, write_image

pytestmark = [pytest.mark.slow, pytest.mark.timeout(1800)]

TEMPLATES = """
virtiofs: {inherits: tiny, mount-points: {data: {path: /var/tmp/data, type: virtio-fs}}}
"""
FIRST_VMS = """
    mkdir -p /var/tmp/data; echo shared >/var/tmp/data/in
    vclust run --new tiny --mount /var/tmp/data:/m -- cp /m/in /m/out; cat /var/tmp/data/out
    vclust run --new virtiofs -- sh -c 'grep -q " virtiofs " /proc/mounts && cat /var/tmp/data/in'
"""
DNF = (
    "--include=dnf,dnf-plugins-core,rpm,createrepo-c,gnupg,etcd-server",
    '--customize-hook=cd "$1/etc" && rm debian_version && mkdir -p yum.repos.d && '
    'printf "[test]\\nbaseurl=file:///var/tmp/repository\\n" >yum.repos.d/test.repo',
)


@pytest.fixture
def home(tmp_path):
    """With the wheel in it, and a name that shells, apt and the loader all could misread."""
    (path := tmp_path / "o'dd: $h%41#,é").mkdir()
    bare_debian.build_wheel(path)
    (path / ".config/vclust").mkdir(parents=True)
    (path / ".config/vclust/config.yaml").write_text("nat: false\nboot-timeout: 240\n")
    (path / ".config/vclust/templates.yaml").write_text(TEMPLATES)
    yield path
    shutil.rmtree(path)


def findings(path):
    return {(it["check"], it["status"]): it for it in reversed(json.loads(path.read_text()))}


@pytest.mark.parametrize(("release", "other"), [("bookworm", "trixie"), ("trixie", "bookworm")])
def test_a_newcomer_gets_from_the_wheel_to_vms(home, tmp_path, release, other):
    write_image(tmp_path / "app", small_system())
    with image_registry.running(tmp_path / "registry") as registry:
        registry.push(f"oci:{tmp_path}/app", "app")
        (home / ".docker").mkdir()
        (home / ".docker/config.json").write_text(registry.credentials)
        script = f"""{INSTALL}
            if vclust doctor --json >before.json; then exit 1; fi
            vclust doctor --fix --json >after.json
            python -c 'import vclust; print(vclust.doctor(fix=True)[0].detail)'
            {FIRST_VMS}
            vclust run --image docker://{registry.address}/app -- echo container
            vclust image export app app.tar
            vclust run --new host -- sh -c 'env | grep -c -e ^LD_ -e programs/' || :
            echo /tmp/* /var/tmp/*"""
        said = bare_debian.run(bare_debian.obtain(release), home, script).splitlines()
    assert said[:-1] == ["no program is missing", "shared", "shared", "container", "0"]
    assert said[-1] == f"/tmp/vclust-{home.stat().st_uid} /var/tmp/data /var/tmp/venv"
    before, after = findings(home / "before.json"), findings(home / "after.json")
    for check in (("qemu", "failure"), ("etcd", "failure"), ("programs", "warning")):
        assert "vclust doctor --fix" in before[check]["fix"]
    assert {("fetch", "ok"), ("programs", "ok")} <= after.keys()
    assert ("fetch", "warning") not in after
    # A host with another system, as a compute node may have, or this one after an upgrade.
    said = bare_debian.run(bare_debian.obtain(other), home, INSTALL + FIRST_VMS)
    assert said == "shared\nshared\n"


def test_bootstrap_needs_no_sudo(tmp_path):
    bare_debian.copy_checkout(tmp_path / "home/vclust")
    said = bare_debian.run(
        bare_debian.obtain("bookworm"), tmp_path / "home", "vclust/bootstrap demo"
    )
    assert said.count("1 packets received") == 2
    shutil.rmtree(tmp_path / "home")


def test_dnf_fetches_from_a_repository_like_rhels_and_only_what_is_signed(home):
    """With Debian's dnf, and Debian's programs. No host of the RHEL family is tested."""
    shutil.copy(Path(bare_debian.__file__).with_name("rpm_repository.sh"), home)
    script = f"""{INSTALL}
        mkdir /var/tmp/home; mv .config ./*.sh /var/tmp/home; results=$PWD; HOME=/var/tmp/home; cd
        sh rpm_repository.sh >&2
        vclust doctor --fix --json >"$results/unsigned.json" || :
        rpmsign -D '__gpg /usr/bin/gpg' -D '_gpg_name packager' \
            --addsign /var/tmp/repository/*/*.rpm >&2
        createrepo_c --quiet /var/tmp/repository
        vclust doctor --fix --json >"$results/strange.json" || :
        rpmkeys --import key.asc
        vclust doctor --fix --json >"$results/signed.json"
        {FIRST_VMS}"""
    assert bare_debian.run(bare_debian.obtain("bookworm", *DNF), home, script) == "shared\nshared\n"
    for name in ("unsigned.json", "strange.json"):
        assert "is not signed with a key" in findings(home / name)["fetch", "failure"]["detail"]
    signed = findings(home / "signed.json")
    assert signed["fetch", "ok"]["detail"].startswith("QEMU, qemu-img, busybox, virtiofsd: ")
    assert "in none of this host's repositories" in signed["fetch", "warning"]["detail"]
