"""vclust as users install it: outside the checkout, with nothing but what it declares."""

import subprocess
import sys

from tests.support.bare_debian import copy_checkout

JOB = """set -e
    python -c 'import vclust; print(open(vclust.__path__[0] + "/py.typed").name)'
    vclust alloc tiny:2 -- vclust run -w vm0 -- ping -c1 vm1"""


def run(*argv, **options):
    subprocess.run(argv, check=True, umask=0o022, stdout=subprocess.DEVNULL, **options)


def test_a_wheel_and_a_git_url_each_install_a_vclust_that_runs_its_main_job(vms):
    source, home = vms.root.parent / "source", vms.root.parent / "installed"
    copy_checkout(source)
    identity = ["-c", "user.name=test", "-c", "user.email=test@localhost"]
    for arguments in (["init", "-q"], ["add", "."], [*identity, "commit", "-qm", "Test"]):
        run("git", *arguments, cwd=source)
    pip = [sys.executable, "-m", "pip", "-qq"]
    run(*pip, "wheel", "--no-deps", "--wheel-dir", vms.root.parent, source)
    run(sys.executable, "-m", "venv", "--without-pip", home)
    pip += ["--python", home / "bin/python"]
    vms.configure("grace-period: 1\n")  # which takes the schemas that it ships
    for package in (next(vms.root.parent.glob("*.whl")), f"git+file://{source}"):
        run(*pip, "install", "--no-compile", "--use-pep517", package)
        said = vms.sh(JOB, env={"PATH": f"{home}/bin:/usr/bin:/bin"})
        assert said.out.startswith(f"{home}/lib/")
        vms.stop_etcd()
        run(*pip, "uninstall", "--yes", "vclust-hpc")
        assert not (home / "bin/vclust").exists()
