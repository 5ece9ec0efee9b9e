"""The user's own code, named by `_target_` as in any Hydra application."""

import inspect
import sys
import traceback
from collections.abc import Callable
from functools import partial
from typing import Any

from pydantic import ConfigDict, Field

from hydratron.config.section import Section
from hydratron.errors import UserError, causes

_loaded_files: set[str] = set()


class Plugin(Section):
    """A class or function with its arguments, which are all the other keys."""

    model_config = ConfigDict(extra="allow")

    target: str = Field(alias="_target_", min_length=1)

    @property
    def arguments(self) -> dict[str, Any]:
        return dict(self.model_extra or {})

    def build(self, *args: Any, **offered: Any) -> Any:
        """Call the target. Of `offered` it gets only what it asks for by name."""
        return self._call(self._factory(), args, offered)

    def _call(self, factory: partial[Any], args: tuple[Any, ...], offered: dict[str, Any]) -> Any:
        try:
            signature = inspect.signature(factory)
        except ValueError as error:  # an argument that it does not take
            raise self._wrong_arguments(error.__cause__ or error) from None
        asked = {name: value for name, value in offered.items() if name in signature.parameters}
        asked = {name: value for name, value in asked.items() if name not in self.arguments}
        try:
            signature.bind(*args, **asked)
        except TypeError as error:
            raise self._wrong_arguments(error) from None
        try:
            return factory(*args, **asked)
        except TypeError as error:  # a decorator can hide the signature, as on transformers' attention
            missing = {name: offered[name] for name in offered.keys() - asked if repr(name) in str(error)}
            if not (missing and "required" in str(error)):
                raise
        return factory(*args, **asked, **missing)

    def as_function(self, *parameters: str) -> Callable[..., Any]:
        """For the seams that take a function, or a class whose instances are called like one."""
        factory = self._factory()
        function = self._call(factory, (), {}) if inspect.isclass(factory.func) else factory
        try:
            inspect.signature(function).bind(*parameters)
        except (TypeError, ValueError) as error:
            raise UserError(
                f"{self.target} must be callable as f({', '.join(parameters)}), but it is not: "
                f"{error.__cause__ or error}"
            ) from None
        return function

    def _factory(self) -> partial[Any]:
        from hydra.errors import InstantiationException
        from hydra.utils import instantiate

        try:
            factory = instantiate(
                {**self.arguments, "_target_": self.target}, _partial_=True, _convert_="all"
            )
        except InstantiationException as error:
            raise self._unwrapped(error) from None
        if module := inspect.getmodule(factory.func):
            _loaded_files.add(getattr(module, "__file__", ""))
        return factory

    def _unwrapped(self, error: Exception) -> BaseException:
        """Hydra buries the user's error under two of its own."""
        root = causes(error)[-1]
        raised = [each for each in causes(error) if _module_frames(each)]
        if raised or isinstance(root, SyntaxError):
            _loaded_files.update(file for each in raised for file in _module_frames(each))
            return raised[0] if raised else root
        if isinstance(root, ImportError | AttributeError):
            top = self.target.partition(".")[0]
            found = getattr(sys.modules.get(top), "__file__", None)
            where = f"{top} is {found}" if found else "Run the command in its folder, or set code.dir"
            return UserError(
                f"_target_={self.target} cannot be imported: {root}. Write it as module.Name, for a class or "
                f"function in module.py. {where}."
            )
        return root if root is not error else UserError(f"_target_={self.target}: {error}")

    def _wrong_arguments(self, error: BaseException) -> UserError:
        return UserError(f"{self.target} cannot be built from its keys {sorted(self.arguments)}: {error}")


def _module_frames(error: BaseException) -> list[str]:
    return [frame.filename for frame in traceback.extract_tb(error.__traceback__) if frame.name == "<module>"]


def passed_through_plugin(error: BaseException) -> bool:
    """Such an error is shown with its traceback, whatever its kind."""
    files = {frame.filename for frame in traceback.extract_tb(error.__traceback__)}
    return bool(files & _loaded_files)
