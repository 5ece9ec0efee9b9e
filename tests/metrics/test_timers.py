import json
import logging

import pytest

from hydratron.metrics import jsonl
from hydratron.metrics.devices import find_gpu
from hydratron.metrics.summary import time_keys
from hydratron.metrics.timers import PHASES, Interval, Timers


class ManualClock:
    now, waits = 0.0, 0

    def mark(self):
        return self.now

    def wait(self, mark):
        self.waits += 1

    def between(self, start, end):
        assert self.waits, "a mark was read before the device was waited for"
        return end - start


@pytest.fixture
def clock():
    return ManualClock()


@pytest.mark.parametrize(
    ("level", "expected"),
    [("minimal", {}), ("phases", {"eval": 6}), ("detailed", {"eval": 6, "eval/data": 4})],
)
def test_nesting_as_context_manager_and_decorator(level, expected, clock):
    timers = Timers(level, clock)

    @timers.phase("eval")
    def evaluate():
        clock.now += 1
        with timers.phase("data"):
            assert timers.current == "eval/data"
            clock.now += 2

    evaluate(), evaluate()
    assert clock.waits == 0
    assert timers.collect() == Interval(6, expected, {}, [])
    assert timers.collect() == Interval(0, {}, {}, [])


def test_gaps_between_calls_are_shared_out_between_intervals(clock):
    timers = Timers("minimal", clock)

    @timers.gaps("wait")
    def step():
        clock.now += 10

    for pause in 1, 2:
        step()
        clock.now += pause
    assert timers.collect().gaps == {"wait": 3}
    clock.now += 4
    step()
    assert timers.collect().gaps == {"wait": 4}


def test_an_exception_closes_megatrons_timers_too(clock):
    timers = Timers("detailed", clock)
    with pytest.raises(KeyError), timers.phase("eval"):
        timers("forward-compute", log_level=2).start(barrier=True)
        clock.now += 1
        raise KeyError
    with timers.phase("data"):
        clock.now += 2
    assert timers.collect().phases == {
        "eval": 1,
        "eval/forward": 1,
        "eval/forward/forward-compute": 1,
        "data": 2,
    }


def test_ranks_with_different_phases():
    first = Interval(10, {"forward": 2, "pipeline": 6}, {}, [])
    second = Interval(10, {"forward": 8, "eval": 1}, {}, [])
    keys = time_keys([first, second], steps=2)
    assert [keys[f"{kind}/forward"] for kind in ("time", "time_min", "time_max", "slowest_rank")] == [
        2.5,
        1,
        4,
        1,
    ]
    assert (keys["time_min/other/pipeline"], keys["slowest_rank/other/pipeline"]) == (0, 0)
    assert sum(keys[f"time/{phase}"] for phase in (*PHASES, "other")) == keys["time/step"] == 5


@pytest.mark.parametrize("sections", [True, False])
def test_section_lines_are_an_option(sections, caplog):
    with caplog.at_level(logging.INFO, "hydratron"), Timers(sections=sections).phase("data"):
        pass
    assert caplog.messages == ["---- start data", "---- end data"] * sections


def test_rewinding_drops_later_steps_and_broken_lines(tmp_path):
    path = tmp_path / "metrics.jsonl"
    for step in 1, 2, 3:
        jsonl.append(path, {"step": step, "loss": float("nan")})
    path.write_text(path.read_text() + '\0\0 4}\n{"step": 5, "lo')
    assert jsonl.rewind(path, 2)["step"] == 3
    assert [json.loads(line) for line in path.open()] == [
        {"step": 1, "loss": None},
        {"step": 2, "loss": None},
    ]


@pytest.mark.parametrize(
    ("name", "peak"),
    [
        ("NVIDIA H100 80GB HBM3", 989),
        ("NVIDIA H100 PCIe", 756),
        ("NVIDIA A100-SXM4-80GB", 312),
        ("NVIDIA L40", None),
    ],
)
def test_peaks_by_device_name(name, peak):
    assert getattr(find_gpu(name), "bf16_tflops", None) == peak
