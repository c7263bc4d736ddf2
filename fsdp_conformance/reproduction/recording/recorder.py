"""Hears from instrumented code what it is about to do, and writes the part that a script must repeat."""

import ast
import inspect
import operator
import sys
import zlib
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, suppress
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh

from fsdp_conformance.adapters.interface import Sharded
from fsdp_conformance.reproduction.journal import PLAIN, UNWRITABLE, VARIABLE, Journal, Statement
from fsdp_conformance.reproduction.recording import calls
from fsdp_conformance.reproduction.recording.calls import Treatment
from fsdp_conformance.reproduction.recording.instrumenting import COMPREHENSIONS
from fsdp_conformance.reproduction.recording.readings import Reading
from fsdp_conformance.reproduction.recording.sources import Unwritable
from fsdp_conformance.reproduction.recording.values import Writer, receiver_of
from fsdp_conformance.reproduction.recording.variables import holds_tensors, is_literal, leaves

_OPERATORS: dict[str, Callable[[Any, Any], Any]] = {
    "+": operator.add,
    "-": operator.sub,
    "*": operator.mul,
    "/": operator.truediv,
    "@": operator.matmul,
    "**": operator.pow,
}
_STATEFUL = (nn.Module, torch.optim.Optimizer, Sharded)
#: A dict with fewer entries is written out entry by entry.
_LEAST_FOR_A_COMPREHENSION = 3


class Recorder:
    """Instrumented code calls the methods whose names end in "ing", and `position`."""

    def __init__(self, journal: Journal, writer: Writer) -> None:
        self.journal, self.writer = journal, writer
        #: The fields that the next statement gets.
        self.context = Statement("")
        #: The variables that are made now belong to the plain PyTorch run.
        self.is_plain = False
        #: The last comparison of a measured figure: where it was, the opposite one, and that figure.
        self.last_comparison: tuple[int, str, Reading] | None = None
        self._pauses = 0
        self._counts: Counter[str] = Counter()

    @contextmanager
    def paused(self) -> Iterator[None]:
        """For all threads: what autograd's threads do belongs to the call that waits for them."""
        self._pauses += 1
        try:
            yield
        finally:
            self._pauses -= 1

    @property
    def is_paused(self) -> bool:
        return self._pauses > 0

    def position(self) -> int:
        return len(self.journal.statements)

    def add(self, code: str, **fields: Any) -> int:
        for name in self.writer.variables.take_dead():
            self.journal.put(self.position(), replace(self.context, code=f"del {name}", is_pure=True))
        no_grad = not (torch.is_grad_enabled() or torch.is_inference_mode_enabled())
        self.journal.put(self.position(), replace(self.context, code=code, no_grad=no_grad, **fields))
        return self.position() - 1

    def amend(self, index: int, **fields: Any) -> None:
        self.journal.put(index, replace(self.journal.statements[index], **fields))

    def cut(self, length: int) -> None:
        self.journal.cut(length)
        self.writer.variables.forget(length)

    def bind(self, index: int, value: Any, role: str) -> str:
        """Give the statement's value a variable, whose name is the same on all ranks that get here."""
        is_plain = any(
            name.startswith(PLAIN) for name in VARIABLE.findall(self.journal.statements[index].code)
        )
        if is_plain or self.is_plain:
            role = PLAIN if isinstance(value, nn.Module) else f"{PLAIN}_{role}"
        frame: Any = sys._getframe(1)
        while frame.f_back and frame.f_code.co_filename not in self.writer.sources.followed:
            frame = frame.f_back
        stem = f"{role}__{zlib.crc32(f'{frame.f_code.co_filename}:{frame.f_lineno}'.encode()):x}"
        self._counts[stem] += 1
        self.amend(index, target=(name := f"{stem}_{self._counts[stem]}"))
        if not is_literal(value) or isinstance(value, dict):
            self.writer.variables.bind(name, value, index)
        return name

    def derive(self, value: Any, code: Callable[[], str], role: str = "", is_pure: bool = True) -> None:
        """Note that `code` gives `value`, unless it has a name already or `code` cannot be written."""
        with self.paused(), suppress(Unwritable):
            if not (isinstance(value, Tensor) and self.writer.variables.has(value)):
                self.bind(self.add(code(), is_pure=is_pure), value, role or calls.role(len, value))

    def calling(self, function: Any) -> Any:
        if self._pauses:
            return function
        if isinstance(function, partial):
            return lambda *a, **k: self.calling(function.func)(*function.args, *a, **function.keywords | k)
        if function is setattr:
            return lambda owner, name, value: setattr(self.writing(owner), name, value)
        if function is list and sys._getframe(1).f_code.co_filename in self.writer.sources.own:
            return self._listing
        if function is int:
            return lambda *args: args[0] if args and isinstance(args[0], Reading) else int(*args)
        with self.paused():
            treatment = calls.treatment(function, self.writer)
        if treatment is Treatment.FOLLOW:
            return function
        handlers = {Treatment.RECORD: self._record, Treatment.WATCH: self._watch}
        handler = handlers.get(treatment, self._ignore)
        return lambda *args, **kwargs: handler(function, args, kwargs)

    def reading(self, owner: Any) -> Any:
        return _Reader(self, owner) if not self._pauses and isinstance(owner, Tensor | DeviceMesh) else owner

    def writing(self, owner: Any) -> Any:
        if self._pauses or isinstance(owner, list):
            return owner
        with self.paused():
            variables = self.writer.variables
            path = variables.find_group(owner) if isinstance(owner, dict) else variables.find(owner)
        return _Assigner(self, owner, path) if path else owner

    def computing(self, symbol: str, left: Any, right: Any) -> Any:
        if self._pauses or not (isinstance(left, Tensor) or isinstance(right, Tensor)):
            return _OPERATORS[symbol](left, right)
        if symbol == "*" and type(right) is float and right == 1:
            return left
        result, write = _OPERATORS[symbol](left, right), self.writer.write
        self.derive(result, lambda: f"({write(left)}) {symbol} ({write(right)})")
        return result

    def entering(self, manager: Any) -> Any:
        if self._pauses:
            return manager
        with self.paused():
            is_device = isinstance(manager, torch.device)
            code = self.writer.write(manager) if is_device else self.writer.variables.find(manager)
        return self.block(code, manager) if code else manager

    @contextmanager
    def block(self, code: str, manager: AbstractContextManager[Any]) -> Iterator[Any]:
        index = self.add(code, opens=True)
        self.context = replace(self.context, depth=self.context.depth + 1)
        self._pauses += 1
        try:
            with manager as value:
                if not is_literal(value) and value is not manager:
                    self.bind(index, value, calls.role(len, value))
                self._pauses -= 1
                try:
                    yield value
                finally:
                    self._pauses += 1
        except BaseException as error:
            vars(error).setdefault("_fsdp_position", self.position())
            raise
        finally:
            self._pauses -= 1
            self.context = replace(self.context, depth=self.context.depth - 1)

    def comprehending(self, number: int, start: int, result: dict[Any, Any]) -> dict[Any, Any]:
        """A loop over a state dict stays one line, in place of the calls that it made for each tensor."""
        is_long = len(result) >= _LEAST_FOR_A_COMPREHENSION and holds_tensors(result)
        # What a read gives, even a gradient of `None`, must come from the engine that the script runs on.
        if self._pauses or not (is_long or self.context.is_read):
            return result
        frame, tree = sys._getframe(1), ast.parse(COMPREHENSIONS[number], mode="eval").body
        is_pure = all(statement.is_pure for statement in self.journal.statements[start:])
        self.writer.variables.horizon = start
        try:
            with self.paused():
                code = self.writer.expression(tree, frame.f_globals | dict(frame.f_locals))
        except Unwritable:
            return result
        finally:
            self.writer.variables.horizon = float("inf")
        self.cut(start)
        self.derive(result, lambda: code, is_pure=is_pure)
        return result

    def _listing(self, *args: Any) -> list[Any]:
        """A case may keep a model's parameters, to use them after sharding has replaced them."""
        result: list[Any] = list(*args)
        if args and inspect.isgenerator(args[0]) and holds_tensors(result):
            self.derive(result, lambda: self.writer.call(list, args, {}), "kept")
        return result

    def _ignore(self, function: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        with self.paused():
            return function(*args, **kwargs)

    def _watch(self, function: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        result = function(*args, **kwargs)
        if holds_tensors(result) or isinstance(result, nn.Module):
            self.derive(result, lambda: self.writer.call(function, args, kwargs))
        return result

    def _record(self, function: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        with self.paused():
            is_move = calls.name_of(function) == "to"
            shown = [each for each in args if each is not None] if is_move else args
            try:
                index = self.add(self.writer.call(function, shown, calls.without_defaults(function, kwargs)))
            except Unwritable:
                return self._omit(function, args, kwargs)
            try:
                result = function(*args, **kwargs)
            except BaseException as error:
                self.amend(index, raised=True)
                vars(error)["_fsdp_position"] = index + 1
                raise
            return self._keep(index, function, args, result)

    def _omit(self, function: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        """Mostly the oracle's own work. A call that changes the script's objects leaves a gap in it."""
        result = function(*args, **kwargs)
        given = [function, receiver_of(function), *args, *kwargs.values()]
        found = [self.writer.variables.find(each) for each in given if isinstance(each, _STATEFUL)]
        is_made = isinstance(function, type) and isinstance(result, _STATEFUL)
        if is_made or (any(found) and not calls.is_pure(function, args, result)):
            self.add(f"{UNWRITABLE}({calls.name_of(function)!r}, {next(filter(None, found), None)})")
        return result

    def _keep(self, index: int, function: Any, args: Sequence[Any], result: Any) -> Any:
        if calls.is_measure(function) and isinstance(result, int):
            self.amend(index, is_pure=True)
            return Reading(result, self.bind(index, result, "reading"), self._hear_comparison)
        is_pure = calls.is_pure(function, args, result)
        parts = [part for _, part in leaves(result)]
        is_known = len(parts) == 1 and parts[0] is result and self.writer.variables.has(result)
        # A generator has a new seed. An engine that reuses a tensor may make a new one once it is fixed.
        is_given = any(result is each for each in (receiver_of(function), *args))
        is_renewed = isinstance(result, torch.Generator) or (
            isinstance(result, Tensor) and not (is_pure or is_given)
        )
        # A state that only the first rank gets is empty on the others, which must still make the call.
        are_states = isinstance(result, tuple) and any(isinstance(each, dict) for each in result)
        is_empty = not (parts or are_states or (self.context.is_read and isinstance(result, dict)))
        if result is torch.default_generator or (is_known and not is_renewed) or is_empty:
            if is_pure:
                self.cut(index)
            return result
        self.amend(index, is_pure=is_pure)
        self.bind(index, result, calls.role(function, result))
        return result

    def _hear_comparison(self, opposite: str, reading: Reading) -> None:
        self.last_comparison = self.position(), opposite, reading


class _Reader:
    """Notes the tensor or mesh that indexing or an attribute gives."""

    def __init__(self, recorder: Recorder, owner: Any) -> None:
        object.__setattr__(self, "state", (recorder, owner))

    def __getattribute__(self, name: str) -> Any:
        recorder, owner = object.__getattribute__(self, "state")
        if isinstance(value := getattr(owner, name), Tensor):
            recorder.derive(value, lambda: f"{recorder.writer.write(owner)}.{name}")
        return value

    def __getitem__(self, key: Any) -> Any:
        recorder, owner = object.__getattribute__(self, "state")
        value, write = owner[key], recorder.writer.write
        recorder.derive(value, lambda: f"{write(owner)}[{write(key)}]")
        return value


class _Assigner:
    """Notes an assignment to an attribute or an item."""

    def __init__(self, recorder: Recorder, owner: Any, path: str) -> None:
        object.__setattr__(self, "state", (recorder, owner, path))

    def __getattribute__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "state")[1], name)

    def __getitem__(self, key: Any) -> Any:
        return object.__getattribute__(self, "state")[1][key]

    def __setattr__(self, name: str, value: Any) -> None:
        recorder, owner, path = object.__getattribute__(self, "state")
        with recorder.paused():
            if value is None and getattr(owner, name, ...) is None:
                return
            with suppress(Unwritable):
                code = recorder.writer.write(value)
                recorder.add(f"{path}[{name}] = {code}" if name.isdecimal() else f"{path}.{name} = {code}")
            setattr(owner, name, value)

    def __setitem__(self, key: Any, value: Any) -> None:
        recorder, owner, path = object.__getattribute__(self, "state")
        with recorder.paused():
            with suppress(Unwritable):
                recorder.add(f"{path}[{recorder.writer.write(key)}] = {recorder.writer.write(value)}")
            owner[key] = value
