"""All servers are mocks. The one that is not on loopback is in a network namespace that has no way out."""

import fcntl
import http.server
import json
import os
import socket
import subprocess
import sys
import textwrap
import threading
from pathlib import Path

import pytest
from machines import needs_namespaces
from sandboxing import MACHINES, sandboxed

from fsdp_conformance.sandbox import kernel, network

#: From the range that is kept for documentation.
REMOTE = "192.0.2.1"


class Mock(http.server.BaseHTTPRequestHandler):
    def answer(self):
        self.server.seen.append(f"{self.command} {self.path}")
        self.send_response(200)
        self.send_header("Content-Length", "2")
        self.end_headers()
        self.wfile.write(b"{}")

    do_GET = do_POST = do_PUT = do_DELETE = answer

    def log_message(self, *_):
        pass


def serve(host, port=0):
    server = http.server.ThreadingHTTPServer((host, port), Mock)
    server.seen, server.url = [], f"http://{host}:{server.server_port}"
    threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
    return server


@pytest.fixture
def mock():
    with serve("127.0.0.1") as server:
        yield server
        server.shutdown()


def python(program):
    """In a new interpreter, as a script's subprocess is."""

    def run(view):
        done = subprocess.run(
            [sys.executable, "-c", textwrap.dedent(program)], capture_output=True, text=True
        )
        return done.stdout + done.stderr

    return run


def reach(folder, machine, is_first, permissions):
    """Runs in a process of its own, and prints what the two mocks saw."""
    kernel.unshare(kernel.NEW_NETWORK)
    network.cut_off()
    with socket.socket() as handle:
        request = (
            b"lo:1".ljust(16, b"\0") + socket.AF_INET.to_bytes(4, sys.byteorder) + socket.inet_aton(REMOTE)
        )
        fcntl.ioctl(handle, 0x8916, request.ljust(40, b"\0"))
    servers = {"loopback": serve("127.0.0.1"), "web": serve(REMOTE, 80), "other": serve(REMOTE, 5432)}
    program = f"""
        import contextlib, subprocess, urllib.request
        for url in {[server.url for server in servers.values()]}:
            for data in (None, b"x"):
                with contextlib.suppress(OSError):
                    urllib.request.build_opener(urllib.request.ProxyHandler({{}})).open(url, data)
        native = "exec 3<>/dev/tcp/{REMOTE}/80; echo 'PUT /native HTTP/1.0' >&3; echo >&3; cat <&3"
        subprocess.run(["bash", "-c", native])
    """
    sandboxed(python(program), Path(folder), machine, is_first=is_first, **permissions)
    print(json.dumps({name: server.seen for name, server in servers.items()}))


BOTH = ["GET /", "POST /"]


@needs_namespaces
@pytest.mark.parametrize(
    ("machine", "is_first", "permissions", "seen"),
    [
        *((each, True, {}, {"loopback": BOTH, "web": ["GET /"], "other": []}) for each in ("", "namespaces")),
        *((each, False, {}, {"loopback": BOTH, "web": [], "other": []}) for each in ("", "namespaces")),
        ("", False, {"uploads": True}, {"loopback": BOTH, "web": [], "other": []}),
        ("guard", False, {}, {"loopback": [], "web": [], "other": []}),
        ("", False, {"network": True}, {"loopback": BOTH, "web": [*BOTH, "PUT /native"], "other": BOTH}),
    ],
)
def test_only_the_first_run_downloads_and_none_sends(project, machine, is_first, permissions, seen):
    call = f"import {__name__} as t; t.reach({str(project)!r}, {machine!r}, {is_first}, {permissions})"
    variables = {"PYTHONPATH": os.pathsep.join(map(str, Path(__file__).parents[:2])), "OMP_NUM_THREADS": "1"}
    done = subprocess.run(
        [sys.executable, "-c", call], env=os.environ | variables, capture_output=True, text=True
    )
    assert json.loads(done.stdout or "null") == seen, done.stderr


def test_a_proxy_on_loopback_is_not_loopback(project, mock):
    program = f"import socket; socket.create_connection(('127.0.0.1', {mock.server_port}))"
    ran = sandboxed(python(program), project, is_first=False, variables={"https_proxy": mock.url})
    assert "unreachable" in ran.result and ran.refusals == [f"reach 127.0.0.1 at port {mock.server_port}"]


@pytest.mark.parametrize("machine", [MACHINES[0], MACHINES[2]])
def test_nothing_is_uploaded_to_the_hub_and_the_script_goes_on(project, mock, machine):
    pytest.importorskip("huggingface_hub")
    program = """
        import huggingface_hub as hub
        name = hub.create_repo("lab/model", exist_ok=True).repo_id
        hub.upload_folder(repo_id=name, folder_path=".", run_as_future=True).result()
        hub.HfApi().upload_file(path_or_fileobj=b"x", path_in_repo="x", repo_id=name)
        hub.ModelCard("---\\nlicense: mit\\n---").push_to_hub(name)
        hub.delete_repo(name)
        print(name, "done")
    """
    variables = {"HF_ENDPOINT": mock.url, "HF_TOKEN": "made-up"}
    assert sandboxed(python(program), project, machine, variables=variables).result == "lab/model done\n"
    assert mock.seen == []
    sandboxed(python(program), project, machine, variables=variables, uploads=True)
    assert "POST /api/repos/create" in mock.seen


@pytest.mark.parametrize(
    ("module", "program"),
    [
        ("wandb", "wandb.login(key='0' * 40); wandb.init(project='p', mode='online').log({'loss': 1})"),
        (
            "mlflow",
            "mlflow.set_tracking_uri(URL); mlflow.log_metric('loss', 1);"
            "mlflow.MlflowClient(URL).search_runs('0')",
        ),
    ],
    ids=["wandb", "mlflow"],
)
@pytest.mark.slow
def test_a_real_tracker_stays_off_even_if_the_script_insists(project, mock, module, program):
    pytest.importorskip(module)
    run = python(f"import {module}; URL = {mock.url!r}; {program}; print('done')")
    assert sandboxed(run, project, variables={"WANDB_BASE_URL": mock.url}).result.startswith("done\n")
    assert mock.seen == []


def test_a_tracker_is_told_to_stay_off_whatever_the_script_asks_for(project):
    (project / "wandb.py").write_text("def init(mode=None): print(mode)")
    program = "import os, wandb; wandb.init(mode='online'); print(os.getenv('WANDB_MODE'))"
    assert sandboxed(python(program), project).result.split() == ["disabled", "disabled"]
    assert sandboxed(python(program), project, uploads=True).result.split() == ["online", "None"]
