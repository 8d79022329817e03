"""The trace behind ``vmap``. Its values have a batch axis in front, which the function does not see."""

from collections.abc import Callable, Sequence
from typing import Any, ClassVar

from ..compiler.compile import is_large
from ..frontend.array import with_namespace
from ..ir.batching import BatchedCall, arranged, stretched
from ..ir.errors import GradientError, instead_of_scipy
from ..ir.primitive import Primitive, Rule
from ..ir.trace import (
    Trace,
    Tracer,
    backend_among,
    bind,
    dtype_of,
    each_result,
    is_differentiated,
    layers,
    same_sequence,
)
from ..primitives.calls import CALL, CHECKPOINT, CUSTOM_VJP, LIBRARY, Custom
from ..primitives.items import GETITEM
from ..primitives.shapes import CONCAT
from .loops_recording import StepTrace
from .tape import zeros


class BatchTracer(Tracer):
    """One example of a batch."""

    __slots__ = ()


def _differs(what: str) -> GradientError:
    return GradientError(
        f"{what} needs one value, but under vmap there is one for each example. {instead_of_scipy()}"
        "Compute with the functions of pt.array_namespace(x), and use xp.where in place of an if"
    )


def _mapped(function: Callable[..., Any], mapped: Sequence[bool]) -> Callable[..., Any]:
    """Map a function over the values that have a batch axis. All its results get one."""

    def batched(*values: Any) -> Any:
        trace = BatchTrace(values[list(mapped).index(True)].shape[0])
        return each_result(trace.batched, function(*trace.tracers(values, mapped)))

    return batched


class BatchTrace(Trace):
    """One run of a function on a batch of examples."""

    batches = confined = True
    #: ``rule(trace, operands, *params)`` for each loop. Such a rule needs this class, so it is added later.
    loop_rules: ClassVar[dict[Primitive, Rule]] = {}

    def __init__(self, size: int) -> None:
        super().__init__()
        self.size = size
        #: The custom derivative that is running on a batch of its own, and must not meet this one.
        self._inside: str | None = None

    def tracer(self, value: Any) -> BatchTracer:
        """Return one example of a value that has the batch axis in front."""
        x = BatchTracer()
        x.wrap(self, value)
        x.shape = value.shape[1:]
        return x

    def tracers(self, values: Sequence[Any], mapped: Sequence[bool]) -> list[Any]:
        """The same for those of some values that are ``mapped``."""
        return [self.tracer(x) if each else x for x, each in zip(values, mapped, strict=True)]

    def owns(self, x: Any) -> bool:
        """Whether a value differs between this trace's examples."""
        return type(x) is BatchTracer and x.trace is self

    def batched(self, x: Any) -> Any:
        """Return a value for the whole batch."""
        return x.value if self.owns(x) else stretched(x, (self.size, *x.shape))

    def lower(self, x: Any, reader: str, smooth: bool) -> Any:
        raise _differs(reader.rstrip(",").partition(", or a function")[0] or "This call")

    def process_primitive(
        self, primitive: Primitive, args: Sequence[Any], dtype: str, params: tuple[Any, ...]
    ) -> Any:
        if not self.open:
            raise GradientError("a value from inside vmap is used after it has returned; return it instead")
        if self._inside:
            raise GradientError(
                f"custom_vjp: {self._inside}: it uses a traced value that is not an argument; "
                "pass that value as one"
            )
        if primitive in self.loop_rules:
            return self.loop_rules[primitive](self, args, *params)
        mapped = list(map(self.owns, args))
        values = [x.value if each else x for x, each in zip(args, mapped, strict=True)]
        call = BatchedCall(primitive, values, mapped, dtype, self.size)
        if primitive.kind == "call":
            return self._call(call, args, params)
        result = primitive.portable if primitive.batch is None else primitive.batch(call, *params)
        if callable(result):
            return with_namespace(backend_among(args), result, *args, *params)
        return each_result(self.tracer, self._loop(call, params) if result is None else result)

    def _call(self, call: BatchedCall, args: Sequence[Any], params: tuple[Any, ...]) -> Any:
        primitive, values, mapped, inner = call.primitive, call.args, tuple(call.mapped), params[0]
        if primitive is CHECKPOINT:
            count = params[1]
            if not any(mapped[:count]):
                return tuple(args[count:])
            derived = inner.derived("vmap", _mapped(inner.function, mapped[:count]))
            result = call.again([*values[:count], *map(self.batched, args[count:])], derived, count)
            # A result that is the same for every example stays so, or a branch on it would fail.
            pairs = zip(result, mapped[count:], args[count:], strict=True)
            return tuple([self.tracer(y) if each else known for y, each, known in pairs])
        if primitive is CALL:
            if not is_large(inner, values):
                return inner.function(*args)
            result = call.again(values, inner.derived("vmap", _mapped(inner.function, mapped), mapped))
            return each_result(self.tracer, result)
        autograd = backend_among(values).autograd
        # A carry may gain a derivative at a later step than the one that is recorded.
        in_loop = any(isinstance(each.trace, StepTrace) for x in values for each in layers(x))
        if not any(map(is_differentiated, values)) and autograd is None and not in_loop:
            return inner.function(*args)
        self._inside = inner.name
        try:
            return each_result(self.tracer, bind(CUSTOM_VJP, call.all_mapped(), "", _batched_custom(inner)))
        finally:
            self._inside = None

    def _loop(self, call: BatchedCall, params: tuple[Any, ...]) -> Any:
        """Run a primitive on each example in turn."""

        def example(index: int) -> list[Any]:
            return [
                x
                if not mapped
                else bind(GETITEM, (x,), dtype_of(x), (index, ...))
                if self.size
                else zeros(backend_among([x]), x.shape[1:], dtype_of(x), x)
                for x, mapped in zip(call.args, call.mapped, strict=True)
            ]

        def stacked(results: Sequence[Any]) -> Any:
            if len({y.shape for y in results}) > 1:
                raise _differs(f"The shape of what {params[0] if library else call.primitive} gives")
            dtype = dtype_of(results[0])
            joined = bind(CONCAT, [arranged(y, (None, *range(len(y.shape)))) for y in results], dtype, 0)
            return joined if self.size else bind(GETITEM, (joined,), dtype, (slice(0),))

        library, results = call.primitive is LIBRARY, []
        for index in range(max(self.size, 1)):
            results.append(call.again(example(index), *params))
            if library and params[0].other:
                raise _differs(f"{params[0]}, which gives a {params[0].other},")
        if not isinstance(results[0], (tuple, list)):
            return stacked(results)
        columns: list[Any] = list(zip(*results, strict=True))
        for place in range(-len(call.args), 0) if library else ():  # the operands that it wrote to
            if any(y is not None for y in columns[place]):
                columns[place] = [example(i)[place] if y is None else y for i, y in enumerate(columns[place])]
        return same_sequence(results[0], [None if each[0] is None else stacked(each) for each in columns])


def _batched_custom(custom: Custom) -> Custom:
    """Return a function with a custom derivative, over a batch of every operand."""

    def forward(values: Sequence[Any], needs: tuple[bool, ...], level: int) -> Any:
        trace = BatchTrace(values[0].shape[0])
        results, residuals, backward = custom.forward(list(map(trace.tracer, values)), needs, level)
        mapped = list(map(trace.owns, residuals))

        def batched_backward(saved: Sequence[Any], cotangents: Sequence[Any]) -> Sequence[Any]:
            again = BatchTrace(trace.size)
            parts = backward(again.tracers(saved, mapped), each_result(again.tracer, list(cotangents)))
            found: Sequence[Any] = each_result(again.batched, list(parts))
            return found

        saved = [x.value if each else x for x, each in zip(residuals, mapped, strict=True)]
        return each_result(trace.batched, results), saved, batched_backward

    return Custom(
        custom.name, lambda *values: _mapped(custom.function, [True] * len(values))(*values), forward
    )
