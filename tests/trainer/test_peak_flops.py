import time

import pytest
import torch

from orchestrator.trainer import cost_model

CPU = torch.device("cpu")


@pytest.fixture(autouse=True)
def clear_measurements(monkeypatch):
    monkeypatch.setattr(cost_model, "_best_rates", {})


def measure_peak_under_load(monkeypatch):
    """Measure with a clock that runs 100 times as fast, which simulates a process that gets 1% of a core."""
    real_clock = time.perf_counter
    with monkeypatch.context() as patch:
        patch.setattr(time, "perf_counter", lambda: 100 * real_clock())
        return cost_model.get_peak_flops(CPU, bf16=False)


def test_load_during_the_first_measurement_does_not_lower_later_peaks(monkeypatch):
    loaded_peak = measure_peak_under_load(monkeypatch)
    assert cost_model.get_peak_flops(CPU, bf16=False) > 10 * loaded_peak


def test_load_during_a_later_measurement_does_not_lower_the_peak(monkeypatch):
    peak = cost_model.get_peak_flops(CPU, bf16=False)
    assert measure_peak_under_load(monkeypatch) == peak


def test_threads_that_compete_for_cores_do_not_lower_the_peak():
    single_thread_peak = cost_model.get_peak_flops(CPU, bf16=False)
    torch.set_num_threads(16)
    try:
        assert cost_model.get_peak_flops(CPU, bf16=False) >= 16 * single_thread_peak
        assert torch.get_num_threads() == 16
    finally:
        torch.set_num_threads(1)


@pytest.mark.parametrize(
    ("name", "tflops"),
    [("NVIDIA H100 PCIe", 756), ("NVIDIA H100 80GB HBM3", 989), ("NVIDIA A100-SXM4-80GB", 312), ("RTX A1000", 7)],
)
def test_only_an_exact_model_name_selects_a_data_sheet(name, tflops, monkeypatch):
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda device: name)
    monkeypatch.setattr(cost_model, "_update_best_rate", lambda *args, **kwargs: 7e12)
    assert cost_model.get_peak_flops(torch.device("cuda"), bf16=True) == tflops * 1e12
