"""Turn a checkpoint into a transformers folder, on one CPU process and one output file at a time."""

import json
import shutil
import tempfile
from collections.abc import Iterable, Iterator
from pathlib import Path

import torch
from safetensors.torch import save_file

from hydratron.checkpoint import carried
from hydratron.checkpoint.chunks import StoredTensors, chunk_of
from hydratron.checkpoint.model_files import config_file, saved_model
from hydratron.config.schema import stored_config
from hydratron.engine import reader
from hydratron.errors import UserError
from hydratron.model.blueprint import Blueprint
from hydratron.model.pretrained.configs import whole_fields
from hydratron.model.pretrained.contents import within_whole
from hydratron.model.pretrained.files import open_tensors
from hydratron.model.pretrained.hub import read_config
from hydratron.model.shards import dtype_of
from hydratron.model.tensors import NamedTensor
from hydratron.run.checkpoints import MODEL_FILES, find_damage, read_state
from hydratron.run.folder import find_checkpoint
from hydratron.waiting import announced

FILE_BYTES = 5 * 10**9

Tensors = dict[str, torch.Tensor]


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
        draft = Path(
            shutil.copytree(
                folder / MODEL_FILES, Path(scratch, "model"), ignore=shutil.ignore_patterns(carried.FOLDER)
            )
        )
        config = json.loads(config_file(model.hf_config)) | {"dtype": dtype_name, "torch_dtype": dtype_name}
        groups, extras = (
            _groups(StoredTensors(folder), model.arch, getattr(torch, dtype_name)),
            folder / MODEL_FILES / carried.FOLDER,
        )
        if (extras / "config.json").exists():
            config = whole_fields(read_config(extras / "config.json"), config)
        for path in extras.glob(carried.PROCESSOR_FILES):
            shutil.copy(path, draft)
        (draft / "config.json").write_text(json.dumps(config, indent=2))
        with announced("converting the weights"):
            _write_weights(_with_carried(groups, extras) if extras.exists() else groups, draft)
        out.mkdir(exist_ok=True)
        # config.json goes last, so that half a folder never passes for a model.
        for path in sorted(draft.iterdir(), key=lambda path: path.name == "config.json"):
            path.rename(out / path.name)
    return folder


def _groups(stored: StoredTensors, arch: Blueprint, dtype: torch.dtype) -> Iterator[Tensors]:
    for group in arch.stored_together():
        yield arch.as_stored(read_tensors(stored, group, dtype))


def _with_carried(groups: Iterator[Tensors], folder: Path) -> Iterator[Tensors]:
    prefix = read_config(folder / carried.PREFIX)["prefix"]
    yield from ({within_whole(name, prefix): tensor for name, tensor in group.items()} for group in groups)
    yield from ({name: tensor.read()} for name, tensor in open_tensors(folder).items())


def _write_weights(groups: Iterator[Tensors], out: Path) -> None:
    files, total = [], 0
    for number, tensors in enumerate(_into_files(groups)):
        save_file(tensors, out / f"{number}.part", metadata={"format": "pt"})
        files.append(list(tensors))
        total += sum(data.nbytes for data in tensors.values())
        tensors.clear()
    weight_map: dict[str, str] = {}
    for number, names in enumerate(files):
        name = (
            "model.safetensors"
            if len(files) == 1
            else f"model-{number + 1:05d}-of-{len(files):05d}.safetensors"
        )
        shutil.copymode(out / "config.json", (out / f"{number}.part").rename(out / name))  # it was private
        weight_map |= dict.fromkeys(names, name)
    if len(files) > 1:
        listing = {"metadata": {"total_size": total}, "weight_map": weight_map}
        (out / "model.safetensors.index.json").write_text(json.dumps(listing, indent=2))


def read_tensors(
    stored: StoredTensors, wanted: Iterable[NamedTensor], dtype: torch.dtype
) -> dict[str, torch.Tensor]:
    tensors, chunks = {}, []
    for named in wanted:
        tensors[named.name] = torch.empty(named.shape, dtype=dtype_of(named.spec, dtype))
        rows, state = named.as_rows(tensors[named.name]), stored.most_precise(named.spec)
        for span in named.spans:
            offsets, target = (span.row, 0)[: rows.dim()], rows[span.part_row : span.part_row + span.rows]
            chunks.append(chunk_of(named.spec, state, named.expert, offsets, target))
    stored.read_into(chunks)
    return tensors


def _into_files(groups: Iterator[Tensors]) -> Iterator[Tensors]:
    file: Tensors = {}
    size = 0
    for name, tensor in (entry for group in groups for entry in group.items()):
        if file and size + tensor.nbytes > FILE_BYTES:
            yield file
            file, size = {}, 0
        # safetensors refuses tensors that share memory, as the parts of a split one do.
        is_whole = tensor.is_contiguous() and tensor.untyped_storage().nbytes() == tensor.nbytes
        file[name], size = (
            tensor if is_whole else tensor.clone(memory_format=torch.contiguous_format),
            size + tensor.nbytes,
        )
    yield file
