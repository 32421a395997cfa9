"""`image pull` and `docker://`, from a real registry."""

import os
import re

import pytest

from tests.support import image_registry
from tests.support.containers import Layout, entry, layer, small_system, write_image
from tests.support.terminal import Terminal


@pytest.fixture
def registry(owner, tmp_path):
    with image_registry.running(tmp_path / "registry") as found:
        owner.env |= dict.fromkeys(("https_proxy", "HTTPS_PROXY"), found.proxy)  # no way out
        owner.env |= dict.fromkeys(("no_proxy", "NO_PROXY"), "")
        found.push(f"oci:{owner.home}/app", "library/app:1.0", "--format=v2s2")
        yield found


def test_a_pull_takes_stored_credentials_follows_redirects_and_retries(owner, registry, tmp_path):
    reference = f"{registry.address}/library/app:1.0"
    assert f"skopeo login {registry.address}" in owner.sh(f"vclust image pull {reference}", 2).err
    registry.log_in(owner)
    registry.blobs.failures, registry.blobs.seen[:] = 1, []
    assert owner.sh(f"vclust image pull {reference}").out == "app-1.0@1\n"
    assert len(registry.blobs.seen) >= 4
    assert [it for it in registry.blobs.seen if "Authorization" in it] == []
    owner.sh("vclust alloc app-1.0 -- vclust save vm0")
    assert owner.sh(f"vclust image pull docker://{reference}").out == "app-1.0@1\n"
    owner.sh("vclust image delete app-1.0@2")
    assert "its tag" in owner.sh(f"vclust image pull {reference}.1", 2).err

    write_image(tmp_path / "new", small_system(), [entry("version", b"2\n")])
    registry.push(f"oci:{tmp_path}/new", "library/app:1.0")
    run = f"vclust run --image docker://{reference} -- cat /version"
    assert owner.sh(run).out == "1\n"
    assert owner.sh(f"vclust image pull {reference} && {run}").out == "app-1.0@3\n2\n"

    write_image(tmp_path / "arm", small_system(), architecture="arm64")
    registry.push(f"oci:{tmp_path}/arm", "arm")
    assert "linux/arm64" in owner.sh(f"vclust image pull {registry.address}/arm", 2).err
    for blob in registry.storage.rglob("data"):
        if blob.stat().st_size > 100_000:
            blob.write_bytes(blob.read_bytes()[:-1] + b"?")
    assert "igest" in owner.sh(f"vclust image pull {reference} damaged", 2).err
    assert [it["name"] for it in owner.json("vclust image list --json")] == ["app-1.0"]
    assert list(owner.home.rglob(".staging/*")) == []


def test_a_slow_pull_shows_how_much_of_this_platforms_image_has_come(owner, registry, tmp_path):
    layout = Layout(tmp_path / "large")
    sizes = {"arm64": 2, "amd64": 6}
    layers = {name: [layer([entry("f", os.urandom(size << 20))])] for name, size in sizes.items()}
    layout.tag(layout.index(**{it: layout.manifest(layers[it], it) for it in sizes}))
    registry.push(f"oci:{layout.path}", "large", "--all")
    registry.log_in(owner)
    registry.blobs.flows.clear()
    with Terminal(owner, f"exec vclust image pull {registry.address}/large") as terminal:
        terminal.expect("] 1 MiB of 6 MiB, ")
        registry.blobs.flows.set()
        terminal.expect("large@1\r\n")
        assert (terminal.status(), terminal.screen()) == (0, ["large@1", ""])
    held = r"pulling large: \[#-{11}\] 1 MiB of 6 MiB, [\d.]+ [KM]iB/s, \d+:\d\d left"
    assert any(re.fullmatch(held, frame) for frame in terminal.frames()), terminal.frames()


def test_a_short_name_means_docker_hub_through_the_proxy_or_a_mirror(owner, registry):
    assert "cannot pull docker://docker.io/library/app:1.0" in (
        owner.sh("vclust run --image docker://app:1.0", 2).err
    )
    assert set(registry.blobs.tunnels) == {"registry-1.docker.io:443"}
    registry.mirror_docker_hub(owner)
    runs = [owner.start("vclust run --image docker://app:1.0") for _ in range(2)]
    assert [run.communicate()[0] for run in runs] == [b"entry and $cmd\n"] * 2
    assert owner.json("vclust image show --json app-1.0")["revision"] == 1


@pytest.mark.slow
def test_a_compose_file_pulls_one_image_and_builds_on_it_with_its_settings(owner, registry):
    registry.log_in(owner)
    reference = f"{registry.address}/library/app:1.0"
    recipe = f"FROM {reference}\nENTRYPOINT []\nCMD sleep 1; >/tmp/up; sleep 99\n"
    owner.write("db/Dockerfile", recipe + "HEALTHCHECK --interval=1s --retries=99 CMD ls /tmp/up\n")
    app = f"{{image: '{reference}', depends_on: {{db: {{condition: service_healthy}}}}}}"
    owner.write("compose.yaml", f"name: shop\nservices: {{db: {{build: db}}, app: {app}}}")
    for _ in range(2):
        assert owner.sh("vclust alloc -f . --exit-code-from app").out == "app | entry and $cmd\n"
    images = owner.json("vclust image list --json")
    assert {it["name"]: it["revision"] for it in images}["shop-db"] == 1
