import socket

import pytest

from tests import support
from tests.sweeps.sweeping import quiet


@pytest.mark.slow
def test_two_torchrun_agents_with_separate_caches_give_the_numbers_of_one_process(small, tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    torchrun = f"-m torch.distributed.run --nnodes=2 --master-addr=127.0.0.1 --master-port={port}".split()
    agents = [
        support.start(
            *quiet(small),
            f"run_dir={tmp_path / 'run'}",
            launcher=[*torchrun, f"--node-rank={node}"],
            env={"HYDRATRON_CACHE": str(tmp_path / f"cache-{node}"), "GLOO_SOCKET_IFNAME": "lo"},
        )
        for node in range(2)
    ]
    results = [support.finish(agent) for agent in agents]
    assert [status for status, _ in results] == [0, 0], results
    assert "dp 2" in results[0][1]
    assert all(support.snapshot(tmp_path / f"cache-{node}") for node in range(2))
    alone = support.train(tmp_path / "alone", *small)
    support.assert_same_numbers(support.read_metrics(tmp_path / "run"), alone)
