"""`image build`: against buildah, and its cache, its failures and its images' names."""

import gzip
import json
import os
import signal
import struct
import subprocess

import pytest

from tests.support import apptainer, image_registry, trees
from tests.support.containers import (
    CAPABILITY,
    directory,
    entry,
    hard_link,
    layer,
    small_system,
    symlink,
    write_image,
)
from tests.support.user import eventually, processes, wrap_qemu
from vclust.images import disks

from .test_running import NAT

BUILD = "vclust image build --memory 256 --cpus 1"  # the size of tiny's warm image
APPLETS = "chmod chown ln mkdir mkfifo rm sync touch wget grep head nc ip"
COMPARED = r"""
ARG FLAVOUR=plain
FROM --platform=linux/amd64 base AS tools
RUN mkdir -p /out/deep && echo made >/out/deep/file && ln /out/deep/file /out/twin \
 && ln -s deep/file /out/link && chown 7:8 /out/deep/file && chmod 4750 /out/deep/file

FROM base AS unused
RUN exit 1

FROM base
ARG FLAVOUR
ARG COUNT=1
ENV FIRST="two words" PLACE=/srv/${FLAVOUR:-none}
ENV SECOND=$FIRST-${COUNT}
WORKDIR $PLACE
COPY --chown=app:staff . .
COPY --chmod=600 src/*.py notes.txt /lib/through/
COPY --from=tools /out /opt/out
COPY --from=0 /out/link /opt/followed
COPY --from=base /ping /opt/
ADD bundle.tgz /unpacked/
USER app
RUN ["sh", "-c", "echo $SECOND $COUNT $HOME $(id -u) $(id -G) $PWD >/tmp/said"]
USER root
RUN rm -r /old && mkfifo /tmp/pipe && cat /tmp/said >>/etc/issue
LABEL org.example.flavour=$FLAVOUR "with space"="a b"
EXPOSE 80 53/udp
VOLUME /tmp
STOPSIGNAL SIGQUIT
HEALTHCHECK --interval=1m30s --timeout=3s --retries=4 CMD test -e /tmp/said
SHELL ["/bin/sh", "-ec"]
ENTRYPOINT ["cat"]
CMD ["/tmp/said"]
ONBUILD RUN true
USER 1234:50
"""


@pytest.fixture
def builder(owner):
    """With the image `base`. Were anything pulled, it would meet a closed port of this host."""
    extras = [
        *(symlink(f"bin/{name}", "busybox") for name in APPLETS.split()),
        *map(directory, ("dev", "proc", "sys", "run", "usr/lib")),
        *map(entry, ("etc/hosts", "etc/hostname", "etc/resolv.conf", "old/file")),
        directory("tmp", mode=0o1777),
        symlink("lib", "usr/lib"),
        entry("ping", b"ping", mode=0o755, attributes={"security.capability": CAPABILITY}),
    ]
    write_image(owner.home / "base", small_system(), extras, Env=["PATH=/bin"], Cmd=["sh"])
    owner.env |= dict.fromkeys(("https_proxy", "HTTPS_PROXY"), "http://127.0.0.1:1")
    owner.sh("vclust image import base base")
    return owner


def build(user, text, options="", status=0, name="made"):
    user.write("src/Dockerfile", text)
    return user.sh(f"{BUILD} -t {name} {options} src", status, timeout=280)


def layers_of(user, name):
    place = user.json(f"vclust image show --json {name}")["directory"]
    with open(f"{place}/revision.json") as record:
        return [f"{place}/{it}" for it in json.load(record)["layers"]]


def tree_of(user, name, work):
    """Its files, as e2fsprogs reads them."""
    work.mkdir()
    raw = work / "raw"
    convert = ["qemu-img", "convert", "-O", "raw", disks.chain(layers_of(user, name)), raw]
    subprocess.run(convert, check=True)
    return trees.of_raw(raw, work)


def ran(result):
    """The instructions that were not taken from the cache."""
    headings = (line for line in result.err.splitlines() if line.startswith("["))
    return [line.split("] ", 1)[1] for line in headings if not line.endswith("(cached)")]


def test_the_tree_and_the_configuration_are_those_that_buildah_makes(builder, tmp_path):
    assert os.getuid() == 0, "only root can run buildah's steps"
    for name in ("src/a.py", "src/b.py", "src/c.pyc", "notes.txt", "logs/1", "logs/keep", "é f"):
        builder.write(f"src/{name}", name, 0o755 if name == "src/a.py" else 0o640)
    builder.write("src/.dockerignore", "**/*.pyc\nlogs/*\n!logs/keep\nDockerfile\n")
    # These are root's, as buildah would make them so, where Docker keeps an archive's owners.
    bundle = [directory("d", mode=0o710), entry("d/f", b"1"), hard_link("d/g", "d/f")]
    builder.write("src/bundle.tgz", gzip.compress(layer([*bundle, symlink("s", "/d")])))
    builder.sh("chmod 755 src src/src src/logs; ln -s /etc/passwd src/absolute")
    arguments = "--build-arg FLAVOUR=rich --build-arg COUNT=3"
    assert build(builder, COMPARED, arguments).out == "made@1\n"

    script = f"""set -e
        b="unshare --net buildah --root $PWD/store --runroot $PWD/run --storage-driver vfs"
        cp -r {builder.home}/base layout # buildah takes its path for a name, which not all are
        $b tag $($b pull -q oci:layout) base
        $b bud -q --isolation chroot --pull-never --format docker --identity-label=false \
            --ulimit nofile=1024:1024 --ulimit nproc=1024:1024 {arguments} \
            -t theirs {builder.home}/src
        $b push -q theirs docker-archive:theirs.tar; chmod 644 theirs.tar"""
    apptainer.as_root(script, tmp_path)
    (tmp_path / "source").mkdir()
    expected = trees.of_source(tmp_path / "theirs.tar", tmp_path / "source")
    found = tree_of(builder, "made", tmp_path / "built")
    for facts in (*expected.values(), *found.values()):
        facts.pop("time", None)
    assert found == expected
    assert found["/opt/ping"]["attributes"] == {"security.capability": CAPABILITY}

    builder.write("theirs.tar", (tmp_path / "theirs.tar").read_bytes())
    builder.sh("vclust image import theirs.tar theirs")
    ours, theirs = (builder.json(f"vclust image show --json {it}") for it in ("made", "theirs"))
    for config in (ours["container"], theirs["container"]):
        config["env"].sort()
    assert ours["container"] == theirs["container"]
    said = "two words-3 3 /home/app 1234 2345 50 /srv/rich\n"
    assert builder.sh("vclust run --image made").out == said


def test_only_what_has_changed_runs_and_a_failure_shows_its_line(builder):
    text = "FROM base\nCOPY data /\nRUN cat /data >/copy\nRUN echo {}\n"
    builder.write("src/data", "1\n")
    failed = build(builder, text.format("out; echo err >&2; exit 3"), "-q", status=1)
    assert (
        "src/Dockerfile:4: `RUN echo out; echo err >&2; exit 3` failed with status 3" in failed.err
    )
    assert failed.err.endswith("  out\n  err\n")
    result = build(builder, text.format("fine"))
    assert (result.out, ran(result)) == ("made@1\n", ["RUN echo fine"])

    wrap_qemu(builder)
    builder.sh("touch src/data src/unused")
    assert build(builder, "# a remark\n" + text.format("fine")).out == "made@1\n"
    assert build(builder, text.format("fine") + "CMD other\n").out == "made@2\n"
    assert build(builder, text.format("fine"), name="shop/web:1.2").out == "shop-web-1.2@1\n"
    assert (
        builder.python('import vclust; print(vclust.Images().build("made", "src"))') == "made@3\n"
    )
    assert "/.build" in builder.sh("vclust gc --all").out
    assert list(builder.home.rglob(".build/*/*")) == []
    assert build(builder, text.format("fine")).out == "made@3\n"
    refused = build(builder, "FROM base\nRUN true\nRUN --mount=type=ssh,required true\n", status=2)
    assert "src/Dockerfile:3: vclust cannot honour a required RUN" in refused.err
    assert not (builder.home / "starts").exists()


@pytest.mark.slow
def test_content_decides_and_an_equal_file_from_a_stage_is_no_change(builder):
    text = """FROM base AS first
        COPY data /
        RUN head -c1 /data >/short
        FROM base
        COPY --from=first /short /
        RUN cat /short
    """
    data = builder.write("src/data", "11")
    build(builder, text)
    before = data.stat()
    data.write_text("12")
    os.utime(data, ns=(before.st_atime_ns, before.st_mtime_ns))
    result = build(builder, text)
    assert (result.out, ran(result)) == ("made@2\n", ["COPY data /", "RUN head -c1 /data >/short"])
    builder.sh("vclust gc --all")
    assert (build(builder, text).out, ran(build(builder, text))) == ("made@2\n", [])
    assert len(ran(build(builder, text, "--no-cache"))) == 4
    assert build(builder, text, "--target first").out == "made@4\n"
    assert builder.sh("vclust run --image made -- cat /data").out == "12"


@pytest.mark.slow
def test_here_documents_and_mounts_leave_nothing_behind(builder, tmp_path):
    text = """FROM base AS files
ARG WHO=world
COPY --chmod=u+x <<EOF <<-"RAW" /kept/
hello "$WHO"
EOF
\t$WHO
\tRAW
RUN <<EOF
#!/bin/sh
sleep 1000 &
echo TOP$((1 + 1))SECRET >/key; sync; rm /key
EOF
RUN cat <<A >/kept/a && cat <<'B' >/kept/b
$WHO
A
$WHO
B
FROM scratch
COPY --from=files /bin/busybox /busybox
COPY --from=files --exclude=b /kept /
COPY --parents **/*.txt /texts/
ADD owned.tar /
SHELL ["/busybox", "sh", "-ec"]
ARG ROUND
RUN --mount=type=cache,target=/var/cache/it,uid=7 --mount=type=tmpfs,target=/var/tmp \\
    --mount=source=in/deep/x.txt,target=/x --mount=from=files,source=/kept,target=/k,rw <<EOF
echo $ROUND >>/var/cache/it/log; echo junk >/var/tmp/junk; echo junk >/k/junk
if echo 2>/dev/null >/x; then exit 9; fi
echo log: $(/busybox cat /var/cache/it/log /x /k/b; /busybox stat -c %u /var/cache/it) $HTTP_PROXY
test $ROUND != 2
EOF
RUN --network=none test "$(/busybox ip -o link | /busybox grep -c -e eth0 -e nat0)" = 0
"""
    builder.write("src/in/deep/x.txt", "x")
    builder.write("src/owned.tar", layer([entry("owned", uid=5, gid=6)]))
    options = "--build-arg HTTP_PROXY=proxy --build-arg ROUND="
    assert "log: 1 x$WHO 7 proxy\n" in build(builder, text, options + "1").err
    build(builder, text, options + "2", status=1)
    assert "log: 1 2 3 x$WHO 7 proxy\n" in build(builder, text, options + "3").err
    assert build(builder, text, "--build-arg ROUND=3").out == "made@2\n"
    texts = {"/texts", "/texts/in", "/texts/in/deep", "/texts/in/deep/x.txt"}
    found = tree_of(builder, "made", tmp_path / "built")
    assert found.keys() == {"/", "/busybox", "/EOF", "/RAW", "/a", "/owned", *texts}
    assert found["/owned"]["owner"] == (5, 6)
    assert found["/EOF"]["mode"] == 0o100744
    shown = builder.sh("vclust run --image made -- /busybox cat /EOF /RAW /a").out
    assert shown == 'hello "world"\n$WHO\nworld\n'
    assert builder.sh("grep -rl TOP2SECRET .local/share", 1).out == ""


@pytest.mark.slow
def test_builds_at_once_and_after_a_kill_give_whole_images(builder):
    text = "FROM base\nRUN echo 1 >/a\nARG NAP\nRUN --mount=type=cache,target=/c "
    builder.write("src/Dockerfile", text + "echo begun; sleep $NAP; echo 2 >/b\n")
    for number in (signal.SIGKILL, signal.SIGINT):
        process = builder.start(f"exec {BUILD} -t made --build-arg NAP=1000 src")
        assert b"  begun\n" in iter(process.stderr.readline, b"")
        assert "you have no running job" in builder.sh("vclust run -- true", 2).err
        process.send_signal(number)
        assert process.wait() in (-number, 128 + number)
        eventually(lambda: not processes("qemu-system"))
    assert [it["name"] for it in builder.json("vclust image list --json")] == ["base"]
    both = [builder.start(f"{BUILD} -t {it} --build-arg NAP=2 src") for it in ("one", "two")]
    eventually(lambda: processes("qemu-system"))
    builder.sh("vclust gc --all")
    outputs, errors = zip(*(it.communicate() for it in both), strict=True)
    assert outputs == (b"one@1\n", b"two@1\n"), b"".join(errors).decode()
    for name in ("one", "two"):
        assert builder.sh(f"vclust run --image {name} -- cat /a /b").out == "1\n2\n"


@pytest.mark.slow
def test_many_steps_are_merged_and_a_job_can_build(builder):
    steps = "".join(f"RUN echo {number} >>/log\n" for number in range(20))
    builder.write("src/Dockerfile", f"FROM base\n{steps}")
    builder.write(".config/vclust/batch.yaml", "type: slurm\n")
    builder.sh(f"vclust alloc --backend local host -- {BUILD} -t made src", timeout=280)
    assert builder.json("vclust image show --json made")["layers"] == 1
    found = builder.sh("vclust run --backend local --image made -- cat /log").out
    assert found.split() == [*map(str, range(20))]


@pytest.mark.slow
def test_errors_in_the_vm_name_their_line(builder):
    builder.write("src/file", "")
    for step, said in {
        "COPY --chown=nobody file /": "there is no user 'nobody'",
        "COPY --from=base /absent /": "there is no /absent",
        "COPY file /ping/x": "/ping is not a directory",
        'RUN ["absent"]': "cannot run absent",
    }.items():
        error = build(builder, f"FROM base\n\n{step}\n", "-q", status=1).err
        assert f"src/Dockerfile:3: `{step}` failed" in error
        assert said in error


@pytest.mark.slow
def test_a_step_reaches_a_server_through_nat(builder):
    """The host is a network namespace with no way out."""
    builder.configure("grace-period: 1\netcd-idle-time: 0.1\n")
    builder.write("host", NAT)
    builder.write("src/Dockerfile", "FROM base\nRUN wget -qO- http://web:8000/\n")
    apart = "PATH=$PATH:/usr/sbin unshare --map-current-user --keep-caps --net --mount bash -e host"
    assert "  served\n" in builder.sh(f"{apart} {BUILD} -t made src").err


@pytest.mark.slow
def test_from_pulls_once_and_again_with_pull(builder, tmp_path):
    with image_registry.running(tmp_path / "registry") as registry:
        builder.env |= dict.fromkeys(("https_proxy", "HTTPS_PROXY"), registry.proxy)
        registry.log_in(builder)
        registry.push(f"oci:{builder.home}/base", "shop/web:1")
        text = f"FROM {registry.address}/shop/web:1\nUSER app\n"
        assert build(builder, text, "--pull").out == "made@1\n"
        assert build(builder, text, "--pull").out == "made@1\n"
        write_image(tmp_path / "new", small_system(), OnBuild=["RUN echo triggered"])
        registry.push(f"oci:{tmp_path}/new", "shop/web:1")
        assert build(builder, text).out == "made@1\n"
        assert "  triggered\n" in build(builder, text, "--pull").err
    assert len(builder.json("vclust image list --json")) == 3


@pytest.mark.slow
def test_a_disks_other_partitions_are_mounted_as_its_fstab_says(builder):
    script = r"""PATH=$PATH:/usr/sbin; set -e
        mkdir -p root/{bin,etc,usr,boot} boot/efi; cp "$(command -v busybox)" root/bin
        for name in sh grep cat true; do ln -s busybox root/bin/$name; done
        printf '%s\n' 'LABEL=EFI /boot/efi vfat umask=0077' 'PARTUUID=0a0b0c0d-01 /boot ext4' \
            '# /dev/vda1 /usr ext4' 'LABEL=absent /data ext4 nofail' >root/etc/fstab
        truncate -s 100M disk; truncate -s 40M efi; busybox mkdosfs -n EFI efi
        mke2fs -qF -t ext4 -d boot -E offset=$((1 << 20)) disk 16M
        dd status=none conv=notrunc if=efi of=disk bs=1M seek=17
        mke2fs -qF -t ext4 -d root -E offset=$((57 << 20)) disk 32M
        vclust image import disk parts"""
    places = ((1, 16), (17, 40), (57, 32))  # MiB
    table = b"".join(struct.pack("<4xB3xII", 0x83, at << 11, size << 11) for at, size in places)
    builder.write("disk", struct.pack("<440xI2x64sH", 0x0A0B0C0D, table, 0xAA55))
    builder.sh(script)
    build(builder, "FROM parts\nRUN echo 1 >/boot/kernel; echo 2 >/boot/efi/loader\n")
    text = """FROM made AS cloud
        RUN grep vda /proc/mounts
        FROM base
        COPY --from=cloud /boot /b
        RUN echo $(cat /b/kernel /b/efi/loader)
    """
    said = build(builder, text, name="other").err
    for expected in ("vda3 / ext4", "vda1 /boot ext4", "vda2 /boot/efi vfat", "  1 2\n"):
        assert expected in said


@pytest.mark.slow
@pytest.mark.parametrize("status", [0, 1])
def test_a_step_whose_writes_meet_a_full_disk_fails_the_build_with_that_cause(builder, status):
    """There is room again when the step ends, and nothing has told its programs of the loss."""
    step = "echo fill; sleep 5; cat /bin/busybox >/copy; sync; echo free; sleep 5"
    builder.write("big/Dockerfile", f"FROM base\nRUN {step}; exit {status}\n")
    builder.write(
        "outer.sh",
        f"""mount -t tmpfs -o size=400M,mode=700 small small
        export VCLUST_LOCAL_DIR=~/small VCLUST_JSON_ERRORS=1
        {BUILD} -t big big 2>&1 | while read -r line; do
            case $line in
            *RUN*) ;;
            *fill) cat /dev/zero >small/filler 2>/dev/null ;;
            *free) rm small/filler ;;
            esac
            printf '%s\\n' "$line"
        done""",
    )
    inside = "unshare --map-current-user --keep-caps --mount --pid --fork --mount-proc"
    said = builder.sh(f"mkdir small; {inside} sh outer.sh").out
    assert "vm0 gets I/O errors, as its host has no space left" in said
    assert json.loads(said.splitlines()[-1])["cause"] == "no-space"
    assert "big" not in builder.sh("vclust image list").out
