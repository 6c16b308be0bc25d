"""Finds a network's operations whose success or output shape can depend on a record's values.

Finding the records on which a network fails takes many extra passes, and the deadline by which a
deployed site must reply does not allow for them. The coordinator chooses the weights, and so can
choose which records fail. A late reply would then reveal that such a record is present.

Every operation that is not known to be safe is reported. A floating-point value that depends on a
record or a trained weight is assumed to be anything, including infinite or NaN. Only integers have
bounds, which are propagated from the schema's vocabularies and the network's constants.
"""

import math
import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx

from flower_raco.core.gradients.backend import GradientBackend
from flower_raco.core.gradients.batching import as_traced
from flower_raco.core.gradients.layered import Layered
from flower_raco.core.gradients.tracing import (
    arguments_of,
    described,
    dropout_mask,
    name_of,
    shape_of,
)
from flower_raco.core.spec.inputs import Inputs


def _names(text: str) -> frozenset[str]:
    """Split a text into names of torch operations. `a.b` is one overload, and `a` is all."""
    return frozenset(text.split())


_REARRANGING = _names(
    """
    _to_copy _unsafe_view alias amax amin chunk clone contiguous detach diagonal expand expand_as
    flatten flip lift_fresh_copy movedim narrow.default permute repeat repeat_interleave.self_int
    reshape roll select slice split split_with_sizes squeeze swapaxes t tile transpose unbind
    type_as unflatten unfold unsqueeze view.default view_as
    """
)
"""Operations that only rearrange or select entries of their first argument, so keep its range."""
_USING_ONLY_SHAPE = _names("full_like new_full new_ones new_zeros ones_like zeros_like")
"""Operations that read only their input's shape, so that their result is a constant."""
_UNINITIALISED = _names("empty empty_like empty_strided new_empty")
"""Operations whose result holds whatever was in memory before."""
_ALWAYS_SAFE = _REARRANGING | _names(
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

Some operations are not listed because of their backward pass. For example, the backward pass of
`prod` and `cumprod` searches for zeros.
"""
_FILLING = _names("fill.Tensor masked_fill.Tensor")
"""Operations that fail if the fill value does not fit the tensor's data type."""
_DIVIDING = _names("div floor_divide fmod remainder")
"""Operations that fail if an integer is divided by zero."""
_ALONG_AN_AXIS = _names("gather index_select scatter scatter_add")
_INDEXING = _ALONG_AN_AXIS | _names("embedding index.Tensor index_put one_hot")
"""Operations that fail if an index is out of range."""
_WITH_INDICES = _names("max.dim min.dim sort topk")
"""Operations that return two tensors: some values, and their indices along an axis."""
_MONOTONE: dict[str, Callable[[int, int], int]] = {
    "add": operator.add,
    "sub": operator.sub,
    "rsub": lambda own, other: other - own,
    "mul": operator.mul,
    "maximum": max,
    "minimum": min,
}
"""Arithmetic that is monotone in each argument, so is extreme at the ends of their ranges."""
_UNTRACED = (
    "the network's own Python code, which has no usable trace to check (perhaps it branches on "
    "values, calls .item(), sizes an array by values like nonzero, or has a custom backward pass)"
)


class _Bounds(NamedTuple):
    """The smallest and the largest integer that a tensor can hold."""

    low: int
    high: int


def value_dependent_operations(
    backend: GradientBackend, inputs: Inputs, record: Tensor
) -> list[str]:
    """List a network's operations whose success or output shape may depend on a record's values.

    Args:
        backend: The backend that runs the network. Only `Layered` can be analysed, since it has the
            network's operations as a list (a trace).
        inputs: The schema's inputs. A site leaves out any record with a token outside an input's
            vocabulary, so tokens are known to be in range.
        record: A batch of one synthetic record, which is used to compute the network's constants.

    Returns:
        For each such operation, a phrase with its name, its layer and the reason.
    """
    if not isinstance(backend, Layered):
        return [_UNTRACED]
    trace, known = backend.trace, _Knowledge()
    values: dict[fx.Node, Any] = dict(trace.tensors)
    values |= zip(trace.inputs, backend.network.arguments(record), strict=True)
    for node, spec in zip(trace.inputs, inputs.arrays, strict=True):
        if spec.vocabulary:
            known.narrow(node, _Bounds(0, spec.vocabulary - 1))
    trained = {id(parameter) for parameter in backend.trained}
    for node, tensor in trace.tensors.items():
        if id(tensor) not in trained:
            known.add_constant(node, tensor)
    found = []
    for node in trace.operations:
        with torch.no_grad():
            values[node] = as_traced(node)(*(values[each] for each in node.all_input_nodes))
        if known.is_constant(node):
            known.add_constant(node, values[node])
        elif risk := known.risk_of(node):
            found.append(f"{described(node)}, {risk}")
        else:
            known.narrow(node, known.result_bounds(node))
    return found


class _Knowledge:
    """What is known about a traced network's tensors: which are constant, and integers' ranges.

    This holds for all records, seeds and weights.
    """

    def __init__(self) -> None:
        self._constants: set[fx.Node] = set()
        self._bounds: dict[fx.Node, _Bounds] = {}

    def is_constant(self, node: fx.Node) -> bool:
        """Return whether an operation's result is the same for all records, seeds and weights.

        Such an operation has already worked once, so no record can make it fail.
        """
        if node.target is not operator.getitem:
            is_built_in = getattr(node.target, "namespace", None) == "aten"
            is_random = torch.Tag.nondeterministic_seeded in getattr(node.target, "tags", ())
            if not is_built_in or is_random or _is_in(node, _UNINITIALISED):
                return False
        return _is_in(node, _USING_ONLY_SHAPE) or self._constants.issuperset(node.all_input_nodes)

    def add_constant(self, node: fx.Node, value: object) -> None:
        """Record that a node always has this value."""
        self._constants.add(node)
        if isinstance(value, Tensor) and value.numel() and _type_range(node):
            self.narrow(node, _Bounds(int(value.min()), int(value.max())))

    def narrow(self, node: fx.Node, bounds: _Bounds | None) -> None:
        """Store the range of a node's integers, unless they could overflow. Floats are ignored."""
        limits = _type_range(node)
        if bounds and limits and limits.low <= bounds.low and bounds.high <= limits.high:
            self._bounds[node] = bounds

    def bounds_of(self, argument: object) -> _Bounds | None:
        """Return the lowest and highest value of an integer tensor or an int, or else None."""
        if isinstance(argument, fx.Node):
            return self._bounds.get(argument) or _type_range(argument)
        return _Bounds(argument, argument) if isinstance(argument, int) else None

    def risk_of(self, node: fx.Node) -> str | None:
        """Return the reason why an operation may fail on some values, or None if it cannot."""
        if node.target in (operator.getitem, dropout_mask) or _is_in(node, _ALWAYS_SAFE):
            return None
        if _is_in(node, _UNINITIALISED) and not _type_range(node):
            return None
        if _is_in(node, _DIVIDING):
            limits = _type_range(node)
            is_safe = not limits or self._lies_within(node.args[1], 1, limits.high)
            return None if is_safe else "which is an integer division whose divisor may be zero"
        if _is_in(node, _INDEXING):
            return None if self._indexes_safely(node) else "whose index may be out of range"
        if _is_in(node, _FILLING) and arguments_of(node)["value"] in self._constants:
            return None
        return "which is not known to work on all values"

    def result_bounds(self, node: fx.Node) -> _Bounds | None:
        """Return the range of a safe operation's integer result, if its arguments imply one."""
        if node.target is operator.getitem:
            return self._item(*node.args)
        limits = _type_range(node)
        if not limits:
            return None
        name, call = name_of(node), arguments_of(node)
        if name in ("argmax", "argmin", "argsort"):
            return _Bounds(0, _length(call["self"], call["dim"]) - 1)
        if name == "one_hot":
            return _Bounds(0, 1)
        if name in ("cat", "concat", "stack"):
            return self._covering(call["tensors"])
        if name == "where":
            return self._covering([call["self"], call["other"]])
        if name == "masked_fill":
            return self._covering([call["self"], call["value"]])
        own = self.bounds_of(node.args[0])
        if _is_in(node, _REARRANGING) or name in ("embedding", "gather", "index", "index_select"):
            return own
        # An argument of a wider type would wrap around before the arithmetic.
        do_fit = all(self._lies_within(each, *limits) for each in node.all_input_nodes)
        return self._arithmetic(name, call, own) if own and do_fit else None

    def _arithmetic(self, name: str, call: dict[str, Any], own: _Bounds) -> _Bounds | None:
        """Return the range of an integer operation's result, or None if it is unknown.

        `name` is the operation, `call` has its arguments by name, and `own` is the range of the
        first.
        """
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

    def _item(self, source: Any, index: Any) -> _Bounds | None:
        """Return the integer range of output `index` of the multi-output operation `source`."""
        if _is_in(source, _WITH_INDICES) and index == 1:
            call = arguments_of(source)
            return _Bounds(0, _length(call["self"], call["dim"]) - 1)
        keeps_values = _is_in(source, _REARRANGING | _WITH_INDICES)
        return self.bounds_of(source.args[0]) if keeps_values else None

    def _covering(self, arguments: Sequence[object]) -> _Bounds | None:
        """Return the range that covers all the arguments, or None if any is not an integer."""
        each = [bounds for bounds in map(self.bounds_of, arguments) if bounds]
        if len(each) < len(arguments):
            return None
        return _Bounds(min(bounds.low for bounds in each), max(bounds.high for bounds in each))

    def _indexes_safely(self, node: fx.Node) -> bool:
        """Return whether an indexing operation always stays in range, and has a fixed size."""
        name, call = name_of(node), arguments_of(node)
        if name == "embedding":  # A sparse gradient's size depends on how many tokens are padding.
            rows = _length(call["weight"], 0)
            return not call["sparse"] and self._lies_within(call["indices"], 0, rows - 1)
        if name == "one_hot":
            return self._lies_within(call["self"], 0, call["num_classes"] - 1)
        if _is_in(node, _ALONG_AN_AXIS):
            return self._lies_within(call["index"], 0, _length(call["self"], call["dim"]) - 1)
        indices = [index for index in call["indices"] if index is not None]
        if self._constants.issuperset(indices):
            return True
        # With a boolean mask, the result's size depends on the mask's values.
        if any(index.meta["val"].dtype in (torch.bool, torch.uint8) for index in indices):
            return False
        return all(
            index is None or self._lies_within(index, -length, length - 1)
            for index, length in zip(call["indices"], shape_of(call["self"]), strict=False)
        )

    def _lies_within(self, argument: object, low: int, high: int) -> bool:
        bounds = self.bounds_of(argument)
        return bounds is not None and low <= bounds.low and bounds.high <= high


def _type_range(node: fx.Node) -> _Bounds | None:
    """Return the range of a node's data type, or None if it is not an integer or a boolean."""
    value = node.meta.get("val")
    if not isinstance(value, Tensor) or value.is_floating_point() or value.is_complex():
        return None
    if value.dtype is torch.bool:
        return _Bounds(0, 1)
    return _Bounds(torch.iinfo(value.dtype).min, torch.iinfo(value.dtype).max)


def _length(node: fx.Node, axis: int | None) -> int:
    """Return a tensor's length along an axis, or its number of entries if the axis is None."""
    shape = shape_of(node)
    return math.prod(shape) if axis is None or not shape else shape[axis]


def _is_in(node: fx.Node, names: frozenset[str]) -> bool:
    """Return whether a node calls one of torch's built-in operations with one of these names."""
    is_built_in = getattr(node.target, "namespace", None) == "aten"
    return is_built_in and (
        name_of(node) in names or str(node.target).removeprefix("aten.") in names
    )
