"""A guest's list of its open files leads nowhere but into its mounts."""

from msgspec.structs import replace

from tests.support.specs import tiny_spec
from vclust.images.blobs import Progress
from vclust.model.request import Mount
from vclust.node.vm.saving import used_files
from vclust.vm.devices import Share


def test_no_link_is_followed_and_no_huge_file_is_read(tmp_path):
    (share := tmp_path / "share").mkdir()
    (tmp_path / "secret").write_text("x")
    (share / "program").write_text("x")
    (share / "link").symlink_to("../secret")
    (share / "up").symlink_to("..")
    with (share / "huge").open("wb") as file:
        file.truncate(1 << 40)
    spec = replace(tiny_spec("k", "i"), devices=(Share(Mount(str(share), "/d"), "virtiofs"),))
    names = ("link", "up/secret", "../secret", f"..{tmp_path}/secret", "huge", "program")
    found = used_files.present(spec, "".join(f"x/d/{name}\0" for name in names).encode())
    files = used_files.described(spec, found, Progress())
    assert [(it.path, bool(it.sha256)) for it in files] == [
        ("/d/huge", False),
        ("/d/program", True),
    ]
