"""Each kind of fault once. `run` raises if a job is lost, doubled, damaged or half-published."""

from tests.faults.run import run


def test_a_cluster_loses_nothing(s3, tmp_path):
    assert run(tmp_path, seed=7)["jobs succeeded"] >= 3


def test_embedded_mode_loses_nothing(tmp_path):
    assert run(tmp_path, seed=7, embedded=True)["jobs succeeded"] >= 3
