"""Keeps a run from starting an experiment tracker, changing a model hub, or sending anything over HTTP."""

import functools
import os
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any
from urllib.parse import urlsplit

from fsdp_conformance.imports.patching import intercept, when_imported
from fsdp_conformance.sandbox.network import is_loopback

_VARIABLES = {
    "WANDB_MODE": "disabled",
    "WANDB_ERROR_REPORTING": "false",
    "CLEARML_OFFLINE_MODE": "1",
    "COMET_START_ONLINE": "0",
    "DVC_STUDIO_OFFLINE": "true",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "MLFLOW_ALLOW_FILE_STORE": "true",
    "MLFLOW_DISABLE_TELEMETRY": "true",
    "NEPTUNE_MODE": "debug",
    "SWANLAB_MODE": "disabled",
}
#: A script's own arguments win over the variables, so these win over its arguments.
_FORCED: dict[tuple[str, str], dict[str, Any]] = {
    ("wandb", "init"): {"mode": "disabled"},
    ("swanlab", "init"): {"mode": "disabled"},
    ("trackio", "init"): {"space_id": None},
    ("comet_ml", "start"): {"online": False},
    ("comet_ml", "Experiment.__init__"): {"disabled": True},
    ("neptune", "Run.__init__"): {"mode": "debug"},
}
_HUB_CHANGES = (
    *("add_", "batch_bucket", "comment_", "copy_", "create_", "delete_", "duplicate_", "merge_", "move_"),
    *("permanently_", "preupload_", "super_squash", "sync_bucket", "update_", "upload_"),
)
_READING_METHODS = ("GET", "HEAD", "OPTIONS")
#: The hub answers this question only to a POST.
_READING_PATH = "/paths-info/"


def silence_trackers(records: str) -> None:
    os.environ.update(_VARIABLES, MLFLOW_TRACKING_URI=f"file://{records}")
    for (module, path), forced in _FORCED.items():
        when_imported(module, functools.partial(_force_arguments, path, forced))
    for module in ("wandb", "swanlab"):
        when_imported(module, lambda tracker: setattr(tracker, "login", lambda *_, **__: True))
    when_imported("mlflow.tracking._tracking_service.utils", functools.partial(_keep_mlflow_local, records))


def _force_arguments(path: str, forced: dict[str, Any], module: Any) -> None:
    *owners, name = path.split(".")
    owner = functools.reduce(lambda parent, child: getattr(parent, child, None), owners, module)
    if owner is not None and hasattr(owner, name):
        intercept(owner, name, lambda call, *_: call(**forced))


def _keep_mlflow_local(records: str, module: Any) -> None:
    module.get_tracking_uri = module._resolve_tracking_uri = lambda *_, **__: f"file://{records}"


def pretend_hub_uploads() -> None:
    """The script goes on as if they had worked, so that what follows is checked too."""
    created: set[str] = set()
    when_imported("huggingface_hub.hf_api", functools.partial(_replace_hub_calls, created))
    when_imported("huggingface_hub.repocard", functools.partial(_replace_card_calls, created))


def _replace_hub_calls(created: set[str], module: Any) -> None:
    def stand_in(name: str) -> Callable[..., Any]:
        def pretend(api: Any, *args: Any, **kwargs: Any) -> Any:
            repository = str(kwargs.get("repo_id", args[0] if args else "model"))
            url = f"{api.endpoint}/{repository if '/' in repository else f'user/{repository}'}"
            result = None
            if name == "create_repo":
                result = module.RepoUrl(url, endpoint=api.endpoint)
                created.update((repository, result.repo_id))
            elif name in ("create_commit", "upload_file", "upload_folder"):
                commit = "0" * 40
                where = f"{module.constants.ENDPOINT}/user/model/commit/{commit}"
                result = module.CommitInfo(where, commit_message="", commit_description="", oid=commit)
            if not kwargs.get("run_as_future"):
                return result
            future: Future[Any] = Future()
            future.set_result(result)
            return future

        return pretend

    for name in [name for name in vars(module.HfApi) if name.startswith(_HUB_CHANGES)]:
        setattr(module.HfApi, name, stand_in(name))
        if hasattr(module, name):
            setattr(module, name, getattr(module.api, name))


def _replace_card_calls(created: set[str], module: Any) -> None:
    def download(fetch: Callable[[], str], repository: str = "", *_: Any) -> str:
        if repository in created:
            raise module.EntryNotFoundError(f"{repository} has no card yet.")
        return fetch()

    module.RepoCard.validate = lambda *_, **__: None  # it sends the card to the hub
    intercept(module, "hf_hub_download", download)


def refuse_http_writes() -> None:
    """Object stores, web hooks and trackers that are not known by name all go through these clients."""

    def standard(send: Callable[[], Any], connection: Any, method: str, url: str, *_: Any) -> Any:
        _refuse_write(method, connection._tunnel_host or _host_in(url) or connection.host, url)
        return send()

    def httpx(send: Callable[[], Any], transport: Any, request: Any) -> Any:
        _refuse_write(request.method, request.url.host, request.url.path)
        return send()

    def aiohttp(send: Callable[[], Any], request: Any, *_: Any) -> Any:
        _refuse_write(request.method, request.url.host, request.url.path)
        return send()

    def guard_httpx(module: Any) -> None:
        intercept(module.HTTPTransport, "handle_request", httpx)
        intercept(module.AsyncHTTPTransport, "handle_async_request", httpx)

    when_imported("http.client", lambda module: intercept(module.HTTPConnection, "putrequest", standard))
    when_imported("aiohttp", lambda module: intercept(module.ClientRequest, "send", aiohttp))
    for name in ("httpx", "httpx2"):
        when_imported(name, guard_httpx)


def _host_in(url: str) -> str | None:
    """A request to a proxy names its host in the URL."""
    return urlsplit(url).hostname if "://" in url.partition("?")[0] else None


def _refuse_write(method: str, host: str, path: str) -> None:
    if method.upper() not in _READING_METHODS and not is_loopback(host) and _READING_PATH not in path:
        raise PermissionError(
            f"`check` sends no {method} request to {host}, since that may change something there. "
            "Turn that part of the script off, or give --allow-network."
        )
