"""The transformers Trainer from scratch, with SDPA and fused AdamW, on rows of tokens in a .npy file."""

import time

import numpy as np
import torch
from transformers import AutoConfig, AutoModelForCausalLM, Trainer, TrainingArguments, set_seed

from benchmarks.peers.recording import Recorder, read_settings


def dataset(path):
    return [{"input_ids": row, "labels": row} for row in torch.from_numpy(np.load(path)).long()]


def main():
    s, recorder = read_settings(lr=1e-3, seed=0, compile=False, validation=None), Recorder()
    set_seed(s.seed)
    model = AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(s.model))  # SDPA where it has that
    arguments = TrainingArguments(
        output_dir=s.out,
        max_steps=s.steps,
        per_device_train_batch_size=s.micro_batch,
        per_device_eval_batch_size=s.micro_batch,
        gradient_accumulation_steps=s.batch // s.micro_batch,
        optim="adamw_torch_fused",
        learning_rate=s.lr,
        adam_beta2=0.95,
        weight_decay=0.1,
        warmup_steps=round(0.1 * s.steps),
        # The presets' schedule, which serves the Trainer much better than its default linear one.
        lr_scheduler_type="warmup_stable_decay",
        lr_scheduler_kwargs={"num_decay_steps": round(0.4 * s.steps), "decay_type": "linear"},
        bf16=s.precision == "bf16",
        use_cpu=not torch.cuda.is_available(),
        torch_compile=s.compile,
        seed=s.seed,
        save_strategy="no",
        report_to=[],
    )
    trainer = Trainer(model, arguments, train_dataset=dataset(s.train), callbacks=[recorder])
    trainer.train()
    if s.validation:
        rows, started = dataset(s.validation), time.perf_counter()
        loss = trainer.evaluate(rows)["eval_loss"]
        recorder.rows[-1] |= {"val/loss": loss, "time/eval": (seconds := time.perf_counter() - started)}
        recorder.rows[-1]["time/step"] += seconds
    recorder.write(s.out)


if __name__ == "__main__":
    main()
