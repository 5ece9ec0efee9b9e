"""Turn a checkpoint into a transformers folder, on one CPU process and one output file at a time."""

import json
import shutil
import tempfile
from collections.abc import Iterable, Iterator
from pathlib import Path

import torch
from safetensors.torch import save_file

from hydratron.checkpoint.chunks import StoredTensors, chunk_of
from hydratron.checkpoint.model_files import config_file, saved_model
from hydratron.config.schema import stored_config
from hydratron.engine import reader
from hydratron.errors import UserError
from hydratron.model.description import Description
from hydratron.model.tensors import NamedTensor
from hydratron.run.checkpoints import MODEL_FILES, find_damage, read_state
from hydratron.run.folder import find_checkpoint
from hydratron.waiting import announced

FILE_BYTES = 5 * 10**9


def sound_checkpoint(source: Path) -> Path:
    """`source` is a run or one of its checkpoints."""
    folder = find_checkpoint(source)
    if problem := find_damage(folder):
        raise UserError(f"{folder} is damaged: {problem}. Name an older checkpoint's folder instead.")
    reader.install()
    return folder


def default_dtype(folder: Path) -> torch.dtype:
    """bf16 would round away small updates, so it is chosen only where the model never was anything else."""
    always_bf16 = (
        read_state(folder)["precision"] == "bf16" and saved_model(folder).hf_config.dtype == torch.bfloat16
    )
    return torch.bfloat16 if always_bf16 else torch.float32


def export(source: Path, out: Path, dtype_name: str | None = None) -> Path:
    """`source` is a run or one of its checkpoints. Returns the checkpoint that was exported."""
    if out.exists() and (not out.is_dir() or any(out.iterdir())):
        raise UserError(f"{out} exists and is not an empty folder; name a new one")
    folder = sound_checkpoint(source)
    if sublayers := stored_config(read_state(folder)["config"]).model.sublayers:
        plugin = next(iter(sublayers.values()))
        raise UserError(
            f"transformers has no class for a model with {plugin.target}, and would load another model. Load "
            "it with hydratron.api.load_model, or sample from it with `hydratron generate`."
        )
    model = saved_model(folder)
    dtype_name = dtype_name or str(default_dtype(folder)).removeprefix("torch.")

    out.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=out.parent, prefix=f".{out.name}.") as scratch:
        draft = Path(shutil.copytree(folder / MODEL_FILES, Path(scratch, "model")))
        config = json.loads(config_file(model.hf_config))
        config["dtype"] = config["torch_dtype"] = dtype_name
        (draft / "config.json").write_text(json.dumps(config, indent=2))
        with announced("converting the weights"):
            _write_weights(StoredTensors(folder), model, getattr(torch, dtype_name), draft)
        out.mkdir(exist_ok=True)
        # config.json goes last, so that half a folder never passes for a model.
        for path in sorted(draft.iterdir(), key=lambda path: path.name == "config.json"):
            path.rename(out / path.name)
    return folder


def _write_weights(stored: StoredTensors, model: Description, dtype: torch.dtype, out: Path) -> None:
    files, total = list(_into_files(model, dtype)), 0
    weight_map: dict[str, str] = {}
    for number, entries in enumerate(files, 1):
        name = (
            "model.safetensors" if len(files) == 1 else f"model-{number:05d}-of-{len(files):05d}.safetensors"
        )
        tensors = read_tensors(stored, entries, dtype)
        save_file(tensors, out / name, metadata={"format": "pt"})
        shutil.copymode(out / "config.json", out / name)  # safetensors makes its files private
        weight_map |= dict.fromkeys(tensors, name)
        total += sum(data.nbytes for data in tensors.values())
    if len(files) > 1:
        listing = {"metadata": {"total_size": total}, "weight_map": weight_map}
        (out / "model.safetensors.index.json").write_text(json.dumps(listing, indent=2))


def read_tensors(
    stored: StoredTensors, wanted: Iterable[NamedTensor], dtype: torch.dtype
) -> dict[str, torch.Tensor]:
    tensors, chunks = {}, []
    for named in wanted:
        tensors[named.name] = torch.empty(named.shape, dtype=dtype)
        rows, state = named.as_rows(tensors[named.name]), stored.most_precise(named.spec)
        for span in named.spans:
            offsets, target = (span.row, 0)[: rows.dim()], rows[span.part_row : span.part_row + span.rows]
            chunks.append(chunk_of(named.spec, state, named.expert, offsets, target))
    stored.read_into(chunks)
    return tensors


def _into_files(model: Description, dtype: torch.dtype) -> Iterator[list[NamedTensor]]:
    entries: list[NamedTensor] = []
    size = 0
    for named in model.arch.named_tensors.values():
        size += (more := torch.Size(named.shape).numel() * dtype.itemsize)
        if entries and size > FILE_BYTES:
            yield entries
            entries, size = [], more
        entries.append(named)
    yield entries
