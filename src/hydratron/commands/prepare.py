"""hydratron prepare: convert the whole corpus before training."""

from omegaconf import DictConfig

from hydratron.data import packing_summaries, prepare
from hydratron.training.app import hydra_job
from hydratron.training.ingredients import gather_ingredients, model_folder


def run(composed: DictConfig) -> None:
    with hydra_job(composed) as job:
        with gather_ingredients(job.cfg, model_folder(job.cfg)).open_corpus(job.cfg) as corpus:
            done = prepare(corpus)
            for summary in packing_summaries(corpus):
                print(summary)
        print(
            f"{done.shards:,} shards with {done.tokens:,} tokens are ready; "
            f"{done.converted:,} were converted now"
        )
