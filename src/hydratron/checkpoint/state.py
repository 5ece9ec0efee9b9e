"""All that training changes: the weights, the optimizer, and the state of the user's own code."""

import io
import pickle
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import xxhash
from torch.utils._pytree import tree_map_only

from hydratron.checkpoint.chunks import MASTER, StoredTensors, TensorChunk
from hydratron.checkpoint.load import load_weights, moment_chunks, range_chunks
from hydratron.config.layout import Layout
from hydratron.engine.ranks import Ranks
from hydratron.errors import UserError
from hydratron.model.weights import Weights
from hydratron.optim.optimizer import Optimizer

_BLOB = "hydratron.state."


@dataclass(frozen=True)
class TrainState:
    """Saves and restores it. Each rank saves the state of its own instance of a user's class."""

    weights: Weights
    optimizer: Optimizer
    plugins: Mapping[str, Any]  # those of this rank that have a `state_dict`, by a name that lasts
    layout: Layout
    ranks: Ranks

    def tensors(self, with_optimizer: bool) -> Iterator[TensorChunk]:
        """The rectangles that this rank writes."""
        owned = [shard for shard in self.weights.shards if shard.is_owner]
        for shard in owned:
            yield from range_chunks(shard, None, shard.weights)
            if shard.master is not None:
                yield from range_chunks(shard, MASTER, shard.master)
        yield from moment_chunks(owned if with_optimizer else (), self.optimizer)

    def objects(self) -> tuple[dict[str, bytes], dict[str, Any]]:
        """All ranks call it. Gives this rank's blobs by key, and an index for the checkpoint's JSON."""
        blobs = {
            f"{_BLOB}optimizer.{name}": pickled(state)
            for rule in self.optimizer.rules
            for name, state in rule.tensor_states().items()
        }

        def add_plugins() -> dict[str, str]:
            digests = {}
            for name, plugin in self.plugins.items():
                if (state := plugin.state_dict()) is not None:
                    content = _pickled_for(name, state)
                    digests[name] = xxhash.xxh3_128_hexdigest(content)
                    blobs[_BLOB + digests[name]] = content  # equal ones are written once
            return digests

        by_rank = self.ranks.together(add_plugins)
        names = dict.fromkeys(name for digests in by_rank for name in digests)
        states = {name: [digests.get(name) for digests in by_rank] for name in names}
        return blobs, {"layout": str(self.layout), "states": states}

    def load(self, folder: Path, saved: dict[str, Any]) -> None:
        """`saved` is the checkpoint's JSON."""
        stored = StoredTensors(folder)

        def read(key: str) -> Any:
            return torch.load(io.BytesIO(stored.read_blob(_BLOB + key)), weights_only=False)

        def load_tensors() -> None:
            load_weights(stored, self.weights)
            stored.read_into(
                list(moment_chunks(self.weights.shards if saved["step"] else (), self.optimizer))
            )

        def load_plugins() -> None:
            for name, digests in saved.get("states", {}).items():
                if name in self.plugins and (digest := self._own(name, digests, saved["layout"])):
                    state = tree_map_only(
                        _OnDevice, lambda each: each.tensor.to(self.ranks.device), read(digest)
                    )
                    self.plugins[name].load_state_dict(state)

        self.ranks.together(load_tensors)
        self.optimizer.guard.load_state_dict(saved["guard"])
        for rule in self.optimizer.rules:
            rule.load_tensor_states(lambda name: read(f"optimizer.{name}"))
        self.ranks.together(load_plugins)

    def _own(self, name: str, digests: list[str | None], layout: str) -> str | None:
        if layout == str(self.layout):
            return digests[self.ranks.rank]
        if len(distinct := set(filter(None, digests))) > 1:
            raise UserError(
                f"{name} saved another state on each rank, so this run can go on only on the layout that it "
                f"had ({layout}). A state that is the same on all ranks fits any layout."
            )
        return distinct.pop()


@dataclass
class _OnDevice:
    """A tensor that was on its rank's GPU, whichever that was."""

    tensor: torch.Tensor


def pickled(value: Any) -> bytes:
    on_host = tree_map_only(torch.Tensor, lambda tensor: tensor.detach().cpu(), value)
    torch.save(on_host, buffer := io.BytesIO())
    return buffer.getvalue()


def _pickled_for(name: str, state: Any) -> bytes:
    marked = tree_map_only(
        torch.Tensor, lambda each: _OnDevice(each.detach().cpu()) if each.is_cuda else each, state
    )
    try:
        return pickled(marked)
    except (pickle.PicklingError, TypeError, AttributeError) as error:
        raise UserError(f"the state_dict of {name} cannot be saved: {error}") from None
