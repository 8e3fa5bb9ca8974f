"""Rendering a chat template within limits of time and size.

A template is a program that comes with a model. Jinja's sandbox keeps it from the rest of the process, but
lets it loop or allocate without end. So every loop, call and operator reports to a `_Meter`, and the few
operations that can make a huge value in one step are estimated before they run.
"""

import functools
import json
import re
import time
from collections.abc import Callable, Iterable, Iterator, MappingView
from contextlib import contextmanager
from contextvars import ContextVar
from datetime import datetime
from typing import Any, NoReturn

import jinja2.ext
import jinja2.sandbox
import jinja2.visitor
from jinja2 import nodes

from gptcli.errors import InputError

LONGEST_TEMPLATE = 200_000  # characters; published ones have up to 20,000
_ITEM_SIZE = 8  # what an item of a list counts for, in characters
_LARGEST_NUMBER_BITS = 4096
# No chat needs these, and their cost is hard to foresee.
_REMOVED_FILTERS = ("pprint", "striptags", "urlize", "wordwrap", "xmlattr")
_REMOVED_METHODS = ("encode", "to_bytes", "translate", "striptags")
_LOOPING_FILTERS = ("map", "select", "reject", "selectattr", "rejectattr", "sum", "unique", "groupby", "sort")
_TAKES_A_WIDTH = ("center", "ljust", "rjust", "zfill", "batch", "slice", "round", "tojson")
_CONTAINERS = (list, tuple, dict, set, MappingView)


def render(template: str, variables: dict[str, Any]) -> str:
    compiled = compile_template(template)
    try:
        with _metering(variables) as meter:
            return meter.count(compiled.render(variables))
    except Exception as error:  # a program can fail in any way
        raise InputError(f"The chat template failed on this conversation: {error}") from error


@functools.lru_cache(maxsize=4)  # each prompt of a batch asks for it
def compile_template(template: str) -> jinja2.Template:
    if len(template) > LONGEST_TEMPLATE:
        raise InputError(f"The chat template is longer than the limit of {LONGEST_TEMPLATE:,} characters.")
    environment = _Environment()
    try:
        with _metering({}):  # Jinja works out constant expressions while it compiles
            tree = _AddMetering().visit(environment.parse(template))
            return environment.from_string(tree.set_environment(environment))
    except (jinja2.TemplateError, RecursionError, SyntaxError, ValueError, MemoryError) as error:
        raise InputError(f"The chat template is not valid Jinja: {error}") from error


class _Meter:
    """The budget of time and text for one rendering. A longer conversation is allowed more."""

    def __init__(self, variables: dict[str, Any]) -> None:
        self._known_sizes: dict[int, int] = {}  # of the inputs, which outlive the rendering and cannot change
        messages = len(variables.get("messages", ()))
        self._largest = (1 << 20) + 16 * self._measure_input(variables)
        self._characters_left = (64 + messages) * self._largest
        self._seconds = min(1 + (messages / 200) ** 2, 60)  # some look at all turns for each one
        self._wall_deadline = time.monotonic() + self._seconds
        self._cpu_deadline = time.thread_time() + self._seconds

    def tick(self) -> None:
        # Only this thread's own time counts, so a busy machine refuses nothing. That clock is slower to read.
        if time.monotonic() > self._wall_deadline and time.thread_time() > self._cpu_deadline:
            raise jinja2.TemplateError(f"it was still running at its limit of {self._seconds:.0f} s.")

    def allow(self, size: int) -> None:
        if size > self._largest or self._characters_left < 0:
            raise jinja2.TemplateError(f"it makes more text than its limit of {self._largest:,} characters.")

    def count(self, value: Any) -> Any:
        size = len(value) if type(value) is str else self.size(value)
        self._characters_left -= size
        self.allow(size)
        self.tick()
        return value

    def size(self, value: Any) -> int:
        """A value's approximate size in characters. A list that is held twice counts twice."""
        if isinstance(value, str | range):
            return len(value)
        if isinstance(value, int):
            return value.bit_length() // 3
        if not isinstance(value, _CONTAINERS):
            return 0
        if (total := self._known_sizes.get(id(value))) is None:
            total = 0
            for item in _items(value):
                total += _ITEM_SIZE + self.size(item)
                self.allow(total)
        return total

    def _measure_input(self, value: Any) -> int:
        if not isinstance(value, _CONTAINERS):
            return self.size(value)
        total = self._known_sizes[id(value)] = sum(_ITEM_SIZE + self._measure_input(i) for i in _items(value))
        return total


_meter: ContextVar[_Meter] = ContextVar("meter")


@contextmanager
def _metering(variables: dict[str, Any]) -> Iterator[_Meter]:
    token = _meter.set(meter := _Meter(variables))
    try:
        yield meter
    finally:
        _meter.reset(token)


def _items(container: Any) -> Iterable[Any]:
    return (*container, *container.values()) if isinstance(container, dict) else container


def _predicted_size(name: str, subject: Any, arguments: list[Any]) -> int:
    """An upper bound for the filters and string methods whose result can dwarf what they are given."""
    size = _meter.get().size
    if name in ("format", "format_map"):
        pattern = str(subject)
        if re.search(r"[%)][-+ #0-9.]*\*|\{[^{}]*:[^{}]*\{", pattern):
            raise jinja2.TemplateError("it takes the width of a format from an argument.")
        widest = max((int(digits.lstrip("0")[:18] or 0) for digits in re.findall(r"\d+", pattern)), default=0)
        return (pattern.count("%") + pattern.count("{")) * (widest + max(map(size, arguments), default=0))
    if not arguments:
        return 0
    if name in _TAKES_A_WIDTH or name in ("indent", "expandtabs"):
        width = max(abs(item) if isinstance(item, int) else size(item) for item in arguments)
        return width if name in _TAKES_A_WIDTH else width * (1 + len(re.findall(r"[^\S ]", str(subject))))
    if name == "replace" and len(arguments) > 1:
        return max(str(subject).count(str(old)) * size(new) for old, new in (arguments[:2], arguments[1::-1]))
    if name in ("strip", "lstrip", "rstrip", "trim"):  # its work, which is the product of the two lengths
        return size(subject) * size(arguments[0]) // 1024
    return 0


def _metered_filter(name: str, function: Callable[..., Any]) -> Callable[..., Any]:
    first = int(hasattr(function, "jinja_pass_arg"))  # some take Jinja's context before their subject

    @functools.wraps(function)
    def metered(*arguments: Any, **named: Any) -> Any:
        meter, subject, rest = _meter.get(), arguments[first], arguments[first + 1 :]
        given = [*rest, *named.values()]
        if name == "join":
            subject = list(subject)
            meter.allow(meter.size(subject) + len(subject) * meter.size(given))
        elif name in _LOOPING_FILTERS and subject:
            subject = map(meter.count, subject)
        else:
            meter.allow(_predicted_size(name, subject, given))
        return meter.count(function(*arguments[:first], subject, *rest, **named))

    return metered


class _Namespace(jinja2.utils.Namespace):
    def __repr__(self) -> str:
        return "<Namespace>"  # Jinja's own spells out contents that the meter cannot see


class _GenerationTag(jinja2.ext.Extension):
    """The {% generation %} tag, which marks answers for transformers. We find them without it."""

    tags = {"generation"}  # noqa: RUF012 (as jinja2 declares it)

    def parse(self, parser: jinja2.parser.Parser) -> list[nodes.Node]:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


class _Environment(jinja2.sandbox.ImmutableSandboxedEnvironment):
    """The settings and helpers that templates written for transformers expect, all metered."""

    intercepted_binops = frozenset({"+", "*", "**", "%"})

    def __init__(self) -> None:
        extensions = [jinja2.ext.loopcontrols, _GenerationTag]
        super().__init__(trim_blocks=True, lstrip_blocks=True, optimized=False, extensions=extensions)
        filters = {name: function for name, function in self.filters.items() if name not in _REMOVED_FILTERS}
        filters["tojson"] = _to_json
        self.filters = {name: _metered_filter(name, function) for name, function in filters.items()}
        # A filter that takes the context is never folded into a constant.
        self.filters["_count"] = jinja2.pass_context(lambda _, value: _meter.get().count(value))
        del self.globals["lipsum"]
        self.globals["namespace"] = _Namespace
        self.globals["raise_exception"] = _raise_exception
        self.globals["strftime_now"] = lambda pattern: datetime.now().strftime(pattern)

    def is_safe_attribute(self, obj: Any, attr: str, value: Any) -> bool:
        return attr not in _REMOVED_METHODS and super().is_safe_attribute(obj, attr, value)

    def call(self, context: jinja2.runtime.Context, function: Any, /, *arguments: Any, **named: Any) -> Any:
        meter = _meter.get()
        given = [
            *arguments,
            *(value for key, value in named.items() if key not in ("_loop_vars", "_block_vars")),
        ]
        meter.allow(meter.size(given))
        method = getattr(function, "__wrapped__", function)  # the sandbox wraps `str.format`
        if isinstance(text := getattr(method, "__self__", None), str):
            if method.__name__ == "join" and arguments:
                arguments = (list(arguments[0]),)
                meter.allow(meter.size(arguments) + len(arguments[0]) * len(text))
            meter.allow(_predicted_size(method.__name__, text, given))
        return meter.count(super().call(context, function, *arguments, **named))

    def call_binop(self, context: jinja2.runtime.Context, operator: str, left: Any, right: Any) -> Any:
        meter = _meter.get()
        if operator == "%" and isinstance(left, str):
            meter.allow(_predicted_size("format", left, [right]))
        elif operator in ("*", "**") and isinstance(left, int) and isinstance(right, int):
            bits = left.bit_length() * right if operator == "**" else left.bit_length() + right.bit_length()
            if bits > _LARGEST_NUMBER_BITS:
                raise jinja2.TemplateError(
                    f"it makes a number past the limit of {_LARGEST_NUMBER_BITS} bits."
                )
        elif operator == "*":
            repeated, times = (left, right) if isinstance(right, int) else (right, left)
            meter.allow(meter.size(repeated) * times if isinstance(times, int) else 0)
        return meter.count(super().call_binop(context, operator, left, right))


class _AddMetering(jinja2.visitor.NodeTransformer):
    """Adds metering where the sandbox has no hook: loops, output, `~`, slices, comparisons and lists."""

    def generic_visit(self, node: nodes.Node, *arguments: Any, **named: Any) -> nodes.Node:
        super().generic_visit(node)
        if isinstance(node, nodes.For):
            node.body.insert(
                0, nodes.ExprStmt(_counted(nodes.Const(0, lineno=node.lineno)), lineno=node.lineno)
            )
            node.test = node.test and _counted(node.test)
        elif isinstance(node, nodes.Output | nodes.Concat):
            node.nodes = [_counted(part) for part in node.nodes]
        if (
            isinstance(node, nodes.List | nodes.Dict | nodes.Concat | nodes.Compare | nodes.Test)
            or (isinstance(node, nodes.Tuple) and node.ctx == "load")
            or (isinstance(node, nodes.Getitem) and isinstance(node.arg, nodes.Slice))
        ):
            return _counted(node)
        return node


def _counted(node: nodes.Node) -> nodes.Expr:
    return nodes.Filter(node, "_count", [], [], None, None, lineno=node.lineno)


def _to_json(value: Any, **style: Any) -> str:
    """The `tojson` filter, metered piece by piece since an indent multiplies the size of a deep value."""
    meter, pieces, size = _meter.get(), [], 0
    style.setdefault("ensure_ascii", False)
    for piece in json.JSONEncoder(**style).iterencode(value):
        pieces.append(piece)
        meter.allow(size := size + len(piece))
    return "".join(pieces)


def _raise_exception(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)
