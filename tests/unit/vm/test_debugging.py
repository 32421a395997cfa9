"""--append, --gdb and --on-panic, from the request to the kernel's command line."""

import re
from types import SimpleNamespace
from unittest.mock import patch

import pytest
from hypothesis import given, strategies as st
from msgspec.structs import replace

from tests.support.specs import tiny_spec
from vclust.api.requests import request_of
from vclust.client.vm.debugging import Inspector
from vclust.model.errors import UsageError
from vclust.model.report import Reporter
from vclust.model.request import MAX_APPEND, PANIC_ACTIONS
from vclust.system import codec
from vclust.vm.debugging import Debugging
from vclust.vm.qemu.command_line import command_line
from vclust.vm.spec import QemuChoices

from .test_templates import load

__all__ = ["load"]

QEMU = SimpleNamespace(path="qemu", accelerator="tcg", machine="q35", can_sandbox=False)
WORDS = st.lists(st.sampled_from(["a", "b=1", "panic=5", "softlockup_panic=1", "--"]), max_size=6)


def kernel_line(spec):
    spec = replace(spec, devices=())
    argv = command_line(QEMU, spec, "", [])
    return argv[argv.index("-append") + 1]


def spec_of(catalogue, definition, **options):
    request = catalogue.size(request_of(definition, None, options))
    request.templates()
    return catalogue.specs(request)[definition]


@given(WORDS, st.sampled_from(["", *PANIC_ACTIONS]), st.booleans())
def test_the_kernel_gets_the_settings_and_init_keeps_its_arguments(words, on_panic, gdb):
    usual = ["console=ttyS0", *words]
    end = [*usual, "--"].index("--")
    found = Debugging(on_panic, "mine", gdb).kernel_arguments(" ".join(usual)).split()
    kernels = found[: found.index("mine")]
    assert found[len(kernels) + 1 :] == usual[end:]
    assert ("nokaslr" in kernels) == gdb
    panics = {it for it in (kernels if on_panic else usual[:end]) if it.startswith("panic=")}
    if on_panic:
        assert panics == {"panic=0" if on_panic == "pause" else "panic=-1"}
    others = [it for it in kernels if it not in {*panics, "nokaslr"}]
    assert others == [it for it in usual[:end] if not it.startswith("panic=")]


def test_tiny_keeps_its_warm_image_unless_its_kernel_is_to_stay_down():
    usual = tiny_spec("k", "i")
    lines = {it: kernel_line(replace(usual, debugging=Debugging(it))) for it in PANIC_ACTIONS}
    assert lines["fail"] == lines["reboot"] == kernel_line(usual) != lines["pause"]


def test_the_options_win_over_a_templates_arguments():
    choices = QemuChoices(custom_args=("-append", "panic=9 x=1"))
    spec = replace(tiny_spec("k", "i"), qemu=choices, debugging=Debugging("pause", "x=2"))
    assert kernel_line(spec).endswith(" panic=0 x=1 x=2")


def test_the_longest_line_fits_the_kernel_and_the_usual_settings_are_not_stored():
    spec = replace(tiny_spec("k", "i"), debugging=Debugging("fail", "x" * MAX_APPEND, True))
    assert len(kernel_line(spec)) < 2048
    assert codec.encode(Debugging()) == b"{}"


def test_a_disk_boots_a_templates_build_tree_if_that_can_find_it(load, tmp_path):
    catalogue = load("t: {image: debian, kernel: ../linux}")
    (image := tmp_path / "linux/arch/x86/boot/bzImage").parent.mkdir(parents=True)
    image.touch()
    config = "CONFIG_X86_64=y\nCONFIG_SERIAL_8250_CONSOLE=y\nCONFIG_VIRTIO_PCI=y\n"
    (tmp_path / "linux/.config").write_text(config + "CONFIG_VIRTIO_BLK=m\n")
    with pytest.raises(UsageError, match="needs CONFIG_VIRTIO_BLK=y"):
        spec_of(catalogue, "t")
    (tmp_path / "linux/.config").write_text(config + "CONFIG_VIRTIO_BLK=y\n")
    spec = spec_of(catalogue, "t", append=["a b", "c"], gdb=True, on_panic="reboot")
    assert image.samefile(spec.boot.kernel)
    assert spec.debugging == Debugging("reboot", "a b c", True)


@pytest.mark.parametrize(
    ("definition", "options", "cause"),
    [
        ("host", {"append": "a"}, "--append needs a VM"),
        ("host", {"gdb": True}, "--gdb needs a VM"),
        ("host", {"on_panic": "fail"}, "--on-panic needs a VM"),
        ("debian", {"append": "a"}, "its disk's boot loader"),
        ("tiny", {"on_panic": "halt"}, "one of fail, reboot, pause, not 'halt'"),
        ("tiny", {"on_panic": "pause", "append": ["a", "panic=1"]}, "sets the kernel's `panic=`"),
        ("tiny", {"append": "a\nb"}, "one line"),
        ("tiny", {"append": "a" * (MAX_APPEND + 1)}, "past the limit"),
        ("tiny", {"append": [1]}, "wrong type"),
    ],
)
def test_what_cannot_apply_is_refused(load, definition, options, cause):
    with pytest.raises(UsageError, match=re.escape(cause)):
        spec_of(load(""), definition, **options)


@given(st.text("a \t\r\n\0\x07\x1b\x7f\x9b\u202e"))
def test_the_monitors_output_has_nothing_that_a_terminal_obeys(text):
    with patch.object(Inspector, "_ask_showing", return_value=[f"a\x1b[2J\r\n{text}"]):
        shown = Inspector(None, None, Reporter()).monitor(0, "info x")
    assert shown.startswith("a\\x1b[2J\n") and re.sub("[\n\t]", "", shown).isprintable()
