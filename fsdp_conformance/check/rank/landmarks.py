"""Finds the lines of the user's own files that save, load, communicate or compare a score with the best."""

import ast
import builtins
import re
import sys
import traceback
from collections.abc import Callable
from importlib.machinery import SourceFileLoader
from types import CodeType
from typing import Any

from fsdp_conformance.check.journal import Swallowed
from fsdp_conformance.check.rank import lines
from fsdp_conformance.check.records import Evidence, Landmark
from fsdp_conformance.report.text import one_line

_REPORTER, _SCORER = "__fsdp_conformance_reached__", "__fsdp_conformance_scored__"
_CATCHER = "__fsdp_conformance_caught__"
_TIME = re.compile(r"(?i)time\b|monotonic|perf_counter|elapsed|deadline|seconds|minutes|hours")
_EARLY_STOPPING = re.compile(r"(?i)patience|early_?stop|(stop|exit)_(after|at|step)")
_SAVE = re.compile(
    r"(torch|dcp|safetensors\.torch)\.(save|save_file)|save_file|.*\.save_(pretrained|model|state)"
)
_BEST = re.compile(r"(?i)best|lowest|highest|(min|max)_?(val(?!ue)|eval|score|metric|acc(?!um))|min_?loss")
_LANDMARK = re.compile(
    r"(?!(.*\.)?(json|yaml|toml|tomllib|OmegaConf)\.|.*(for_backward|hyperparameters|dotenv|dataset|config)$)"
    r"(.*\.)?(_?(async_)?(save|load)(z|z_compressed|_\w+)?|(\w+_)?state_dict|full_tensor|summon_full_params"
    r"|all_(reduce|gather|to_all)\w*|reduce_scatter\w*|broadcast(_object_list)?|(monitored_)?barrier"
    r"|gather_(object|for_metrics)|wait_for_everyone|push_to_hub)"
    r"|(.*\.)?(dist|distributed|accelerator|fabric)\.(gather|scatter|reduce|i?send|i?recv)"
)


def mark_landmarks(send: Callable[[object], None], scored: Callable[[object], None]) -> None:
    """Unlike a tracer, this costs nothing on the other lines."""
    load, reached = SourceFileLoader.get_code, set()

    def report(line: str, function: Any) -> Any:
        if line not in reached:
            reached.add(line)
            send(Landmark(line, has_run=True))
        return function

    def report_score(score: Any) -> Any:
        scored(score)
        return score

    def report_caught(save: str) -> None:
        error = sys.exc_info()[1]
        # A package or a kernel may be missing only here.
        if isinstance(error, Exception) and not isinstance(error, ImportError | NotImplementedError):
            frames = reversed(traceback.extract_tb(error.__traceback__))
            line = lines.choose_line((frame.filename, frame.lineno or 0) for frame in frames)
            send(Swallowed(save, f"{type(error).__name__}: {one_line(str(error))}", line))

    def get_code(loader: SourceFileLoader, name: str) -> CodeType | None:
        if not lines.is_users_own(loader.path):
            return load(loader, name)
        tree = ast.parse(loader.get_data(loader.path), loader.path)
        _mark_handlers(tree, loader.path)
        _mark(tree, loader.path, send)
        _mark_scores(tree)
        return compile(ast.fix_missing_locations(tree), loader.path, "exec", dont_inherit=True)

    setattr(builtins, _REPORTER, report)
    setattr(builtins, _SCORER, report_score)
    setattr(builtins, _CATCHER, report_caught)
    SourceFileLoader.get_code = get_code  # type: ignore[method-assign,assignment]


def _mark(tree: ast.Module, path: str, send: Callable[[object], None]) -> None:
    nodes = list(ast.walk(tree))
    if any(isinstance(node, ast.Attribute) and node.attr == "grad" for node in nodes):
        send(Evidence.OWN_GRADIENT_CODE)
    if any(isinstance(node, ast.Compare) and _TIME.search(ast.unparse(node)) for node in nodes):
        send(Evidence.DEADLINE)
    if _EARLY_STOPPING.search(ast.unparse(tree)):
        send(Evidence.EARLY_STOPPING)
    calls = [node for node in nodes if isinstance(node, ast.Call) and _LANDMARK.fullmatch(_name(node.func))]
    for call in sorted(calls, key=lambda call: (call.lineno, call.col_offset)):
        line = f"{lines.shorten(path)}:{call.lineno}"
        send(Landmark(line, _name(call.func)))
        reporting = ast.Call(ast.Name(_REPORTER, ast.Load()), [ast.Constant(line), call.func], [])
        call.func = ast.copy_location(reporting, call.func)


def _mark_handlers(tree: ast.Module, path: str) -> None:
    """Those that neither raise nor save in another way."""

    def saves_in(statements: list[ast.stmt]) -> list[int]:
        calls = (node for each in statements for node in ast.walk(each) if isinstance(node, ast.Call))
        return [call.lineno for call in calls if _SAVE.fullmatch(_name(call.func))]

    for node in [node for node in ast.walk(tree) if isinstance(node, ast.Try) and saves_in(node.body)]:
        save = ast.Constant(f"{lines.shorten(path)}:{max(saves_in(node.body))}")
        for handler in node.handlers:
            if not saves_in(handler.body) and not any(isinstance(n, ast.Raise) for n in ast.walk(handler)):
                report = ast.Expr(ast.Call(ast.Name(_CATCHER, ast.Load()), [save], []))
                handler.body.insert(0, ast.copy_location(report, handler))


def _mark_scores(tree: ast.Module) -> None:
    for node in [node for node in ast.walk(tree) if isinstance(node, ast.Compare) and len(node.ops) == 1]:
        if isinstance(node.ops[0], ast.Lt | ast.LtE | ast.Gt | ast.GtE):
            sides = [node.left, *node.comparators]
            others = [side for side in sides if not _BEST.search(ast.unparse(side))]
            if len(others) == 1 and not isinstance(others[0], ast.Constant):
                call = ast.copy_location(ast.Call(ast.Name(_SCORER, ast.Load()), others, []), others[0])
                node.left, *node.comparators = (call if side is others[0] else side for side in sides)


def _name(function: ast.expr) -> str:
    if isinstance(function, ast.Attribute):
        return ".".join(filter(None, (_name(function.value), function.attr)))
    return function.id if isinstance(function, ast.Name) else ""
