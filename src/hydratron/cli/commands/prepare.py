"""hydratron prepare: fetch all that a job needs from the hub, and convert its whole corpus."""

from omegaconf import DictConfig

from hydratron.cli.app import hydra_job
from hydratron.data import prepare
from hydratron.model.description import Description
from hydratron.model.pretrained.files import open_tensors
from hydratron.model.pretrained.hub import fetch
from hydratron.train.inputs import find_inputs, model_download, model_folder
from hydratron.train.logs import logging_as


def run(composed: DictConfig) -> None:
    with hydra_job(composed) as job, logging_as(rank=0):
        cfg, inputs = job.cfg, find_inputs(job.cfg, model_folder(job.cfg))
        _try_out(inputs.model, cfg.data.seq_len or 1 << 20)
        with inputs.open_corpus(cfg) as corpus:
            done = prepare(corpus)
        if inputs.folder and cfg.model.pretrained and not cfg.checkpoint.init_from:
            open_tensors(folder := fetch(model_download(cfg).weights(inputs.folder)))
            print(f"The weights are ready in {folder}")
        print(
            f"{done.shards:,} shards with {done.tokens:,} tokens are ready; "
            f"{done.converted:,} were converted now"
        )


def _try_out(model: Description, seq_len: int) -> None:
    """What training would refuse is not worth a download."""
    if model.backend == "native" and not model.whole:
        return
    import torch

    from hydratron.model.hf.trial import Trial

    trial = Trial(model.hf_config, model.arch.vocab, seq_len, torch.device("cpu"))
    trial.check()
    if model.whole:
        trial.check_whole(model.whole)
