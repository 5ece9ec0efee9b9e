"""Each parameter's rate and weight decay, and the segments that follow from them."""

from hydratron.config.optim import OptimConfig
from hydratron.model.blueprint import Blueprint
from hydratron.model.naming import check_patterns, matching
from hydratron.model.shards import ParamShard
from hydratron.model.tensors import NamedTensor
from hydratron.optim.rule import Segment, Settings


class ParamGroups:
    """Where several groups match a parameter, a later one's setting replaces an earlier one's."""

    def __init__(self, cfg: OptimConfig, arch: Blueprint) -> None:
        self._cfg, self._members = cfg, {}
        for name, group in cfg.groups.items():
            check_patterns(f"optim.groups.{name}.match", group.match, arch.tensors)
            self._members[name] = {each for spec in arch.tensors for each in matching(group.match, spec)}

    def settings(self, named: NamedTensor) -> Settings | None:
        """None for a frozen tensor."""
        if named.name in named.spec.frozen_names:
            return None
        lr, decay = self._cfg.peak_lr, self._cfg.weight_decay
        if decay is not None and not named.spec.columns:
            decay = 0.0
        for group in (group for name, group in self._cfg.groups.items() if named.name in self._members[name]):
            lr = lr if group.lr_scale is None else group.lr_scale * self._cfg.peak_lr
            lr = lr if group.lr is None else group.lr
            decay = decay if group.weight_decay is None else group.weight_decay
        return Settings(lr, decay)

    def segments(self, shard: ParamShard) -> list[Segment]:
        """One, unless the parts that are fused into this parameter differ."""
        experts = dict.fromkeys(tile.expert for tile in shard.tiles)
        parts = [
            (named, self.settings(named)) for each in experts for named in shard.spec.named_tensors(each)
        ]
        if len({settings for _, settings in parts}) == 1:
            runs = [(shard.start, shard.stop, parts[0][1])]
        else:
            runs = [
                (part.start, part.stop, settings)
                for named, settings in parts
                for tile in shard.own_tiles()
                for part, _ in tile.overlaps(named)
            ]
        spans = ((slice(start - shard.start, stop - shard.start), settings) for start, stop, settings in runs)
        return [
            Segment(
                shard.precise[span],
                shard.grad[span],
                {k: v[span] for k, v in shard.moments.items()},
                settings,
            )
            for span, settings in spans
            if settings
        ]
