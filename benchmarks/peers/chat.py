"""Fine-tuning on conversations: the Trainer with padded batches, or TRL's SFTTrainer."""

import json
from pathlib import Path

import torch
from transformers import (
    AutoModelForCausalLM,
    AutoTokenizer,
    DataCollatorForSeq2Seq,
    Trainer,
    TrainingArguments,
)

from benchmarks.peers.recording import Recorder, read_settings


def encode(tokenizer, messages):
    """Only the reply and its end-of-turn token are supervised."""
    ids = tokenizer.apply_chat_template(messages, return_dict=False)
    start = len(tokenizer.apply_chat_template(messages[:-1], add_generation_prompt=True, return_dict=False))
    end = ids.index(tokenizer.eos_token_id, start) + 1
    return {
        "input_ids": ids,
        "labels": [token if start <= at < end else -100 for at, token in enumerate(ids)],
    }


def main():
    s, recorder = read_settings(trl=False, by_length=False), Recorder()
    tokenizer = AutoTokenizer.from_pretrained(s.model)
    model = AutoModelForCausalLM.from_pretrained(s.model, dtype=torch.float32, attn_implementation="sdpa")
    chats = [json.loads(line)["messages"] for line in Path(s.train).read_text().splitlines()]
    shared = {
        "output_dir": s.out,
        "num_train_epochs": 1,
        "per_device_train_batch_size": s.batch,
        "train_sampling_strategy": "group_by_length" if s.by_length else "random",
        "optim": "adamw_torch_fused",
        "bf16": s.precision == "bf16",
        "use_cpu": not torch.cuda.is_available(),
        "gradient_checkpointing": False,
        "save_strategy": "no",
        "report_to": [],
    }
    if s.trl:
        from datasets import Dataset
        from trl import SFTConfig, SFTTrainer

        # No packing: without FlashAttention, TRL does not promise to keep packed conversations apart.
        data = Dataset.from_list([{"prompt": chat[:-1], "completion": chat[-1:]} for chat in chats])
        trainer = SFTTrainer(
            model, SFTConfig(**shared, max_length=None), train_dataset=data, processing_class=tokenizer
        )
    else:
        data = [encode(tokenizer, chat) for chat in chats]
        trainer = Trainer(model, TrainingArguments(**shared), DataCollatorForSeq2Seq(tokenizer), data)
    trainer.add_callback(recorder)
    trainer.train()
    recorder.write(s.out)


if __name__ == "__main__":
    main()
