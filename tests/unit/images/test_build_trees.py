import os
import struct
import subprocess
from pathlib import PurePath

import pytest
from hypothesis import given, strategies as st

from vclust.config.settings import Settings
from vclust.images.tiny import build_tree
from vclust.images.tiny.build_tree import BZIMAGE, BuildTree, parse_config, parse_module_list
from vclust.images.tiny.kernel import obtain_kernel
from vclust.images.tiny.symbols import find_symbols
from vclust.model.errors import UsageError
from vclust.model.report import Reporter

OPTIONS = """
    X86_64 SERIAL_8250_CONSOLE BLK_DEV_INITRD BINFMT_ELF BINFMT_SCRIPT DEVTMPFS PROC_FS SYSFS
    MULTIUSER FUTEX INET VIRTIO_PCI VIRTIO_CONSOLE VIRTIO_BLK EXT4_FS MODULES
"""
NET, CARD = "drivers/net/virtio_net", "drivers/net/ethernet/intel/e1000"


def bzimage(build):
    image = bytearray(1024)
    image[0x1F1], image[0x202:0x206] = 1, b"HdrS"
    struct.pack_into("<H", image, 0x20E, 0x100)
    struct.pack_into("64s", image, 0x300, b"6.1-x (me@here) #%d SMP" % build)
    return bytes(image)


def vmlinux(build):
    return b"\x7fELF Linux version 6.1-x (me@here) (gcc) #%d SMP\n" % build


class Tree(Reporter):
    def __init__(self, home):
        self.path, self.notices, self._clock = home / "linux", [], 0
        self._settings = Settings(*(home / name for name in "lscjivp"), site_images=())
        self.configure()
        self.write("vmlinux", vmlinux(1))
        self.write(BZIMAGE, bzimage(1))
        self.write("modules.order", f"{NET}.o\n{CARD}.o\n".encode())
        for name in (NET, CARD):
            self.build_module(name)

    def notice(self, text):
        self.notices.append(text)

    def write(self, name, content):
        (path := self.path / name).parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content)
        self._clock += 1
        os.utime(path, (self._clock, self._clock))

    def configure(self, **changes):
        options = dict.fromkeys(OPTIONS.split(), "y") | {"VIRTIO_NET": "m"} | changes
        self.write(".config", "".join(f"CONFIG_{k}={v}\n" for k, v in options.items()).encode())

    def build_module(self, name, code=b"first", release=b"6.1-x"):
        self.write(f"{name}.o", b"")
        self.write(f"{name}.ko", b"\0depends=\0vermagic=%s SMP\0%s" % (release, code))

    def obtain(self):
        return obtain_kernel(self._settings, str(self.path), "busybox", self)

    def modules(self):
        return [it.stem for it in BuildTree(self.path).modules_for_tiny(self)]


@pytest.fixture
def tree(tmp_path):
    return Tree(tmp_path)


def test_a_rebuilt_kernel_or_module_is_noticed_and_nothing_else(tree):
    first = tree.obtain()
    assert [it.name for it in first.drivers] == ["virtio_net.ko"]
    tree.write("kernel/fork.o", b"")
    assert tree.obtain() == first
    tree.build_module(CARD, b"other")
    assert b"other" in tree.obtain().modules.read_bytes()  # though it drives hardware
    tree.write(BZIMAGE, bzimage(2))
    assert tree.obtain().path.read_bytes() == bzimage(2)


def test_a_bzimage_is_booted_unless_vmlinux_is_of_a_later_build(tree):
    tree.write("vmlinux", vmlinux(1))  # as `cp -r` may leave them
    assert BuildTree(tree.path).image == tree.path / BZIMAGE
    tree.write("vmlinux", vmlinux(2))
    with pytest.raises(UsageError, match="make bzImage"):
        BuildTree(tree.path)
    tree.configure(PVH="y")
    assert BuildTree(tree.path).image == tree.path / "vmlinux"


def test_modules_that_the_last_build_has_not_made_are_left_out(tree):
    tree.build_module("fs/ext4/ext4")
    tree.write("modules.builtin", b"kernel/fs/ext4/ext4.ko\n")
    tree.write("debian/lib/modules/installed.ko", b"")
    assert tree.modules() == ["virtio_net", "e1000"]
    (tree.path / "modules.order").unlink()
    assert tree.modules() == ["e1000", "virtio_net"]
    tree.configure(MODULES="n", VIRTIO_NET="y")
    assert tree.obtain().drivers == tree.modules() == []


@pytest.mark.parametrize(
    ("removed", "changes", "cause"),
    [
        ([".config"], {}, "not a kernel's build tree"),
        (["vmlinux", BZIMAGE], {}, "has not been built"),
        ([f"{NET}.ko"], {}, "virtio_net has not been built .* `make modules`"),
        ([], {"X86_64": "n"}, "needs CONFIG_X86_64=y"),
        ([], {"INET": "m", "VIRTIO_PCI": "n"}, "needs CONFIG_INET=y, CONFIG_VIRTIO_PCI=y"),
    ],
)
def test_a_tree_that_cannot_boot_is_refused(tree, removed, changes, cause):
    tree.configure(**changes)
    for name in removed:
        (tree.path / name).unlink()
    with pytest.raises(UsageError, match=cause):
        tree.obtain()


def test_options_count_only_once_they_have_been_built(tree):
    tree.write("include/config/auto.conf", b"CONFIG_X86_64=y\n")
    with pytest.raises(UsageError, match="needs CONFIG_SERIAL_8250_CONSOLE=y"):
        tree.obtain()


def test_modules_that_the_guest_could_not_load_are_told_of(tree):
    tree.configure(EXT4_FS="n")
    tree.build_module(CARD, release=b"6.0")
    with pytest.raises(UsageError, match=r"built for Linux 6\.0, and the kernel is 6\.1-x"):
        tree.obtain()
    assert "modprobe will find no modules, as the kernel lacks CONFIG_EXT4_FS" in tree.notices


@pytest.mark.parametrize("is_signed", [False, True])
def test_a_module_loses_its_debug_information_unless_it_is_signed(tree, tmp_path, is_signed):
    module = tree.path / f"{CARD}.ko"
    subprocess.run(["gcc", "-g", "-c", "-xc", "-o", module, "-"], input=b"int i;", check=True)
    if is_signed:
        module.write_bytes(module.read_bytes() + build_tree._SIGNATURE)
    BuildTree(tree.path).install([module], "6.1-x", tmp_path / "installed")
    assert (b".debug_info" in (tmp_path / f"installed/kernel/{CARD}.ko").read_bytes()) == is_signed


def test_symbols_are_found_from_a_tree_its_bzimage_or_a_vmlinux_that_has_them(tree):
    tree.write("copy", vmlinux(1) + b"\0.symtab\0")
    tree.write("stripped", vmlinux(1))
    found = [find_symbols(tree.path / it) for it in ("", BZIMAGE, "copy", "stripped", "none")]
    assert found == [tree.path / "vmlinux"] * 2 + [tree.path / "copy", None, None]


@given(st.dictionaries(st.from_regex(r"[A-Z0-9_]+", fullmatch=True), st.sampled_from('ymn"0')))
def test_a_config_gives_the_options_that_are_on(options):
    forms = {"n": "# CONFIG_{} is not set", '"': 'CONFIG_{}="y CONFIG_X=y"'}
    lines = (forms.get(v, "CONFIG_{}={}").format(k, v) for k, v in options.items())
    assert parse_config("\n".join(lines)) == {k: v for k, v in options.items() if v in "ym"}


@given(st.lists(st.sampled_from(["a", "b-c", "/", "..", ".", ".o", ".ko", "\n", "\0", " "])))
def test_no_list_of_modules_leads_out_of_the_tree(pieces):
    found = parse_module_list("".join(pieces) + "\nfs/old.ko\nfs/new.o\n")
    assert found[-2:] == ["fs/old.ko", "fs/new.ko"]
    assert not any(it.startswith("/") or ".." in PurePath(it).parts or "\0" in it for it in found)
