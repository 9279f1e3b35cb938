import os

import pytest

from firesteel.build.cores import usable_cores

V1 = "5:memory:/other\n4:cpu,cpuacct:/docker/abc\n0::/"


def v1(folder, quota):
    return {f"cpu,cpuacct/{folder}cpu.cfs_quota_us": quota, f"cpu,cpuacct/{folder}cpu.cfs_period_us": "100000"}


@pytest.mark.parametrize(
    ("membership", "files", "expected"),
    [
        (None, {}, 64),
        ("0::/", {"cpu.max": "max 100000"}, 64),
        ("0::/", {"cpu.max": "200000 100000"}, 2),
        ("0::/", {"cpu.max": "10000 100000"}, 1),
        ("0::/", {"cpu.max": "250000 100000"}, 3),
        ("0::/", {"cpu.max": "9000000 100000"}, 64),
        ("0::/pod/a:b", {"pod/cpu.max": "400000 100000", "pod/a:b/cpu.max": "800000 100000"}, 4),
        ("0::/pod/a", {"pod/b/cpu.max": "100000 100000"}, 64),
        (V1, v1("", "-1"), 64),
        (V1, v1("", "200000"), 2),
        (V1, v1("", "-1") | v1("docker/abc/", "300000"), 3),
    ],
)
def test_the_tightest_limit_counts(membership, files, expected, tmp_path, monkeypatch):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(64)))
    files = {f"sys/fs/cgroup/{name}": text for name, text in files.items()}
    for name, text in (files | ({"proc/self/cgroup": membership} if membership else {})).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text + "\n")
    assert usable_cores(tmp_path) == expected
