"""Writing a model's backward pass, as further operations."""

from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace
from itertools import count
from typing import Any, Protocol

from voxtool.networks.model import (
    FLOATS,
    Call,
    Concatenation,
    Densifying,
    Elementwise,
    Model,
    Pooling,
    Value,
    parts_of,
    reads,
    writes,
)
from voxtool.networks.training import (
    BiasGradient,
    Columns,
    DenseGradient,
    LearnedConvolution,
    Normalization,
    NormalizationGradient,
    PoolingGradient,
    Training,
    Turn,
    WeightGradient,
)


class Library(Protocol):
    """Whoever made a model's `Call`s."""

    def passes_gradients(self, call: Call) -> bool:
        """Whether the call's float results depend on its sources, as far as gradients go."""

    def reverse(
        self, call: Call, given: dict[Value, Value], wanted: dict[Value, Value], gate: Value | None
    ) -> Call:
        """The call that makes the `wanted` gradients of some sources from those `given` of some results.

        While a `gate` is false, the given ones are zeros that stand for no gradient. The wanted ones must
        then be zeros too, even where the derivative is infinite.
        """


def has_gradient(operation: Any) -> bool:
    """Whether `differentiate` takes an operation. Of `Elementwise`, those are plain casts and sums."""
    if not isinstance(operation, Elementwise):
        kinds = Call, Concatenation, Densifying, LearnedConvolution, Normalization, Pooling
        return isinstance(operation, kinds)
    return operation.function in ("copy", "add") and all(
        isinstance(each, Value) and each.shape == operation.result.shape for each in operation.operands
    )


def differentiate(
    model: Model, leaves: Collection[Value], library: Library, also: Sequence[Value] = ()
) -> Training:
    """The passes that give the gradients of the `leaves`. `also` are further outputs that have none."""
    backward = _Backward(model, leaves, library)
    outputs = [each for each in dict.fromkeys(model.outputs) if each in backward.leaves_of]
    given = {each: backward.like(each) for each in outputs}
    backward.start(given)
    operations: list[Any] = [*model.operations, Turn(tuple(given.values()), (*model.outputs, *also))]
    for operation in reversed(model.operations):
        if any(each in backward.gradients for each in writes(operation)):
            operations += backward.reverse(operation)
    found = {leaf: backward.gradients[leaf] for leaf in leaves if leaf in backward.gradients}
    both = replace(model, operations=operations, outputs=list(found.values()))
    return Training(both, given, found, {each: backward.leaves_of[each] for each in outputs}, backward.gates)


class _Backward:
    def __init__(self, model: Model, leaves: Collection[Value], library: Library) -> None:
        self._library = library
        values = [
            *model.outputs,
            *(each for step in model.operations for each in (*reads(step), *writes(step))),
        ]
        self._numbers = count(1 + max(each.number for each in (model.features, *leaves, *values)))
        self._columns: set[Value] = set()
        self.gradients: dict[Value, Value] = {}
        """By value: the sum of what the operations reversed so far have sent back to it."""
        self.gates: dict[frozenset[Value], Value] = {}
        self._outputs: frozenset[Value] = frozenset()
        self._outputs_of: dict[Value, frozenset[Value]] = defaultdict(frozenset)
        """By value: the outputs from which its gradient comes."""
        self.leaves_of = {leaf: frozenset([leaf]) for leaf in leaves}
        """Only for the values that depend on any."""
        for operation in model.operations:
            found = frozenset[Value]().union(*(self.leaves_of.get(each, ()) for each in reads(operation)))
            if found and (not isinstance(operation, Call) or library.passes_gradients(operation)):
                self.leaves_of.update({each: found for each in writes(operation) if each.dtype in FLOATS})

    def start(self, given: dict[Value, Value]) -> None:
        """Take the gradients of the outputs."""
        self._outputs = frozenset(given)
        self._outputs_of.update({each: frozenset([each]) for each in given})
        self.gradients.update(given)

    def _gate(self, outputs: frozenset[Value]) -> Value | None:
        """None for all the outputs, since a backward pass has the gradient of at least one."""
        if outputs == self._outputs:
            return None
        return self.gates.setdefault(outputs, Value(next(self._numbers), "bool", 1, None, ()))

    def like(self, value: Value) -> Value:
        """A new value of the same kind."""
        return replace(value, number=next(self._numbers))

    def _wanted(self, value: Value | None) -> Value | None:
        """A new value for a gradient, if `value` needs one."""
        return self.like(value) if value is not None and value in self.leaves_of else None

    def _send(self, value: Value | None, gradient: Value | None) -> Iterator[Elementwise]:
        """Add to a value's gradient, which has that value's type."""
        if value is None or gradient is None or value not in self.leaves_of:
            return
        if earlier := self.gradients.get(value):
            yield Elementwise(total := self.like(value), "add", (earlier, gradient))
        elif gradient.dtype != value.dtype:
            yield Elementwise(total := self.like(value), "copy", (gradient,))
        else:
            total = gradient
        self.gradients[value] = total

    def reverse(self, operation: Any) -> Iterator[Any]:
        """The operations that take the gradients of this one's results back to its sources."""
        given = {each: self.gradients.pop(each) for each in writes(operation) if each in self.gradients}
        gradient = next(iter(given.values()))
        outputs = frozenset[Value]().union(*map(self._outputs_of.__getitem__, given))
        for source in reads(operation):
            self._outputs_of[source] |= outputs
        match operation:
            case LearnedConvolution():
                yield from self._convolution(operation, gradient)
            case Normalization():
                yield from self._normalization(operation, gradient)
            case Concatenation():
                for part, start in parts_of(operation):
                    if columns := self._wanted(part):
                        self._columns.add(columns)
                        yield Columns(columns, gradient, start)
                        yield from self._send(part, columns)
            case Pooling():
                if gradient in self._columns:
                    yield Elementwise(contiguous := self.like(gradient), "copy", (gradient,))
                    gradient = contiguous
                compared = (operation.source, operation.result) if "maximum" in operation.reduction else ()
                yield PoolingGradient(
                    result := self.like(operation.source),
                    gradient,
                    compared,
                    operation.step,
                    operation.reduction,
                )
                yield from self._send(operation.source, result)
            case Densifying():
                yield DenseGradient(result := self.like(operation.source), gradient, operation.axes)
                yield from self._send(operation.source, result)
            case Elementwise():
                for operand in reads(operation):
                    yield from self._send(operand, gradient)
            case Call():
                wanted = {each: self.like(each) for each in operation.sources if each in self.leaves_of}
                yield self._library.reverse(operation, given, wanted, self._gate(outputs))
                for source, result in wanted.items():
                    yield from self._send(source, result)

    def _convolution(self, conv: LearnedConvolution, gradient: Value) -> Iterator[Any]:
        """The weight gradient comes first, so that it can run beside the input gradient."""
        value, layout = conv.weights.value, conv.weights[1:]
        of_weights, of_bias, of_source = map(self._wanted, (value, conv.bias, conv.source))
        if of_weights:
            yield WeightGradient(of_weights, conv.source, gradient, *layout, conv.precision, conv.step)
        if of_bias:
            yield BiasGradient(of_bias, gradient)
        if of_source:
            earlier, self.gradients[conv.source] = self.gradients.get(conv.source), of_source
            yield conv._replace(result=of_source, source=gradient, bias=None, residual=earlier, backward=True)
        yield from self._send(value, of_weights)
        yield from self._send(conv.bias, of_bias)

    def _normalization(self, norm: Normalization, gradient: Value) -> Iterator[Any]:
        # With no activation, the residual's gradient is the result's.
        residual = None if norm.activation == "copy" else norm.residual
        of_residual = residual and self.like(residual)
        results = self.like(norm.source), self._wanted(norm.scale), self._wanted(norm.shift), of_residual
        kept = norm.source, norm.results.statistics, norm.mean is None
        yield NormalizationGradient(results, gradient, *kept, residual, norm.activation, norm.constants)
        sources = norm.source, norm.scale, norm.shift, norm.residual
        for source, result in zip(sources, (*results[:3], of_residual or gradient), strict=True):
            yield from self._send(source, result)
