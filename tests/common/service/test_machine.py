import pytest

from tokenway_common.service import machine

SERVICE = "system.slice/tokenway.service"


@pytest.fixture
def cgroups(tmp_path, monkeypatch):
    """Writes a tree of cgroups on a machine of 16 cores, and returns the arguments that find it."""
    monkeypatch.setattr(machine, "allowed_cores", lambda: list(range(16)))

    def write(membership, files):
        for name, content in ({"membership": membership} | files).items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(f"{content}\n")
        return {"cgroup": tmp_path, "membership": tmp_path / "membership"}

    return write


def test_limits_on_a_nested_cgroup_and_on_its_parent_are_found(cgroups):
    files = {
        f"{SERVICE}/cpu.max": "350000 100000",
        f"{SERVICE}/memory.max": "max",
        "system.slice/cpu.max": "max 100000",
        "system.slice/memory.max": 5000,
        "user.slice/memory.max": 1,
    }
    tree = cgroups(f"0::/{SERVICE}", files)
    assert machine.core_count(**tree) == 3
    assert machine.memory_limit(**tree) == 5000


def test_limits_are_found_in_version_1(cgroups):
    files = {
        "cpu/cpu.cfs_quota_us": -1,
        "cpu/cpu.cfs_period_us": 100000,
        f"cpu/{SERVICE}/cpu.cfs_quota_us": 200000,
        f"cpu/{SERVICE}/cpu.cfs_period_us": 100000,
        "memory/other/memory.limit_in_bytes": 7000,
    }
    tree = cgroups(f"4:cpu,cpuacct:/{SERVICE}\n3:memory:/other\n1:name=systemd:/", files)
    assert machine.core_count(**tree) == 2
    assert machine.memory_limit(**tree) == 7000


def test_a_container_that_has_its_cgroup_as_the_root(cgroups):
    tree = cgroups("0::/docker/abc", {"cpu.max": "5 100", "memory.max": 9000})
    assert machine.core_count(**tree) == 1
    assert machine.memory_limit(**tree) == 9000


@pytest.mark.parametrize(("kibibytes", "expected"), [(100, 7000), (2, 2048)])
def test_available_memory_counts_cached_files_as_free(cgroups, tmp_path, kibibytes, expected):
    files = {
        f"{SERVICE}/memory.max": 10000,
        f"{SERVICE}/memory.current": 8000,
        f"{SERVICE}/memory.stat": "anon 3000\ninactive_file 4000\nactive_file 1000",
        "meminfo": f"MemTotal:  999 kB\nMemAvailable:   {kibibytes} kB",
    }
    tree = cgroups(f"0::/{SERVICE}", files)
    assert machine.available_memory(**tree, meminfo=tmp_path / "meminfo") == expected
