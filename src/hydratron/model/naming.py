"""transformers' names for a model's tensors, and the globs that choose among them."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from fnmatch import fnmatchcase

from hydratron.errors import UserError
from hydratron.model.tensors import TensorSpec


@dataclass(frozen=True)
class Naming:
    """One family's names. In each, "{layer}" and "{expert}" stand for numbers."""

    # For each role and slot, the modules that hold its parts in transformers' files.
    modules: Mapping[str, tuple[str, ...]] = field(default_factory=dict)
    # For some roles, what a loaded model calls the parameter instead.
    parameters: Mapping[str, str] = field(default_factory=dict)
    # The roles whose matrices transformers holds as [inputs, outputs].
    transposed: frozenset[str] = frozenset()
    # Whether the files hold all experts of a layer in one tensor, as a loaded model does.
    stacks_experts: bool = False
    # The slots whose modules transformers expects to return a pair.
    returns_pair: frozenset[str] = frozenset({"attention"})

    def modules_of(self, role: str, layer: int | None) -> list[str]:
        return [module.replace("{layer}", str(layer)) for module in self.modules[role]]

    def named(self, spec: TensorSpec, tied: bool) -> TensorSpec:
        role = spec.role or spec.slot
        ending = spec.name.rpartition(".")[2] if spec.role else spec.name
        aliases = [self.parameters[role].format(layer=spec.layer)] if role in self.parameters else []
        aliases = [f"{alias}_bias" if ending == "bias" else alias for alias in aliases]
        aliases += [f"{self.modules['output'][0]}.weight"] if tied and role == "embedding" else []
        return replace(
            spec,
            names=tuple(f"{module}.{ending}" for module in self.modules_of(role, spec.layer)),
            aliases=tuple(aliases),
            transposed=role in self.transposed and bool(spec.columns),
        )


def matching(patterns: Sequence[str], spec: TensorSpec) -> frozenset[str]:
    """The names that a pattern matches. One that names a module matches all that is in it."""

    def matches(name: str) -> bool:
        return any(fnmatchcase(name, pattern) or fnmatchcase(name, f"{pattern}.*") for pattern in patterns)

    if not patterns:
        return frozenset()
    whole = any(map(matches, spec.aliases))
    return frozenset(named.name for named in spec.named_tensors() if whole or matches(named.name))


def with_frozen(spec: TensorSpec, patterns: Sequence[str]) -> TensorSpec:
    return replace(spec, frozen_names=matching([*patterns, *spec.frozen_names], spec))


def check_patterns(key: str, patterns: Sequence[str], specs: Sequence[TensorSpec]) -> None:
    for pattern in patterns:
        if not any(matching([pattern], spec) for spec in specs):
            wider = f"*{pattern.strip('*')}*"
            hint = f" Did you mean '{wider}'?" if any(matching([wider], spec) for spec in specs) else ""
            first = (name for spec in specs if not spec.layer for name in spec.names)
            names = dict.fromkeys(name.replace("{expert}", "0") for name in first)
            raise UserError(
                "\n  ".join(
                    [f"{key}: {pattern!r} matches no parameter.{hint} The names are like these:", *names]
                )
            )
