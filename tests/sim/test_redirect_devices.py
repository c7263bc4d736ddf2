"""Under the redirect, devices and tensors look as they do on CUDA."""

import copy
import json
import pickle
import zipfile
from importlib.util import find_spec

import pytest
import torch
from sim_process import on_cuda

from fsdp_conformance import sim


def as_pytorch(expression, **names):
    return eval(expression, {"__name__": "torch.somewhere", "torch": torch, **names})


@on_cuda
def test_a_device_takes_cudas_branch_however_it_is_asked():
    device = torch.ones(1, device="cuda:1").device
    assert device.type == "cuda" and device.type in {"cuda"} and device.type.startswith("cuda")
    assert [device.type != name for name in ("cuda", "cpu")] == [False, True]
    assert (str(device), f"{device}", repr(device)) == ("cuda:1", "cuda:1", "device(type='cuda', index=1)")
    assert (
        device == torch.device("cuda", 1) == torch.device(type="cuda", index=1) == torch.device(str(device))
    )
    assert device != torch.device("cuda:0") and {torch.device("cuda:1"): True}[device]
    assert type(device) is torch.device and copy.deepcopy(device) == device
    assert (
        getattr(torch, device.type)
        is torch.get_device_module(device)
        is torch.get_device_module()
        is torch.cuda
    )
    assert torch._utils._get_available_device_type() == "cuda"
    assert torch.ones(1).device.type == "cpu" and str(torch.device("meta")) == "meta"
    with pytest.raises(RuntimeError, match="Invalid device string"):
        torch.device("cuda:one")


@pytest.mark.skipif(not find_spec("yaml"), reason="needs PyYAML")
@on_cuda
def test_a_devices_type_can_be_written_down():
    kind = torch.device("cuda").type
    assert json.dumps(kind) == '"cuda"' and type(pickle.loads(pickle.dumps(kind))) is str
    torch.save({"kind": kind}, "file.pt")
    assert torch.load("file.pt", weights_only=True) == {"kind": "cuda"}
    import yaml

    assert yaml.safe_load(yaml.safe_dump({"kind": kind})) == {"kind": "cuda"}


@on_cuda
def test_pytorch_and_adapters_can_still_tell_the_device():
    device = torch.device("cuda")
    assert device.type == sim.DEVICE_TYPE
    assert as_pytorch("device.type == 'cuda', str(device)", device=device) == (False, "sim")
    assert as_pytorch("torch.cuda.is_available(), torch.version.cuda") == (False, vars(torch.version)["cuda"])
    assert not as_pytorch("torch.cuda.is_available()", __name__="bitsandbytes.cextension")
    assert torch.cuda.is_available() and torch.version.cuda >= "12.0"


@on_cuda
def test_whatever_takes_a_device_takes_cuda():
    x = torch.ones(2)
    for name in ("cuda", "cuda:0", torch.device("cuda"), torch.device("cuda").type):
        made = [torch.blackman_window(4, device=name), torch.fft.fftfreq(4, device=name), x.to(name)]
        made += [torch.tensor([1], device=name), x.new_empty_strided((2,), (1,), device=name)]
        made += [torch.nn.Linear(1, 1, device=name).weight, torch.nn.Linear(1, 1).to(name).weight]
        made += [torch.UntypedStorage(4, device=name)]
        made += [torch.Generator(name), torch.Stream(name), torch.Stream(device=name), torch.Event(name)]
        assert {as_pytorch("each.device.type", each=each) for each in made} == {"sim"}
        assert torch.amp.is_autocast_available(torch.device(name).type)
    with torch.device("cuda:1"):
        assert torch.ones(1).device == torch.device("cuda:1")


@on_cuda
@pytest.mark.parametrize(
    "options", [{}, {"device_type": "cuda"}, {"devices": ["cuda:0"], "device_type": "cuda"}]
)
def test_fork_rng_restores_the_devices_generator(options):
    with torch.random.fork_rng(**{"devices": [torch.device("cuda", 0)], **options}):
        inside = torch.rand(4, device="cuda")
    assert torch.equal(torch.rand(4, device="cuda"), inside)
    assert torch.equal(torch.cuda.default_generators[0].get_state(), torch.cuda.get_rng_state())


@on_cuda
def test_products_of_halves_can_be_given_in_float32():
    x, one = torch.full((1, 1), 300.0, device="cuda").half(), torch.ones(1, 1, device="cuda")
    assert torch.mm(x, x, out_dtype=torch.float32).item() == 90000  # beyond float16
    assert torch.baddbmm(one[None], x[None], x[None], out_dtype=torch.float32, beta=2).item() == 90002
    assert torch.addmm(one, x, x, out_dtype=torch.float32, out=one) is one and one.item() == 90001


@on_cuda
def test_legacy_tensor_types():
    x = torch.ones(2).type(torch.cuda.HalfTensor)
    assert isinstance(x, torch.cuda.HalfTensor) and not isinstance(x.float(), torch.cuda.HalfTensor)
    assert torch.ones(2).type(x.type()).type() == "torch.cuda.HalfTensor"
    assert x.type(torch.float64).dtype == torch.float64
    torch.set_default_tensor_type(torch.cuda.BFloat16Tensor)
    assert torch.ones(1).type() == "torch.cuda.BFloat16Tensor"
    torch.set_default_tensor_type(torch.FloatTensor)
    assert torch.ones(1).type() == "torch.FloatTensor"


@on_cuda
def test_checkpoints_are_tagged_as_a_gpus_and_load_as_one():
    torch.save(torch.arange(3.0, device="cuda:1"), "file.pt")
    with zipfile.ZipFile("file.pt") as archive:
        assert b"cuda:1" in archive.read("file/data.pkl") and b"sim" not in archive.read("file/data.pkl")
    places = [
        (None, "cuda:1"),
        ("cpu", "cpu"),
        ("cuda", "cuda:0"),
        (torch.device("cuda", 2), "cuda:2"),
        ({"cuda:1": "cuda:3"}, "cuda:3"),
        (lambda storage, location: storage.cuda(4), "cuda:4"),
    ]
    for map_location, expected in places:
        loaded = torch.load("file.pt", map_location=map_location)
        assert (str(loaded.device), loaded.tolist()) == (expected, [0, 1, 2])


@on_cuda
def test_torchscript_custom_operators_and_dynamo_still_know_devices():
    def on_device(x: torch.Tensor, device: torch.device) -> torch.Tensor:
        return x.to(device) + torch.ones(2, device=x.device)

    def by_name(x):
        return on_device(x, torch.device("cuda"))

    x = torch.ones(2, device="cuda")
    operator = torch.library.custom_op(
        "redirect_test::on_device", on_device, mutates_args=(), device_types="cuda"
    )
    scripted = [torch.jit.script(on_device)] if hasattr(torch.jit, "script") else []  # gone in torch 2.16
    for function in (*scripted, operator):
        assert function(x, torch.device("cuda")).tolist() == [2, 2]
    assert torch.compile(by_name, backend="eager", fullgraph=True)(x).tolist() == [2, 2]
