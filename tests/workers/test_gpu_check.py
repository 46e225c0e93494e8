"""A worker asks torch for a GPU before it serves the gpu queue."""

from weighbridge_workers.gpu_check import servable_queues

OLD_DRIVER = """
import warnings
warnings.warn("the driver is\\n too old")
raise SystemExit(1)
"""


def test_a_worker_with_no_gpu_keeps_the_cpu_queue_and_logs_why(tmp_path, monkeypatch, caplog):
    (tmp_path / "torch.py").write_text(OLD_DRIVER)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    assert servable_queues(["cpu", "gpu"]) == ["cpu"]
    assert "torch finds no GPU here; the driver is too old; it needs" in caplog.text
