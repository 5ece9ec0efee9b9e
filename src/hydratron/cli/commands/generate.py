"""hydratron generate: sample from a run, through transformers."""

from pathlib import Path

import torch
from transformers.utils import logging

from hydratron.checkpoint.export import default_dtype, sound_checkpoint
from hydratron.checkpoint.hf_model import load_hf_model
from hydratron.checkpoint.model_files import saved_model
from hydratron.data import load_tokenizer
from hydratron.errors import UserError
from hydratron.run.checkpoints import MODEL_FILES


def run(run_dir: Path, prompt: str, max_tokens: int, temperature: float, seed: int, raw: bool) -> None:
    if max_tokens < 1 or temperature < 0:
        raise UserError("--max-tokens must be at least 1, and --temperature at least 0")
    checkpoint = sound_checkpoint(run_dir)
    if not (checkpoint / MODEL_FILES / "tokenizer_config.json").exists():
        raise UserError(
            f"{run_dir} was trained without a tokenizer (data.tokenizer), so it cannot read a prompt"
        )
    logging.disable_progress_bar()
    tokenizer = load_tokenizer(str(checkpoint / MODEL_FILES))
    model = load_hf_model(checkpoint, default_dtype(checkpoint))
    model.to("cuda" if torch.cuda.is_available() else "cpu")
    chat = bool(tokenizer.chat_template) and not raw
    if chat:
        turn = [{"role": "user", "content": prompt}]
        ids = tokenizer.apply_chat_template(turn, add_generation_prompt=True, return_dict=False)
    else:
        ids = tokenizer(prompt)["input_ids"] or [tokenizer.eos_token_id]
    positions = saved_model(checkpoint).arch.position_limit
    if positions and len(ids) + max_tokens > positions:
        raise UserError(f"the model has {positions} positions; lower --max-tokens")
    inputs = torch.tensor([ids], device=model.device)
    sampling = {"do_sample": True, "temperature": temperature} if temperature else {"do_sample": False}
    torch.manual_seed(seed)
    output = model.generate(
        inputs,
        attention_mask=torch.ones_like(inputs),
        max_new_tokens=max_tokens,
        pad_token_id=tokenizer.eos_token_id,
        **sampling,
    )
    print(tokenizer.decode(output[0, len(ids) if chat else 0 :], skip_special_tokens=True))
