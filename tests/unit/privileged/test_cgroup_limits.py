"""Which of a v2 cgroup's files hold a limit, in the forms that kernels write them."""

import pytest

from vclust.privileged.cgroups import _limits_of


@pytest.mark.parametrize(
    ("name", "text", "is_limit"),
    [
        ("memory.max", "max", False),
        ("memory.high", "943718400", True),
        ("memory.swap.max", "0", True),
        ("memory.current", "4096", False),
        ("cpu.max", "max 100000", False),
        ("cpu.max", "350000 100000", True),
        ("cpu.weight", "100", False),
        ("cpu.weight", "20", True),
        ("io.weight", "default 100", False),
        ("io.max", "", False),
        ("io.max", "8:0 rbps=max wbps=1048576 riops=max wiops=max", True),
        ("rdma.max", "mlx5_0 hca_handle=max hca_object=max", False),
        ("rdma.max", "mlx5_0 hca_handle=max hca_object=max\nmlx5_1 hca_handle=2", True),
        ("hugetlb.2MB.max", "9223372036854771712", False),
    ],
)
def test_a_limit_is_told_from_none(tmp_path, name, text, is_limit):
    (tmp_path / name).write_text(f"{text}\n")
    (tmp_path / "a-users-cgroup.max").mkdir()
    assert list(_limits_of(tmp_path)) == [(name, text)] * is_limit
