"""The `[model]` section of a job file or a site file, which says what model to build."""

from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, BeforeValidator, Field, model_validator

from flower_raco.core.base.errors import UserError
from flower_raco.core.base.settings import Count, Settings, listed_in, optional
from flower_raco.core.models.families import EXTERNAL, FAMILIES, ModelFamily
from flower_raco.core.models.model import Model
from flower_raco.core.spec.schema import MAX_INTERACTIONS, Schema

MakeModel = Callable[..., Any]
"""A torch module, or a function of no arguments that returns one."""
_DEFAULT_INTERACTIONS = 100
"""Room for all the interactions that stand out from the noise in a table of 100,000 rows."""


def _checked_device(name: str) -> str:
    kind, colon, number = name.partition(":")
    if name not in ("auto", "cpu") and not (kind == "cuda" and (number.isdecimal() or not colon)):
        raise UserError(f'the device must be "auto", "cpu", "cuda" or "cuda:N", not {name!r}')
    return name


def _checked_function_name(name: str) -> str:
    module, _, function = name.partition(":")
    if not all(part.isidentifier() for part in (*module.split("."), function)):
        raise ValueError('must be written as "package.module:function"')
    return name


def _checked_switch(value: object) -> object:
    if not (isinstance(value, bool) or value == "auto"):
        raise ValueError('must be true, false or "auto"')
    return value


_Width = Annotated[Count, Field(le=4096)]
DeviceName = Annotated[str, AfterValidator(_checked_device)]
"""A setting that is "auto", "cpu", "cuda" or "cuda:N"."""
FunctionName = Annotated[str, AfterValidator(_checked_function_name)]
"""A setting that names a Python function as "package.module:function"."""


class ModelChoice(Settings):
    """The settings in the `[model]` section of a job file or a site file.

    In place of these settings, a job in Python also accepts a torch module or a function that
    returns one.
    """

    kind: Annotated[str, Field(max_length=100), listed_in(FAMILIES)] = "linear"
    """The kind of model, as a key of `FAMILIES`. It is "custom" if `factory` or `module` is set."""
    hidden: Annotated[tuple[_Width, ...], Field(max_length=16)] | None = None
    """The widths of an MLP's hidden layers. The default is one layer of 64."""
    interactions: Annotated[Count, Field(le=MAX_INTERACTIONS)] | None = optional()
    """The most interactions that training may add to a `pairs` model. The default is 100."""
    factory: FunctionName | None = None
    """The name of a function that returns the user's own torch module."""
    micro_batch: Annotated[Count, Field(le=2**14)] | None = None
    """The most records that go through a network at once. By default it depends on memory."""
    indicators: Annotated[bool | Literal["auto"], BeforeValidator(_checked_switch)] = "auto"
    """Whether each numeric or date column gets an extra feature that marks its blank cells.

    `Job` resolves "auto" to true or false.
    """
    module: MakeModel | None = Field(default=None, exclude=True, repr=False)
    """A torch module from Python, or a function that returns one. It is never saved or sent."""

    @model_validator(mode="before")
    @classmethod
    def _fill_defaults(cls, table: Any) -> Any:
        """Accept a torch module in place of the settings, and fill in each kind's defaults."""
        table = {"module": table} if callable(table) else table
        if not isinstance(table, dict):
            return table
        if "factory" in table or "module" in table:
            return {"kind": "custom", **table}
        if table.get("kind") == "pairs" and table.get("interactions") is None:
            return {**table, "interactions": _DEFAULT_INTERACTIONS}
        return {"hidden": (64,), **table} if table.get("kind") == "mlp" else table

    @model_validator(mode="after")
    def _require_one_model(self) -> Self:
        if self.kind != "custom" and (self.factory or self.module is not None):
            raise ValueError('give either a kind or a factory; with a factory, kind is "custom"')
        if self.hidden is not None and self.kind != "mlp":
            raise ValueError('only kind = "mlp" has hidden layers to set')
        if self.interactions is not None and self.kind != "pairs":
            raise ValueError('only kind = "pairs" has interactions to set')
        return self

    @property
    def family(self) -> ModelFamily:
        """The `ModelFamily` that `kind` names, which builds the model and lists its properties."""
        return FAMILIES[self.kind]

    def build(self, schema: Schema, device: str = "cpu", folder: Path = Path()) -> Model:
        """Build the model, or the stand-in for an external one if the schema has its outputs.

        Args:
            schema: The description of the data.
            device: "auto", "cpu", "cuda" or "cuda:N". With "auto", a network uses a GPU if there is
                one. A linear model stays on the CPU, where training takes less time than importing
                torch would.
            folder: Where to look for the Python module that `factory` names, after the installed
                packages.

        Returns:
            The model, with its initial parameters.

        Raises:
            UserError: If the device is unknown, the model does not suit the data, or the privacy
                guarantee cannot cover the model.
        """
        if not schema.read_by_model:
            raise UserError("data: columns must declare at least one feature")
        family = EXTERNAL if schema.external else self.family
        return family.build(self, schema, _checked_device(str(device)), folder)
