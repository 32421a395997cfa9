import base64
import email
import re

import jsonschema
import pytest
import yaml
from hypothesis import given, strategies as st

from tests.support.work import lines_run
from vclust.config import templates
from vclust.config.document import load_schema
from vclust.config.settings import Settings
from vclust.config.template_file import parse_templates
from vclust.images.repository import Content, Images
from vclust.model.errors import UsageError
from vclust.model.request import Request
from vclust.model.stack.project import Attachment, Network, Project, StackService
from vclust.system import codec
from vclust.system.package import shipped
from vclust.vm.boot import seed
from vclust.vm.boot.user_data import normalised
from vclust.vm.devices import Drive, NatCard
from vclust.vm.spec import VmSpec
from vclust.vm.templates.catalogue import Catalogue


@pytest.fixture
def load(tmp_path, monkeypatch):
    monkeypatch.setattr(templates, "SITE_DIR", tmp_path / "site")
    monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path))
    monkeypatch.setenv("HOME", str(tmp_path))
    settings = Settings(*(tmp_path / name for name in "lscjivp"), site_images=())
    with Images(settings).own.staging() as staged:
        (staged / "layer").touch()
        Images(settings).own.publish(staged, "debian", "", Content(1, ("layer",)))

    def load(own, site=""):
        for directory, text in (("vclust", own), ("site", site)):
            (tmp_path / directory).mkdir(exist_ok=True)
            (tmp_path / directory / "templates.yaml").write_bytes(text.encode())
        return Catalogue(settings)

    return load


def spec(catalogue, name, **options):
    return catalogue.specs(catalogue.size(Request(name, **options)))[name]


def test_the_sample_passes_the_schema_and_works_from_windows(load):
    text = shipped("etc/templates.yaml").read_text()
    jsonschema.validate(yaml.safe_load(text), load_schema("templates"))
    found = spec(load("\ufeff" + text.replace("\n", "\r\n")), "storage")
    assert yaml.safe_load(found.user_data.content) == {"packages": ["build-essential"]}
    assert re.fullmatch(r"/scratch/\w+/disk-3.raw", found.for_rank(3, "/job").all(Drive)[0].path)
    assert (found.warm, found.mounts[0].guest) == (False, "/mnt/home")
    assert codec.decode(codec.encode(found), VmSpec) == found


def test_a_configuration_home_that_is_no_directory_holds_no_templates(tmp_path, monkeypatch):
    monkeypatch.setattr(templates, "SITE_DIR", tmp_path / "site")
    monkeypatch.setenv("XDG_CONFIG_HOME", "/dev/null")
    assert templates.Templates(tmp_path, list).names() == ["host", "hostfs", "tiny"]


def test_a_directory_of_templates_that_cannot_be_read_is_a_fault_of_the_configuration(
    load, tmp_path
):
    load("")
    (tmp_path / "site/templates.d").symlink_to("templates.d")
    with pytest.raises(UsageError, match=r"cannot read .*/site/templates\.d: Too many levels"):
        load("")


def test_each_value_says_where_it_came_from(load):
    site = "base: {image: debian, cpus: 2, memory: 2G, description: theirs, placeholder: true}\n"
    site += "node: {inherits: base, nat: no}"
    own = "base: {image: tiny}\nnode:\n  inherits: node\n  cpus: 4\n  memory:\n"
    values = load(own, site).templates.resolve("node")
    places = {key: (it.value, "/".join(it.place.split("/")[-2:])) for key, it in values.items()}
    assert places == {
        "image": ("debian", "site/templates.yaml:1"),
        "nat": ("no", "site/templates.yaml:2"),
        "inherits": ("node", "vclust/templates.yaml:3"),
        "cpus": ("4", "vclust/templates.yaml:4"),
    }


def test_the_command_line_wins_over_a_templates_size(load):
    catalogue = load("big: {inherits: tiny, cpus: 4, memory: 2G}")

    def sizes(**options):
        request = catalogue.size(Request("big,debian", stated=tuple(options), **options))
        return [(request.cpus_of(it), request.memory(it)) for it in request.templates()]

    assert sizes() == [(4, 2048), (1, 1024)]
    assert sizes(cpus=1) == [(1, 2048), (1, 1024)]
    assert sizes(memory_per_cpu=200) == [(4, 800), (1, 200)]


@pytest.mark.parametrize(
    ("keys", "cause"),
    [
        ("inherits: u", "cycle: t -> u -> t"),
        ("inherits: t", "cycle: t -> t"),
        ("inherits: debain", "t: inherits: there is no template 'debain'. Did you mean 'debian'"),
        ("cpus: 2", "has no `image`"),
        ("image: /shared/disk", "t: image: '/shared/disk' is not the name of an image"),
        ("image: debian, remote-display: rdp", ":1: t: remote-display: 'rdp' is unknown"),
        ("image: debian, pci-devices: [x]", "t: pci-devices: vclust has no such key"),
        ("image: debian, persistent-drives: [{/d: {backup: x}}]", "no key 'backup'"),
        ("image: debian, disk-model: floppy", "disk-model: 'floppy' is unknown"),
        ("image: debian, resource-set: ib", "t: resource-set:"),
        ("image: debian, emulator-cores: 1", "t: emulator-cores:"),
        ("image: debian, warm: yes, persistent-drives: [/d]", "t: warm:"),
        ("image: debian, kernel: '%{env:UNSET}'", "t: kernel: it uses the variable 'UNSET'"),
        ("image: debian, user-data: nothing", "t: user-data: cannot read"),
        ("image: debian, mount-points: {a: /proc}", "t: mount-points: cannot mount over"),
        ("inherits: tiny, user-data: {a: b}", "t: user-data: tiny cannot"),
        ("image: debian, image: tiny", "'image' is set twice"),
        ("inherits: tiny, nat: On", "t: nat: tiny cannot"),
        ("inherits: tiny, memory: 1M", "t: memory:"),
    ],
)
def test_what_cannot_be_honoured_is_refused_by_name_and_only_at_use(load, keys, cause):
    catalogue = load(
        f"t: {{{keys}}}\nu: {{inherits: t}}\nok: {{image: debian, resource-set: default}}"
    )
    assert spec(catalogue, "ok").boot.layers
    with pytest.raises(UsageError, match=re.escape(cause)):
        spec(catalogue, "t")


def test_aliases_work_and_cannot_blow_a_file_up():
    found = parse_templates("f", b"a: &a {cpus: 2, warm: yes}\nb: {<<: *a, cpus: 3}")
    assert {key: it.value for key, it in found["b"].values.items()} == {
        "cpus": "3",
        "warm": "yes",
    }
    bomb = "a: {custom-args: &0 [x]}\n" + "".join(
        f"t{n}: {{custom-args: &{n + 1} [{f'*{n},' * 99}]}}\n" for n in range(9)
    )
    with pytest.raises(UsageError, match="past the limit"):
        parse_templates("f", bomb.encode())


keys = st.sampled_from([*load_schema("templates")["$defs"]["template"]["properties"], "path", "/"])
words = st.sampled_from(
    ["t", "debian", "tiny", "yes", "2", "/", "%{x}", "%{vm_rank}", "", "a\n", "\0"]
)
values = st.recursive(
    st.none() | words,
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(keys, inner, max_size=2),
    max_leaves=4,
)


@given(st.sampled_from(["debian", "tiny"]), st.dictionaries(keys, values, max_size=2))
def test_any_template_gives_a_spec_or_a_clear_error(load, image, more):
    try:
        found = spec(load(yaml.safe_dump({"t": {"image": image} | more})), "t")
    except UsageError:
        return
    assert hash(found) == hash(codec.decode(codec.encode(found), VmSpec))


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("header", ["", "#cloud-config\r\n", "\r\n#cloud-config \r\n"])
def test_user_data_reaches_cloud_init_as_it_can_read_it(encoding, header):
    data = normalised(f"{header}runcmd:\r\n- é\r\n".encode(encoding), "f").encode("latin-1")
    *_, last = email.message_from_bytes(seed.merged_user_data(data)).get_payload()
    text = base64.b64decode(last.get_payload()).decode()
    assert (text.splitlines()[0], yaml.safe_load(text)) == ("#cloud-config", {"runcmd": ["é"]})


def test_user_data_that_cloud_init_would_skip_is_refused():
    for data, cause in ((b"#cloud-config\na: [", "not valid YAML"), (b"echo hello", "neither")):
        with pytest.raises(UsageError, match=cause):
            normalised(data, "f")


@pytest.mark.parametrize("root", ["tiny", "t0", "missing"])
def test_a_long_line_of_inheritance_costs_the_same_for_each_template(load, root):
    def cost(count):
        parents = [*(f"t{n}" for n in range(1, count)), root]
        catalogue = load("".join(f"t{n}: {{inherits: {it}}}\n" for n, it in enumerate(parents)))
        found = []
        lines = lines_run(lambda: found.extend(catalogue.problems(f"t{n}") for n in range(count)))
        assert [bool(problems) for problems in found] == [root != "tiny"] * count
        return lines / count

    assert cost(200) < 1.5 * cost(20)


def test_a_service_has_its_limits_as_its_size_and_no_nat_on_internal_networks_alone(load):
    back, front = Attachment("back"), Attachment("front")
    services = (
        StackService("db", image="debian", cpus=2, memory=700, networks=(back,)),
        StackService("app", image="debian", networks=(back, front)),
    )
    stack = Project("p", services, (Network("back", is_internal=True), Network("front")))
    catalogue = load("")
    request = catalogue.size(Request("db,app", memory_per_cpu=300, stack=stack))
    sizes = [(request.cpus_of(it), request.memory(it)) for it in request.catalogue]
    assert sizes == [(2, 700), (1, 300)]
    assert [it.all(NatCard)[0].wanted for it in catalogue.specs(request).values()] == ["", "passt"]


@pytest.mark.parametrize("no", ["No", "NO", "off", "n", "False", "0", "'no'"])
def test_sizes_and_switches_may_be_written_as_people_do(load, no):
    catalogue = load(f"t:\n  image: debian\n  memory: 2 GB\n  nat: {no}\n  warm: Y\n")
    assert catalogue.size(Request("t")).templates()[0].memory == 2048
    found = spec(catalogue, "t")
    assert (found.all(NatCard)[0].wanted, found.warm) == ("", True)


def test_paths_in_a_linked_file_start_beside_the_file_itself(load, tmp_path):
    for directory in ("checkout", "vclust/templates.d"):
        (tmp_path / directory).mkdir(parents=True)
        (tmp_path / directory / "data.yaml.in").write_text(f"hostname: {directory}\n")
    (tmp_path / "checkout/t.yaml").write_text("t: {image: debian, user-data: data.yaml.in}")
    (tmp_path / "vclust/templates.d/t.yaml").symlink_to("../../checkout/t.yaml")
    assert yaml.safe_load(spec(load(""), "t").user_data.content) == {"hostname": "checkout"}


def test_placeholders_in_an_image_are_replaced(load, monkeypatch):
    catalogue = load("t: {image: 'user:%{env:DISTRIBUTION}'}")
    with pytest.raises(UsageError, match="t: image: it uses the variable 'DISTRIBUTION'"):
        spec(catalogue, "t")
    monkeypatch.setenv("DISTRIBUTION", "debian")
    assert spec(catalogue, "t").boot == spec(catalogue, "debian").boot
    with pytest.raises(UsageError, match="Put quotes around"):
        load("t:\n  image: %{env:DISTRIBUTION}")


def test_user_data_of_the_request_replaces_that_of_each_vm_with_cloud_init(load, tmp_path):
    (path := tmp_path / "data").write_text("hostname: given\n")
    catalogue = load("t: {image: debian, user-data: {hostname: own}}")
    specs = catalogue.specs(catalogue.size(Request("t,debian,tiny", user_data=str(path))))
    for name in ("t", "debian"):
        assert yaml.safe_load(specs[name].user_data.content) == {"hostname": "given"}
    with pytest.raises(UsageError, match="--user-data needs a VM with cloud-init"):
        spec(catalogue, "tiny", user_data=str(path))
    with pytest.raises(UsageError, match=r"^--user-data: cannot read"):
        spec(catalogue, "t", user_data=f"{path}.none")


def test_the_image_of_the_request_replaces_a_templates(load):
    catalogue = load("t: {inherits: tiny, cpus: 2}")
    assert spec(catalogue, "t", image="debian").boot == spec(catalogue, "debian").boot
