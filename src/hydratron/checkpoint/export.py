"""Turn a checkpoint into a transformers folder, on one CPU process and one output file at a time."""

import json
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import torch
from safetensors.torch import save_file

from hydratron.checkpoint.chunks import StoredTensors, chunk_of
from hydratron.checkpoint.model_files import config_file, saved_model
from hydratron.engine import reader
from hydratron.errors import UserError
from hydratron.model.description import Description
from hydratron.model.tensors import NamedTensor, TensorSpec, named_tensors, tensor_specs
from hydratron.run.checkpoints import MODEL_FILES, find_checkpoint, find_damage, read_state
from hydratron.waiting import announced

FILE_BYTES = 5 * 10**9


class _Entry(NamedTuple):
    spec: TensorSpec
    place: tuple[int, ...]
    tensor: NamedTensor


def export(source: Path, out: Path, dtype_name: str | None = None) -> Path:
    """`source` is a run or one of its checkpoints. Returns the checkpoint that was exported."""
    if out.exists() and (not out.is_dir() or any(out.iterdir())):
        raise UserError(f"{out} exists and is not an empty folder; name a new one")
    folder = find_checkpoint(source)
    if problem := find_damage(folder):
        raise UserError(f"{folder} is damaged: {problem}. Name an older checkpoint's folder instead.")
    state = read_state(folder)
    model = saved_model(folder)
    # bf16 would round away small updates, so it is chosen only where the model never was anything else.
    always_bf16 = state["precision"] == "bf16" and model.config.dtype == torch.bfloat16
    dtype_name = dtype_name or ("bfloat16" if always_bf16 else "float32")

    reader.install()
    out.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=out.parent, prefix=f".{out.name}.") as scratch:
        draft = Path(shutil.copytree(folder / MODEL_FILES, Path(scratch, "model")))
        config = json.loads(config_file(model.config))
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
        tensors, chunks = {}, []
        for spec, index, tensor in entries:
            data = torch.empty(tensor.shape[::-1] if tensor.transposed else tensor.shape, dtype=dtype)
            tensors[tensor.name], rows = data, data.T if tensor.transposed else data
            for span in tensor.spans:
                offsets, target = (span.row, 0)[: rows.dim()], rows[span.part_row : span.part_row + span.rows]
                chunks.append(chunk_of(spec, stored.most_precise(spec), index, offsets, target))
        stored.read_into(chunks)
        save_file(tensors, out / name, metadata={"format": "pt"})
        shutil.copymode(out / "config.json", out / name)  # safetensors makes its files private
        weight_map |= dict.fromkeys(tensors, name)
        total += sum(data.nbytes for data in tensors.values())
    if len(files) > 1:
        listing = {"metadata": {"total_size": total}, "weight_map": weight_map}
        (out / "model.safetensors.index.json").write_text(json.dumps(listing, indent=2))


def _into_files(model: Description, dtype: torch.dtype) -> Iterator[list[_Entry]]:
    entries: list[_Entry] = []
    size = 0
    for spec in tensor_specs(model.arch):
        for index in spec.indices():
            for tensor in named_tensors(model.family, spec, index):
                size += (more := torch.Size(tensor.shape).numel() * dtype.itemsize)
                if entries and size > FILE_BYTES:
                    yield entries
                    entries, size = [], more
                entries.append(_Entry(spec, index, tensor))
    yield entries
