"""How a network is handed a job's inputs, and what is done to one before it is trained."""

from functools import partial

import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm

from flower_raco.data.inputs import Input, Inputs
from flower_raco.data.schema import Schema
from flower_raco.gradients.path import Called


def inputs_of(schema: Schema) -> Inputs:
    """What a network takes: `data.input`, or else a table's features without the constant."""
    return schema.inputs or Inputs((Input(shape=(schema.width - 1,)),))


def called(module: nn.Module, inputs: Inputs) -> Called:
    """The module, in double precision if it has any, and otherwise in single.

    Half precision would round too coarsely for a norm to be trusted, so it is widened.
    """
    is_double = any(parameter.dtype == torch.float64 for parameter in module.parameters())
    dtype = torch.float64 if is_double else torch.float32
    module.to(dtype).zero_grad()
    _keep_pretrained_statistics(module)
    names = inputs.columns if inputs.are_named else ()
    return Called(module, partial(_arguments, inputs, dtype), names)


def _arguments(inputs: Inputs, dtype: torch.dtype, stored: Tensor) -> list[Tensor]:
    def seen(spec: Input, array: Tensor) -> Tensor:
        given = array.to(torch.int64 if spec.vocabulary else dtype).contiguous()
        return given / 255 if spec.pixels else given

    return [*map(seen, inputs.arrays, inputs.apart(stored))]


def _keep_pretrained_statistics(module: nn.Module) -> None:
    """Rest the batch norms of timm's pretrained models, which come in training mode."""
    for model in (each for each in module.modules() if hasattr(each, "pretrained_cfg")):
        for layer in model.modules():
            variances = layer.running_var if isinstance(layer, _BatchNorm) else None
            if variances is not None and (variances != 1).any():
                layer.eval()
