"""Sees how a script could be told to resume and what it loads, and tells the trainers that need telling."""

import argparse
import functools
import inspect
import os
import pickle
import re
from concurrent import futures
from typing import Any

import numpy
import torch
import torch.distributed.checkpoint as dcp

from fsdp_conformance.check.journal import LibraryCheckpoint, Loaded, Moved, ResumeFlag, ToldToResume
from fsdp_conformance.check.rank import lines
from fsdp_conformance.check.rank.loop import Loop
from fsdp_conformance.check.records import Evidence
from fsdp_conformance.imports.patching import intercept, when_imported

LIGHTNING = ("lightning.pytorch", "pytorch_lightning")
_FLAG = re.compile(r"--(auto[-_]?)?resume([-_](from|training|path|dir|step|ckpt|checkpoint))*")


def checkpoint_folder(call: "functools.partial[Any]", args: tuple[Any, ...]) -> str:
    """Of a call that is given a distributed checkpoint's reader or writer."""
    places = (getattr(each, "path", None) for each in (*args[1:2], *call.keywords.values()))
    return absolute(next(filter(None, places), call.keywords.get("checkpoint_id")))


def absolute(file: Any) -> str:
    """Empty for a buffer in memory."""
    # fsspec's files have a `path`.
    path = file if isinstance(file, str | os.PathLike) else getattr(file, "name", getattr(file, "path", None))
    return os.path.abspath(path) if isinstance(path, str | os.PathLike) else ""


class Restarts:
    def __init__(self, loop: Loop) -> None:
        self._loop = loop
        self._checkpoint = loop.job.leg.checkpoint if loop.job.leg else ""
        self._background_saves: list[futures.Future[Any]] = []

    def install(self) -> None:
        intercept(argparse.ArgumentParser, "parse_known_args", self._parse)
        for owner in (torch, pickle, numpy):
            intercept(owner, "load", self._load)
        when_imported("safetensors.torch", lambda module: intercept(module, "load_file", self._load))
        intercept(dcp.state_dict_loader, "_load_state_dict", self._load_checkpoint)
        for owner in (dcp, dcp.state_dict_saver):
            intercept(owner, "async_save", self._save_in_background)
        for name in ("rename", "replace"):
            intercept(os, name, self._move)
        when_imported("transformers.trainer", self._watch_transformers)
        for package in LIGHTNING:
            when_imported(f"{package}.trainer.trainer", self._watch_lightning)

    def await_saves(self) -> None:
        futures.wait(self._background_saves, self._loop.job.timeout / 2)

    def _parse(self, parse: "functools.partial[Any]", parser: argparse.ArgumentParser, *_: Any) -> Any:
        parsed = parse()
        for action in parser._actions:
            option = next(filter(_FLAG.fullmatch, action.option_strings), None)
            if option and not getattr(parsed[0], action.dest, None):
                is_switch = action.nargs == 0 or (action.nargs == "?" and action.const)
                kind = action.type if action.type in (int, bool) else str
                self._loop.send(ResumeFlag(option, None if is_switch else kind))  # type: ignore[arg-type]
        return parsed

    def _load(self, load: "functools.partial[Any]", *args: Any) -> Any:
        self._note_load(absolute(args[0] if args else load.keywords.get("f", load.keywords.get("filename"))))
        return load()

    def _load_checkpoint(self, load: "functools.partial[Any]", *args: Any) -> Any:
        self._note_load(checkpoint_folder(load, args))
        return load()

    def _note_load(self, path: str) -> None:
        if not self._loop.steps and os.path.exists(path):
            files = [entry.path for entry in os.scandir(path)] if os.path.isdir(path) else []
            changed = max(map(os.path.getmtime, filter(os.path.exists, [path, *files])))
            self._loop.send(Loaded(path, lines.current_line(), changed))

    def _save_in_background(self, save: "functools.partial[Any]", *_: Any) -> Any:
        self._loop.send(Evidence.BACKGROUND_SAVE)
        result = save()
        future = getattr(result, "upload_completion", result)
        self._background_saves = [each for each in self._background_saves if not each.done()] + [future]
        return result

    def _move(self, move: "functools.partial[None]", *paths: Any) -> None:
        move()
        if len(paths) == 2 and self._loop.steps:
            self._loop.send(Moved(self._loop.step, *map(absolute, paths)))

    def _watch_transformers(self, module: Any) -> None:
        def save(call: "functools.partial[Any]", trainer: Any, *_: Any) -> Any:
            if not trainer.args.save_only_model:
                folder = os.path.join(trainer.args.output_dir, f"checkpoint-{trainer.state.global_step}")
                self._loop.send(LibraryCheckpoint(self._loop.step, absolute(folder)))
            return call()

        intercept(module.Trainer, "_save_checkpoint", save)
        intercept(module.Trainer, "train", functools.partial(self._resume, "resume_from_checkpoint"))

    def _watch_lightning(self, module: Any) -> None:
        def save(call: "functools.partial[Any]", *args: Any) -> Any:
            given = inspect.signature(call.func).bind(*args, **call.keywords).arguments
            if not given.get("weights_only"):
                self._loop.send(LibraryCheckpoint(self._loop.step, absolute(given["filepath"])))
            return call()

        intercept(module.Trainer, "save_checkpoint", save)
        intercept(module.Trainer, "fit", functools.partial(self._resume, "ckpt_path"))

    def _resume(self, argument: str, call: "functools.partial[Any]", *args: Any) -> Any:
        given = inspect.signature(call.func).bind(*args, **call.keywords)
        checkpoint, self._checkpoint = self._checkpoint, ""
        if checkpoint and not given.arguments.get(argument):
            given.arguments[argument] = checkpoint
            self._loop.send(ToldToResume(f"Trainer.{call.func.__name__}({argument}=...)"))
        return call.func(*given.args, **given.kwargs)
