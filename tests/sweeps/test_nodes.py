import socket

import pytest

from tests import support
from tests.sweeps.sweeping import quiet

CRASH_ONCE = """
from hydratron.train.step import TrainStep
real_run = TrainStep.run
def run(self, micro_batches, step, steps):
    if (rank(), step, os.environ["TORCHELASTIC_RESTART_COUNT"]) == (1, 4, "0"):
        os._exit(1)
    return real_run(self, micro_batches, step, steps)
TrainStep.run = run
"""


@pytest.mark.slow
def test_two_torchrun_agents_with_separate_caches_and_a_restart_equal_one_process(small, tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    torchrun = f"-m torch.distributed.run --nnodes=2 --master-addr=127.0.0.1 --master-port={port}".split()
    script = support.sabotaged(tmp_path, CRASH_ONCE)
    agents = [
        support.start(
            *quiet(small),
            f"run_dir={tmp_path / 'run'}",
            *("checkpoint.every=2", "checkpoint.background=false", "distributed.timeout=30"),
            script=script,
            launcher=[*torchrun, f"--node-rank={node}", "--max-restarts=2"],
            env={"HYDRATRON_CACHE": str(tmp_path / f"cache-{node}"), "GLOO_SOCKET_IFNAME": "lo"},
        )
        for node in range(2)
    ]
    results = [support.finish(agent) for agent in agents]
    assert [status for status, _ in results] == [0, 0], results
    assert "dp 2" in results[0][1] and "continuing from step_00000002" in results[0][1]
    assert all(support.snapshot(tmp_path / f"cache-{node}") for node in range(2))
    alone = support.train(tmp_path / "alone", *small)
    support.assert_same_numbers(support.read_metrics(tmp_path / "run"), alone)
