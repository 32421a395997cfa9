"""Full VMs as the services of a Compose file."""

import pytest

from tests.support.containers import busybox_system, write_image

COMPOSE = """
services:
  head:
    x-vclust: {template: debian}
    healthcheck: {test: systemctl is-active ssh, interval: 2s, timeout: 1m, retries: 100}
    volumes: ["home:/srv/home"]
    secrets: [key]
    networks: {inner: {ipv4_address: 172.20.0.9}, outer: }
    mem_limit: 512m
  worker:
    image: box
    command: sh -c 'nc head 22 </dev/null | grep -o ^SSH >/home/greeting; sleep 9999'
    volumes: ["home:/home"]
    depends_on: {head: {condition: service_healthy}}
    networks: [inner]
networks: {inner: {ipam: {config: [{subnet: 172.20.0.0/24}]}}, outer: }
volumes: {home: }
secrets: {key: {environment: KEY}}
"""


@pytest.mark.slow
@pytest.mark.timeout(1800)
def test_a_full_vm_has_names_networks_secrets_and_serves_a_volume(owner):
    write_image(owner.home / "box", busybox_system(), Env=["PATH=/bin"])
    owner.write("compose.yaml", COMPOSE)
    owner.sh("vclust image import ./box box && KEY=hush vclust alloc -d -f .", timeout=1200)
    script = (
        "hostname; cat /run/secrets/key; echo; getent hosts worker; ip -br -4 address show eth0"
    )
    script += "; until [ -s /srv/home/greeting ]; do sleep 1; done; cat /srv/home/greeting"
    found = owner.sh(f"vclust run -w head -- sh -c '{script}'").out.split()
    assert (found[:3], found[-2:]) == (["head", "hush", "172.20.0.2"], ["172.20.0.9/24", "SSH"])
    job = owner.json("vclust ps --json")[0]["id"]
    owner.sh("vclust cancel", timeout=400)
    assert owner.job(job)["state"] == "cancelled"
    reader = "{image: box, command: cat /v/greeting, volumes: ['home:/v']}"
    owner.write("compose.yaml", f"services: {{a: {reader}}}\nvolumes: {{home: }}")
    assert owner.sh("vclust alloc -f . --exit-code-from a").out == "a | SSH\n"
