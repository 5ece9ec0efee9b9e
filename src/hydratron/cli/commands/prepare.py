"""hydratron prepare: convert the whole corpus before training."""

from omegaconf import DictConfig

from hydratron.cli.app import hydra_job
from hydratron.data import prepare
from hydratron.train.inputs import find_inputs, model_folder
from hydratron.train.logs import logging_as


def run(composed: DictConfig) -> None:
    with hydra_job(composed) as job, logging_as(rank=0):
        with find_inputs(job.cfg, model_folder(job.cfg)).open_corpus(job.cfg) as corpus:
            done = prepare(corpus)
        print(
            f"{done.shards:,} shards with {done.tokens:,} tokens are ready; "
            f"{done.converted:,} were converted now"
        )
