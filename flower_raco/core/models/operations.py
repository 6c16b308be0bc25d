"""Finds the operations of a network that a record's values could make fail, or size an array.

Sifting out the records on which a network fails takes many more passes, which a serving site's
deadline does not cover. A coordinator chooses the weights, and with them which records fail.

Whatever is not known to be safe is reported. Any floating-point value that follows from a record
or a trained weight may be anything, infinite or NaN included. So only whole numbers have bounds,
which start from the schema's vocabularies and from the network's constants.
"""

import math
import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx

from flower_raco.core.gradients.backend import GradientBackend, mask_for
from flower_raco.core.gradients.batching import alone
from flower_raco.core.gradients.layered import Layered
from flower_raco.core.gradients.tracing import arguments_of, shape_of
from flower_raco.core.spec.inputs import Inputs


def _names(text: str) -> frozenset[str]:
    """Names of torch's operations. `a.b` is one overload, and a plain `a` stands for all of its."""
    return frozenset(text.split())


_REARRANGING = _names(
    """
    _to_copy _unsafe_view alias amax amin chunk clone contiguous detach diagonal expand expand_as
    flatten flip lift_fresh_copy movedim narrow.default permute repeat repeat_interleave.self_int
    reshape roll select slice split split_with_sizes squeeze swapaxes t tile transpose unbind
    type_as unflatten unfold unsqueeze view.default view_as
    """
)
"""Operations each of whose entries is one of their first argument's."""
_OF_SHAPE_ALONE = _names("full_like new_full new_ones new_zeros ones_like zeros_like")
_UNINITIALISED = _names("empty empty_like empty_strided new_empty")
_TOTAL = _REARRANGING | _names(
    """
        abs acos add addcdiv addcmul asin asinh atan atan2 atanh ceil clamp clamp_max clamp_min
        clip cos cosh erf erfc exp exp2 expm1 floor frac lerp log log10 log1p log2 logaddexp logit
        maximum minimum mul nan_to_num neg pow reciprocal round rsqrt rsub sign sin sinh sqrt
        square sub tan true_divide trunc

        __and__ __or__ bitwise_and bitwise_not bitwise_or bitwise_xor eq ge gt isfinite isinf isnan
        le logical_and logical_not logical_or logical_xor lt ne

        celu elu gelu glu hardshrink hardsigmoid hardswish hardtanh leaky_relu log_sigmoid mish
        prelu relu relu6 selu sigmoid silu softplus softshrink tanh threshold

        _log_softmax _softmax all any argmax argmin argsort cosine_similarity cumsum
        linalg_vector_norm log_softmax logsumexp max mean min softmax sort std sum topk var
        var_mean

        cat concat constant_pad_nd copy fill.Scalar masked_fill.Scalar pad pixel_shuffle
        pixel_unshuffle select_scatter slice_scatter stack tril triu where.self where.Scalar
        where.ScalarOther where.ScalarSelf

        addmm baddbmm bilinear bmm dot einsum linear matmul mm mv outer
        scaled_dot_product_attention conv1d conv2d conv3d conv_transpose1d conv_transpose2d
        conv_transpose3d convolution im2col gru.input gru_cell lstm.input lstm_cell rnn_relu.input
        rnn_relu_cell rnn_tanh.input rnn_tanh_cell

        adaptive_avg_pool1d adaptive_avg_pool2d adaptive_avg_pool3d adaptive_max_pool1d
        adaptive_max_pool2d adaptive_max_pool3d avg_pool1d avg_pool2d avg_pool3d max_pool1d
        max_pool2d max_pool3d upsample_bicubic2d upsample_bilinear2d upsample_linear1d
        upsample_nearest1d upsample_nearest2d _upsample_bicubic2d_aa _upsample_bilinear2d_aa

        _native_batch_norm_legit.no_stats _native_batch_norm_legit_no_training _weight_norm
        group_norm instance_norm layer_norm rms_norm

        bernoulli.p native_dropout rand rand_like randn randn_like
        """
)
"""Operations that cannot fail on any values, forward or backward, and whose shapes are fixed.

Some are absent for their backward pass, such as `prod` and `cumprod`, which pick out the zeros.
"""
_FILLING = _names("fill.Tensor masked_fill.Tensor")
"""Operations that fail on a value which does not fit the type of the tensor that it fills."""
_DIVIDING = _names("div floor_divide fmod remainder")
_ALONG_AN_AXIS = _names("gather index_select scatter scatter_add")
_INDEXING = _ALONG_AN_AXIS | _names("embedding index.Tensor index_put one_hot")
_WITH_PLACES = _names("max.dim min.dim sort topk")
"""Operations that give values, and then the places of those along an axis."""
_MONOTONE: dict[str, Callable[[int, int], int]] = {
    "add": operator.add,
    "sub": operator.sub,
    "rsub": lambda own, other: other - own,
    "mul": operator.mul,
    "maximum": max,
    "minimum": min,
}
"""Arithmetic that is monotone in each argument, so that its extremes lie at the bounds."""
_UNTRACED = (
    "the network's own Python code, which has no usable trace (it may branch on values, read one "
    "as .item() does, size an array by them as nonzero does, or have a backward pass of its own)"
)


class _Bounds(NamedTuple):
    """The least and the greatest whole number that a tensor can hold."""

    low: int
    high: int

    def lie_within(self, low: int, high: int) -> bool:
        return low <= self.low and self.high <= high


def value_dependent_operations(path: GradientBackend, inputs: Inputs, example: Tensor) -> list[str]:
    """Describe each operation of a path that is not known to work alike on all values.

    Args:
        path: The way in which the network runs on records.
        inputs: The schema's inputs. A site leaves out any record that exceeds their vocabularies.
        example: A batch of one synthetic record, on which the network's constants are worked out.
    """
    if not isinstance(path, Layered):
        return [_UNTRACED]
    trace, known = path.trace, _Knowledge()
    values: dict[fx.Node, Any] = dict(trace.tensors)
    values |= zip(trace.inputs, path.called.arguments(example), strict=True)
    for node, spec in zip(trace.inputs, inputs.arrays, strict=True):
        if spec.vocabulary:
            known.narrow(node, _Bounds(0, spec.vocabulary - 1))
    trained = {id(parameter) for parameter in path.trained}
    for node, tensor in trace.tensors.items():
        if id(tensor) not in trained:
            known.add_constant(node, tensor)
    found = []
    for node in trace.operations:
        with torch.no_grad():
            values[node] = alone(node)(*(values[each] for each in node.all_input_nodes))
        if known.is_constant(node):
            known.add_constant(node, values[node])
            continue
        doubt = known.doubt_about(node)
        if doubt:
            found.append(f"{_described(node)}, {doubt}")
        else:
            known.narrow(node, known.result_of(node))
    return found


class _Knowledge:
    """What holds of a trace's values for every record, every seed and all trained weights."""

    def __init__(self) -> None:
        self._constants: set[fx.Node] = set()
        self._bounds: dict[fx.Node, _Bounds] = {}

    def is_constant(self, node: fx.Node) -> bool:
        """Whether an operation always gives the same. Having worked once, it then always works."""
        if node.target is not operator.getitem:
            is_torchs = getattr(node.target, "namespace", None) == "aten"
            is_random = torch.Tag.nondeterministic_seeded in getattr(node.target, "tags", ())
            if not is_torchs or is_random or _is_in(node, _UNINITIALISED):
                return False
        return _is_in(node, _OF_SHAPE_ALONE) or self._constants.issuperset(node.all_input_nodes)

    def add_constant(self, node: fx.Node, value: object) -> None:
        self._constants.add(node)
        if isinstance(value, Tensor) and value.numel() and _limits(node):
            self.narrow(node, _Bounds(int(value.min()), int(value.max())))

    def narrow(self, node: fx.Node, bounds: _Bounds | None) -> None:
        """Note a node's bounds, unless it holds fractions, or could overflow and wrap around."""
        limits = _limits(node)
        if bounds and limits and bounds.lie_within(*limits):
            self._bounds[node] = bounds

    def bounds_of(self, argument: object) -> _Bounds | None:
        """The bounds of a tensor of whole numbers, or of one such number. Others have none."""
        if isinstance(argument, fx.Node):
            return self._bounds.get(argument) or _limits(argument)
        return _Bounds(argument, argument) if isinstance(argument, int) else None

    def doubt_about(self, node: fx.Node) -> str | None:
        """Why an operation may not work on all values, or None if it does."""
        if node.target in (operator.getitem, mask_for) or _is_in(node, _TOTAL):
            return None
        if _is_in(node, _UNINITIALISED) and not _limits(node):
            return None
        if _is_in(node, _DIVIDING):
            limits = _limits(node)
            is_safe = not limits or self._lies_within(node.args[1], 1, limits.high)
            return None if is_safe else "which divides whole numbers by one that may be zero"
        if _is_in(node, _INDEXING):
            return None if self._indexes_safely(node) else "whose index may be out of range"
        if _is_in(node, _FILLING) and arguments_of(node)["value"] in self._constants:
            return None
        return "which is not known to work on all values"

    def result_of(self, node: fx.Node) -> _Bounds | None:
        """The bounds of what a safe operation gives, where they follow from its arguments'."""
        if node.target is operator.getitem:
            return self._item(*node.args)
        limits = _limits(node)
        if not limits:
            return None
        name, call = _name(node), arguments_of(node)
        if name in ("argmax", "argmin", "argsort"):
            return _Bounds(0, _length(call["self"], call["dim"]) - 1)
        if name == "one_hot":
            return _Bounds(0, 1)
        if name in ("cat", "concat", "stack"):
            return self._hull(call["tensors"])
        if name == "where":
            return self._hull([call["self"], call["other"]])
        if name == "masked_fill":
            return self._hull([call["self"], call["value"]])
        own = self.bounds_of(node.args[0])
        if _is_in(node, _REARRANGING) or name in ("embedding", "gather", "index", "index_select"):
            return own
        # An argument of a wider type would wrap around before the arithmetic.
        do_fit = all(self._lies_within(each, *limits) for each in node.all_input_nodes)
        return self._arithmetic(name, call, own) if own and do_fit else None

    def _arithmetic(self, name: str, call: dict[str, Any], own: _Bounds) -> _Bounds | None:
        if name in ("sum", "cumsum"):
            axes = [call["dim"]] if name == "cumsum" else call.get("dim") or [None]
            terms = math.prod(_length(call["self"], axis) for axis in axes)
            return _Bounds(min(0, terms * own.low), max(0, terms * own.high))
        if name in ("clamp", "clamp_max", "clamp_min", "clip"):
            for key, pick in (("min", max), ("max", min)):
                if call.get(key) is not None:
                    limit = self.bounds_of(call[key])
                    if not limit:
                        return None
                    own = _Bounds(pick(own.low, limit.low), pick(own.high, limit.high))
            return own
        other = self.bounds_of(call.get("other"))
        if not other or call.get("alpha", 1) != 1:
            return None
        if name == "remainder":
            return _Bounds(0, other.high - 1)
        is_floor = name == "floor_divide" or call.get("rounding_mode") == "floor"
        combine = operator.floordiv if is_floor else _MONOTONE.get(name)
        if combine is None:
            return None
        corners = [combine(left, right) for left in own for right in other]
        return _Bounds(min(corners), max(corners))

    def _item(self, source: Any, place: Any) -> _Bounds | None:
        if _is_in(source, _WITH_PLACES) and place == 1:
            call = arguments_of(source)
            return _Bounds(0, _length(call["self"], call["dim"]) - 1)
        return (
            self.bounds_of(source.args[0]) if _is_in(source, _REARRANGING | _WITH_PLACES) else None
        )

    def _hull(self, arguments: Sequence[object]) -> _Bounds | None:
        each = [bounds for bounds in map(self.bounds_of, arguments) if bounds]
        if len(each) < len(arguments):
            return None
        return _Bounds(min(bounds.low for bounds in each), max(bounds.high for bounds in each))

    def _indexes_safely(self, node: fx.Node) -> bool:
        name, call = _name(node), arguments_of(node)
        if name == "embedding":  # A sparse gradient has a row for each token that is no padding.
            rows = _length(call["weight"], 0)
            return not call["sparse"] and self._lies_within(call["indices"], 0, rows - 1)
        if name == "one_hot":
            return self._lies_within(call["self"], 0, call["num_classes"] - 1)
        if _is_in(node, _ALONG_AN_AXIS):
            return self._lies_within(call["index"], 0, _length(call["self"], call["dim"]) - 1)
        indices = [index for index in call["indices"] if index is not None]
        if self._constants.issuperset(indices):
            return True
        # A mask picks as many entries as it has ones.
        if any(index.meta["val"].dtype in (torch.bool, torch.uint8) for index in indices):
            return False
        return all(
            index is None or self._lies_within(index, -length, length - 1)
            for index, length in zip(call["indices"], shape_of(call["self"]), strict=False)
        )

    def _lies_within(self, argument: object, low: int, high: int) -> bool:
        bounds = self.bounds_of(argument)
        return bounds is not None and bounds.lie_within(low, high)


def _limits(node: fx.Node) -> _Bounds | None:
    """The bounds of a node's type, if that is one of whole numbers."""
    value = node.meta.get("val")
    if not isinstance(value, Tensor) or value.is_floating_point() or value.is_complex():
        return None
    if value.dtype is torch.bool:
        return _Bounds(0, 1)
    return _Bounds(torch.iinfo(value.dtype).min, torch.iinfo(value.dtype).max)


def _length(node: fx.Node, axis: int | None) -> int:
    """The length of a node's tensor along an axis, or without one its number of entries."""
    shape = shape_of(node)
    return math.prod(shape) if axis is None or not shape else shape[axis]


def _name(node: fx.Node) -> str:
    return str(node.target).removeprefix("aten.").rpartition(".")[0]


def _is_in(node: fx.Node, names: frozenset[str]) -> bool:
    if getattr(node.target, "namespace", None) != "aten":
        return False
    return _name(node) in names or str(node.target).removeprefix("aten.") in names


def _described(node: fx.Node) -> str:
    """An operation's name, with that of the innermost layer that calls it."""
    layers = [name for name, _ in node.meta.get("nn_module_stack", {}).values()]
    layer = layers[-1].removeprefix("module").removeprefix(".") if layers else ""
    return f"{_name(node)} in the layer {layer!r}" if layer else _name(node)
