"""Compose files and separate networks, across hosts."""

import pytest

from tests.support import debian_stack
from tests.support.containers import busybox_system, entry, write_image

SPLIT = """
x-base: &base {image: box, mem_limit: 256m, command: sleep 999}
services:
  db: {<<: *base, networks: {back: {aliases: [store]}}, volumes: ["data:/data"]}
  web: {<<: *base, networks: [front], command: httpd -f -h /www, ports: ["8080:80"]}
  app:
    <<: *base
    networks: {back: , front: {ipv4_address: 172.20.0.9}}
    volumes: ["data:/data"]
networks: {back: , front: {ipam: {config: [{subnet: 172.20.0.0/24}]}}}
volumes: {data: }
"""
FETCH = (
    "/opt/vclust/bin/python -c 'import urllib.request as u; "
    'print(u.build_opener(u.ProxyHandler({})).open("http://localhost:8080").read().decode())\''
)
CHECKS = f"""
{FETCH}
vclust run -w app -- sh -ec 'ping -c1 -W20 store >&-; ping -c1 -W20 web >&-; echo shared >/data/x'
vclust run -w db -- cat /data/x
vclust run -w web -- sh -c 'ping -qc1 -W20 app | grep -om1 172.20.0.9; grep -c db /etc/hosts
    /.vclust/bin/ip address add 10.200.9.9/16 dev eth0; ping -c1 -W2 10.200.0.1 >&- || echo apart'
"""


@pytest.mark.parametrize(
    "either", ["plain", pytest.param("site", marks=pytest.mark.slow)], indirect=True
)
def test_networks_stay_apart_and_a_volume_is_shared_across_hosts(either):
    lab = either
    write_image(lab.home / "box", busybox_system(), [entry("www/index.html", b"page")])
    lab.write("split.yaml", SPLIT)
    lab.write("checks", CHECKS)
    lab.sh("vclust image import ./box box")
    found = lab.out("vclust alloc -N2 -J split -f split.yaml -- sh -e checks")
    assert found.split() == ["page", "shared", "172.20.0.9", "0", "apart"]
    db, _, app = lab.job("split")["vms"]
    assert db["host"] != app["host"]
    lab.sh("vclust image delete box && vclust volume delete alice_data")


@pytest.mark.slow
def test_templates_have_networks_of_their_own(plain):
    text = "a: {image: tiny, networks: [x]}\nb: {image: tiny, networks: [default, x]}"
    plain.write(".config/vclust/templates.yaml", text)
    job = plain.out("vclust alloc -d -N3 a,b,tiny")
    assert [vm["addresses"] for vm in plain.job(job)["vms"]] == [
        {"x": "10.201.0.1"},
        {"default": "10.200.0.2", "x": "10.201.0.2"},
        {"default": "10.200.0.3"},
    ]
    plain.sh("vclust run -w a,tiny -- ping -c1 -W20 vm1")
    plain.sh(
        "vclust run -w tiny -- sh -c 'ip route add default dev eth0; ping -c1 -W2 10.201.0.1'", 1
    )
    plain.sh(f"vclust cancel {job}; rm .config/vclust/templates.yaml")


@pytest.mark.slow
@pytest.mark.timeout(1800)
def test_a_proxy_an_application_and_postgresql_keep_their_data(plain):
    plain.sh("mkdir -p shop/{proxy,app,db}")
    for name, text in debian_stack.FILES.items():
        plain.write(f"shop/{name}", text)
    plain.write("fetch", FETCH)
    (plain.home / "packages.tar").write_bytes(debian_stack.packages().read_bytes())
    plain.sh("vclust image import packages.tar packages && rm packages.tar")

    def job(arguments, script):
        process = plain.start(f"vclust alloc -N2 -J shop {arguments} -- sh -ec '{script}'")
        out, err = process.communicate(timeout=900)
        assert process.returncode == 0, err
        return out.splitlines()

    assert job("-f shop/compose.yaml", "sh fetch; sh fetch") == ["visit 1", "visit 2"]
    assert len({vm["host"] for vm in plain.job("shop")["vms"]}) == 2
    assert "database system is shut down" in plain.out("vclust service logs -J shop db")
    assert job("-f shop/compose.yaml", "sh fetch; vclust ckpt ck >&2") == ["visit 3"]
    assert job("-r ck", "sh fetch") == ["visit 4"]
    assert plain.out("vclust service logs -J shop db").count("ready to accept connections") == 1
    assert job("-f shop/compose.yaml", "sh fetch") == ["visit 5"]
    plain.sh("rm -r shop ck; vclust volume delete shop_data")
    plain.sh("for it in packages shop-{proxy,app,db}; do vclust image delete $it; done")
