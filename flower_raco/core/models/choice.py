"""`[model]`: which model a job, an app or a site file names, and building it on a device."""

from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, BeforeValidator, Field, model_validator

from flower_raco.core.base.errors import UserError
from flower_raco.core.base.settings import Count, Settings, listed_in
from flower_raco.core.models.families import FAMILIES, ModelFamily
from flower_raco.core.models.model import Model
from flower_raco.core.spec.schema import Schema

MakeModel = Callable[..., Any]
"""A torch module, or a function of no arguments that returns one."""


def _is_a_device(name: str) -> str:
    kind, colon, number = name.partition(":")
    if name not in ("auto", "cpu") and not (kind == "cuda" and (number.isdecimal() or not colon)):
        raise UserError(f'the device must be "auto", "cpu", "cuda" or "cuda:N", not {name!r}')
    return name


def _names_a_function(path: str) -> str:
    module, _, function = path.partition(":")
    if not all(name.isidentifier() for name in (*module.split("."), function)):
        raise ValueError('must be written as "package.module:function"')
    return path


def _is_a_switch(given: object) -> object:
    if not (isinstance(given, bool) or given == "auto"):
        raise ValueError('must be true, false or "auto"')
    return given


Width = Annotated[Count, Field(le=4096)]
DeviceName = Annotated[str, AfterValidator(_is_a_device)]
FunctionName = Annotated[str, AfterValidator(_names_a_function)]


class ModelChoice(Settings):
    kind: Annotated[str, Field(max_length=100), listed_in(FAMILIES)] = "linear"
    hidden: Annotated[tuple[Width, ...], Field(max_length=16)] | None = None
    factory: FunctionName | None = None
    micro_batch: Annotated[Count, Field(le=2**14)] | None = None
    indicators: Annotated[bool | Literal["auto"], BeforeValidator(_is_a_switch)] = "auto"
    """Whether a blank number or date has a feature of its own. `Job` says what "auto" comes to."""
    module: MakeModel | None = Field(default=None, exclude=True, repr=False)
    """A module, or a function that makes one, given from Python. No file or message holds it."""

    @model_validator(mode="before")
    @classmethod
    def _infer(cls, given: Any) -> Any:
        given = {"module": given} if callable(given) else given
        if not isinstance(given, dict):
            return given
        if "factory" in given or "module" in given:
            return {"kind": "custom", **given}
        return {"hidden": (64,), **given} if given.get("kind") == "mlp" else given

    @model_validator(mode="after")
    def _is_one_model(self) -> Self:
        if self.kind != "custom" and (self.factory or self.module is not None):
            raise ValueError('give either a kind or a factory; a factory\'s kind is "custom"')
        if self.hidden is not None and self.kind != "mlp":
            raise ValueError('only kind = "mlp" has hidden layers to set')
        return self

    @property
    def family(self) -> ModelFamily:
        """The family that `kind` names."""
        return FAMILIES[self.kind]

    def build(self, schema: Schema, device: str = "cpu", folder: Path = Path()) -> Model:
        """Build the model on a device. A factory's module is looked for in `folder` too.

        `auto` leaves a linear model on the CPU, where it trains before torch would have loaded.
        """
        return self.family.build(self, schema, _is_a_device(str(device)), folder)
