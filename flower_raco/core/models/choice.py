"""`[model]`: which model a job, an app or a site file names, and building it on a device."""

import pkgutil
import sys
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal, Self

from pydantic import AfterValidator, BeforeValidator, Field, model_validator

from flower_raco.core.base.errors import UserError
from flower_raco.core.base.settings import Count, Settings
from flower_raco.core.models.linear import Linear
from flower_raco.core.models.model import Model, require_size
from flower_raco.core.spec.schema import Schema

if TYPE_CHECKING:
    import torch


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
    kind: Literal["linear", "additive", "mlp", "cnn", "resnet16", "custom"] = "linear"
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
    def is_linear(self) -> bool:
        """Whether the model is linear in its features, among which are any curves' hats."""
        return self.kind in ("linear", "additive")

    @property
    def fine_tuned_share(self) -> float | None:
        """For a model of transformers, peft or timm, the share of its parameters that is trained.

        Any other has None, as has a function that makes one, since that is not called here.
        """
        module: Any = self.module
        layers = module.modules() if hasattr(module, "_modules") else ()
        if not any(hasattr(m, "save_pretrained") or hasattr(m, "pretrained_cfg") for m in layers):
            return None
        sizes = [(each.numel(), each.requires_grad) for each in module.parameters()]
        return float(
            sum(size * is_trained for size, is_trained in sizes) / sum(n for n, _ in sizes)
        )

    def build(self, schema: Schema, device: str = "cpu", folder: Path = Path()) -> Model:
        """Build the model on a device. A factory's module is looked for in `folder` too.

        `auto` leaves a linear model on the CPU, where it trains before torch would have loaded.
        """
        device = _is_a_device(str(device))
        if self.is_linear and schema.input:
            raise UserError('data.input needs a network; set model.kind = "mlp" or another')
        if self.kind != "custom" and isinstance(schema.input, tuple):
            raise UserError(
                "a list in data.input needs a model of your own, which takes each by name"
            )
        if self.is_linear and device in ("auto", "cpu"):
            return Linear(schema)
        from flower_raco.core.base.device import Device
        from flower_raco.core.models.network import Network

        def make(shape: tuple[int, ...]) -> "torch.nn.Module":
            return self._make(shape, schema, folder)

        if self.is_linear:
            return Linear(schema, Device(device))
        return Network(make, schema, Device(device), self.micro_batch)

    def _make(self, shape: tuple[int, ...], schema: Schema, folder: Path) -> "torch.nn.Module":
        import torch
        from torch import nn

        if self.kind != "custom":
            with torch.device("meta"):  # The job picks the shape, so count before taking memory.
                counted = self._built_in(shape, schema).parameters()
            require_size(sum(each.numel() for each in counted))
            return self._built_in(shape, schema)
        if self.module is None and self.factory is None:
            advice = "pass it as model=, or set model.factory"
            raise UserError(f"the job's model came from Python; {advice}")
        try:
            made = imported(self.factory or "", folder) if self.module is None else self.module
            made = made if isinstance(made, nn.Module) else made()
        except Exception as error:
            source = self.factory or self.module
            raise UserError(f"cannot make the model {source}: {error!r}") from error
        if not isinstance(made, nn.Module):
            kind = type(made).__name__
            raise UserError(f"the model's factory returned {kind}, not a torch module")
        return made

    def _built_in(self, shape: tuple[int, ...], schema: Schema) -> "torch.nn.Module":
        from flower_raco.core.models import builtin

        outputs, indicators = schema.outputs, list(schema.indicators.values())
        if self.kind == "mlp" and indicators:
            return builtin.mlp_with_indicators(shape[0], indicators, outputs, self.hidden or ())
        if self.kind == "mlp":
            return builtin.mlp(shape, outputs, self.hidden or ())
        return {"cnn": builtin.cnn, "resnet16": builtin.resnet16}[self.kind](shape, outputs)


def imported(path: str, folder: Path) -> Any:
    """What a `FunctionName` names, among the installed modules or else in the folder."""
    sys.path.append(place := str(folder.absolute()))  # Last, so that it hides nothing installed.
    try:
        return pkgutil.resolve_name(path)
    finally:
        sys.path.remove(place)
