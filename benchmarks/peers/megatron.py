"""Stock Megatron-Core from scratch, on rows of tokens in a .npy file."""

from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F

from benchmarks.peers import stock_megatron
from benchmarks.peers.recording import Recorder, read_settings
from hydratron.config.layout import Layout
from hydratron.config.schema import ModelConfig
from hydratron.engine.env import init_env
from hydratron.engine.ranks import joined, split_into_groups
from hydratron.model.description import describe


def main():
    s = read_settings()
    init_env()
    with joined(600) as ranks:
        split_into_groups(Layout(), ranks)
        dtype = torch.bfloat16 if s.precision == "bf16" else torch.float32
        model = stock_megatron.build_model(describe(ModelConfig(), Path(s.model)).arch, ranks.device, dtype)
        step, recorder = stock_megatron.make_step(model, lr=1e-3), Recorder()
        for batch in torch.from_numpy(np.load(s.train)).long().to(ranks.device).split(s.batch)[: s.steps]:
            step([(rows, F.pad(rows[:, 1:], (0, 1), value=-100)) for rows in batch.split(s.micro_batch)])
            recorder.on_step_end()
    recorder.write(s.out)


if __name__ == "__main__":
    main()
