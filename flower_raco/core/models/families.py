"""The model families that `model.kind` can name: their properties, and how each builds a model.

Other code asks a family for the property that it relies on, and never tests which family it is.
"""

import pkgutil
import sys
from abc import ABC, abstractmethod
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar, Protocol

from flower_raco.core.base.errors import UserError
from flower_raco.core.models.external import ExternalModel
from flower_raco.core.models.linear import Linear
from flower_raco.core.models.model import Model, NetworkSignature, require_size
from flower_raco.core.models.pairs import Pairs
from flower_raco.core.spec.schema import Schema

if TYPE_CHECKING:
    from torch import nn

    from flower_raco.core.base.device import Device


Shape = tuple[int, ...]
"""The shape of one record's input to a network."""


class ModelOptions(Protocol):
    """The `[model]` settings that are used to build a model. `ModelChoice` provides them."""

    @property
    def hidden(self) -> tuple[int, ...] | None:
        """The widths of an MLP's hidden layers."""

    @property
    def factory(self) -> str | None:
        """The name of a function that returns the user's own torch module."""

    @property
    def module(self) -> Callable[..., Any] | None:
        """A torch module that was given from Python, or a function that returns one."""

    @property
    def micro_batch(self) -> int | None:
        """The most records that go through a network at once."""


class ModelFamily(ABC):
    """A kind of model. Its properties default to cautious values, which suit any network."""

    has_coefficients: ClassVar[bool] = False
    """Whether the model is a matrix of coefficients, with a weight for each logit and feature.

    The features can then be whitened (decorrelated), and the model can be fitted from sums of the
    features and of their products.
    """
    is_exact: ClassVar[bool] = False
    """Whether a record's logits and gradient are computed exactly, and with no random numbers.

    If not, a site seeds the model in each round and processes its records in a secret order.
    """
    uses_torch: ClassVar[bool] = True
    """Whether the model needs torch, which takes seconds to import, even on the CPU."""
    is_flexible: ClassVar[bool] = True
    """Whether the model can overfit so much that only held-out records show how it really does."""
    is_user_code: ClassVar[bool] = False
    """Whether the model is the user's own code, so that each site needs its own copy of it."""

    @abstractmethod
    def build(self, options: ModelOptions, schema: Schema, device: str, folder: Path) -> Model:
        """Build a model of this family.

        Args:
            options: The settings in the job's `[model]` section.
            schema: The description of the data.
            device: "auto", "cpu", "cuda" or "cuda:N".
            folder: Where to look for the Python module that `model.factory` names, after the
                installed packages.

        Returns:
            The model, with its initial parameters.

        Raises:
            UserError: If the model does not suit the data, or cannot be trained privately.
        """


class LinearFamily(ModelFamily):
    """Models that are linear in the encoded features: "linear", "additive" and "pairs"."""

    has_coefficients = is_exact = True
    uses_torch = is_flexible = False

    def build(self, options: ModelOptions, schema: Schema, device: str, folder: Path) -> Model:
        if schema.input:
            raise UserError('data.input needs a network; set model.kind to one, such as "mlp"')
        if device in ("auto", "cpu"):  # Training on the CPU takes less time than importing torch.
            return linear_model(schema)
        from flower_raco.core.base.device import Device

        return linear_model(schema, Device(device))


def linear_model(schema: Schema, device: "Device | None" = None) -> Linear:
    """Return the model of the linear family that a schema describes.

    Args:
        schema: The description of the data.
        device: Where to compute with torch. Without a device, the model uses only NumPy.
    """
    return (Pairs if schema.interactions else Linear)(schema, device)


class NetworkFamily(ModelFamily):
    """Built-in torch networks. A subclass defines the layers in `module`."""

    @abstractmethod
    def module(self, options: ModelOptions, schema: Schema, shape: Shape) -> "nn.Module":
        """Build the layers. This runs under a fixed seed, so every party gets the same weights.

        Args:
            options: The settings in the job's `[model]` section.
            schema: The description of the data. The module must give `schema.outputs` logits.
            shape: The shape of one record's input.

        Returns:
            A new module.
        """

    def build(self, options: ModelOptions, schema: Schema, device: str, folder: Path) -> Model:
        if isinstance(schema.input, tuple):
            raise UserError("a list in data.input needs a model of your own; set model.factory")

        def make(shape: Shape) -> "nn.Module":
            import torch

            # The job chooses the sizes, so count the parameters before allocating any memory.
            with torch.device("meta"):
                counted = self.module(options, schema, shape).parameters()
            require_size(sum(each.numel() for each in counted))
            return self.module(options, schema, shape)

        return _network(make, options, schema, device)


class MLPFamily(NetworkFamily):
    """Multilayer perceptrons, with the hidden layers that `model.hidden` lists."""

    def module(self, options: ModelOptions, schema: Schema, shape: Shape) -> "nn.Module":
        from flower_raco.core.models import builtin

        return builtin.mlp(shape, schema.outputs, options.hidden or (), schema.all_indicators)


class CNNFamily(NetworkFamily):
    """A small convolutional network for images."""

    def module(self, options: ModelOptions, schema: Schema, shape: Shape) -> "nn.Module":
        from flower_raco.core.models import builtin

        return builtin.cnn(shape, schema.outputs)


class ResNetFamily(NetworkFamily):
    """A residual network of 16 layers for images."""

    def module(self, options: ModelOptions, schema: Schema, shape: Shape) -> "nn.Module":
        from flower_raco.core.models import builtin

        return builtin.resnet16(shape, schema.outputs)


class CustomFamily(ModelFamily):
    """The user's own torch module, given from Python or named by `model.factory`."""

    is_user_code = True

    def build(self, options: ModelOptions, schema: Schema, device: str, folder: Path) -> Model:
        return _network(lambda _: _users_module(options, folder), options, schema, device)


class ExternalFamily(ModelFamily):
    """A model that was trained elsewhere, and whose outputs are stored in the sites' tables."""

    is_exact = True
    uses_torch = is_flexible = False

    def build(self, options: ModelOptions, schema: Schema, device: str, folder: Path) -> Model:
        return ExternalModel(schema)


def _network(
    make: Callable[[Shape], "nn.Module"], options: ModelOptions, schema: Schema, device: str
) -> Model:
    """Build a `Network`. Its imports are inside the function, because they import torch."""
    from flower_raco.core.base.device import Device
    from flower_raco.core.models.network import Network

    return Network(make, schema, Device(device), options.micro_batch)


def _users_module(options: ModelOptions, folder: Path) -> "nn.Module":
    """Return the module that was given from Python, or call the user's function that makes it."""
    from torch import nn

    module, factory = options.module, options.factory
    if module is None and factory is None:
        raise UserError("the job's torch module is missing; pass it as model= or set model.factory")
    try:
        made = import_function(factory or "", folder) if module is None else module
        made = made if isinstance(made, nn.Module) else made()
    except Exception as error:
        raise UserError(f"cannot make the model {factory or module}: {error!r}") from error
    if not isinstance(made, nn.Module):
        raise UserError(f"the model's factory returned {type(made).__name__}, not a torch module")
    return made


FAMILIES: dict[str, ModelFamily] = {
    "linear": LinearFamily(),
    "additive": LinearFamily(),
    "pairs": LinearFamily(),
    "mlp": MLPFamily(),
    "cnn": CNNFamily(),
    "resnet16": ResNetFamily(),
    "custom": CustomFamily(),
}
"""Every family that `model.kind` can name."""
EXTERNAL = ExternalFamily()
"""The family of any model whose schema has `external`. It cannot be trained, and has no kind."""


def planned_family(schema: Schema, signature: NetworkSignature | None) -> ModelFamily:
    """Return the family of a run's model, as far as a site can tell from the run's plan.

    The plan, which the coordinator sends, never names a network, so that a coordinator cannot make
    a site build one. It holds only a signature: the network's size and a hash. Any network that
    matches the signature is treated as cautiously as a user's own module.

    Args:
        schema: The plan's description of the data.
        signature: The plan's `network` field, which is None unless the model is a network.

    Returns:
        The external family if the schema has such a model's outputs, the custom one if there is a
        signature, and otherwise the linear one.
    """
    if schema.external:
        return EXTERNAL
    return FAMILIES["custom" if signature else "linear"]


def import_function(name: str, folder: Path) -> Any:
    """Import a function by its name, and return it.

    Args:
        name: The name, as "package.module:function".
        folder: A folder in which to look for the function's module. It is searched last, so it
            cannot shadow an installed package.

    Returns:
        The function. Any error from importing its module is raised.
    """
    sys.path.append(entry := str(folder.absolute()))
    try:
        return pkgutil.resolve_name(name)
    finally:
        sys.path.remove(entry)
