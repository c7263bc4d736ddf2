"""Measures `estimate`: against a GPU, ordinary sim and published runs, and its own cost.

python benchmarks/estimate.py gpu|agreement|published|cost [NAME...]

`gpu` needs one of 80 GB. `published` needs torchtitan 0.2.2 and its dependencies.
"""

import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil

HERE = Path(__file__).resolve().parent
GIB = 2**30

LLAMA = "--model.name llama3 --model.flavor 8B --training.seq_len 8192 --training.local_batch_size 2"
SELECTIVE = "--activation_checkpoint.mode selective --activation_checkpoint.selective_ac_option op"
QWEN = (
    "--model.name qwen3 --model.flavor 32B --training.seq_len 4096 --activation_checkpoint.mode full "
    "--parallelism.tensor_parallel_degree 8"
)
#: name -> nodes of 8 GPUs, torchtitan's options, and the reserved GiB that were published
PUBLISHED = {
    # benchmarks/llama3_h100_202412_torchtitan.md in torchtitan's repository
    "llama-8": (1, f"{LLAMA} {SELECTIVE}", 82.4),
    "llama-128": (16, f"{LLAMA} {SELECTIVE}", 67.0),
    # torchtitan's pull request 1690
    "qwen-32": (4, f"{QWEN} --training.local_batch_size 16", 43.45),
    "qwen-64": (8, f"{QWEN} --training.local_batch_size 32", 63.27),
}
#: name -> nodes of 8 GPUs, and the options of examples/pretrain/llama.py
COSTS = {
    "70B-512": (64, "--size 70B"),
    "70B-512-8-layers": (64, "--size 70B --layers 8"),
    "70B-5120-8-layers": (640, "--size 70B --layers 8"),
}
#: name -> the same, and the allocator's options
ON_A_GPU = {
    "8B": (1, "--batch 2", ""),
    "8B-expandable": (1, "--batch 2", "expandable_segments:True"),
    "8B-fsdp1": (1, "--fsdp 1", ""),
    "70B-8-layers": (8, "--size 70B --layers 8 --length 4096", ""),
}
EXAMPLE = HERE.parent / "examples" / "pretrain" / "llama.py"


def estimate(folder, *words, **variables):
    """The JSON, with the seconds, the CPU seconds and the most memory of all processes together."""
    command = [sys.executable, "-m", "fsdp_conformance", "estimate", "--json", "out.json", *map(str, words)]
    started, most = time.monotonic(), 0
    process = subprocess.Popen(command, cwd=folder, env=os.environ | variables, stdout=subprocess.DEVNULL)
    used = {}
    while process.poll() is None:
        try:
            family = [psutil.Process(process.pid), *psutil.Process(process.pid).children(recursive=True)]
            most = max(most, sum(each.memory_info().rss for each in family))
            used |= {each.pid: sum(each.cpu_times()[:2]) for each in family}
        except psutil.Error:
            pass
        time.sleep(0.25)
    result = json.loads(Path(folder, "out.json").read_text())
    if result["error"]:
        sys.exit(f"{result['output']}\n{result['error']}")
    return result | {"wall": time.monotonic() - started, "cpu": sum(used.values()), "rss": most}


def gpu(folder, names):
    for name in names or ON_A_GPU:
        nodes, options, allocator = ON_A_GPU[name]
        words, variables = [EXAMPLE, *options.split()], {"PYTORCH_CUDA_ALLOC_CONF": allocator}
        command = [sys.executable, HERE / "estimate_one_rank.py", str(8 * nodes), *words]
        output = subprocess.check_output(command, env=os.environ | variables, text=True)
        result = estimate(folder, "--nnodes", nodes, "--nproc-per-node", 8, "--ranks", 0, *words, **variables)
        for kind, due in zip(("allocated", "reserved"), map(int, output.split()[-2:]), strict=True):
            found = result[f"peak_{kind}_bytes"]
            print(f"{name:14} {kind:9} GPU {due:>15,}  estimate {found:>15,}  {found / due - 1:+.2%}")


def agreement(folder, names):
    from estimate_training import CONFIGURATIONS

    names, script = names or list(CONFIGURATIONS), HERE / "estimate_training.py"
    launch = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node", "2"]
    address = ["--rdzv-backend", "c10d", "--rdzv-endpoint", "127.0.0.1:0", "--local-addr", "127.0.0.1"]
    subprocess.run([*launch, *address, script, "--ordinary-sim", *names], cwd=folder, check=True)
    for name in names:
        due = max(int(path.read_text()) for path in Path(folder).glob(f"{name}.*.peak"))
        found = estimate(folder, "--nproc-per-node", 2, script, name)["peak_allocated_bytes"]
        print(f"{name:20} sim {due:>12,}  estimate {found:>12,}  {found / due - 1:+.2%}", flush=True)


def write_corpus(folder):
    """torchtitan packs text into full sequences, so any text and any tokenizer give the same shapes."""
    from tokenizers import Tokenizer, models, pre_tokenizers

    words = ["<s>", "</s>", "?", *"abcdefgh"]
    tokenizer = Tokenizer(models.WordLevel({word: index for index, word in enumerate(words)}, "?"))
    tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    for name in ("tokenizer", "corpus"):
        Path(folder, name).mkdir()
    tokenizer.save(f"{folder}/tokenizer/tokenizer.json")
    Path(folder, "tokenizer/tokenizer_config.json").write_text('{"bos_token": "<s>", "eos_token": "</s>"}')
    Path(folder, "corpus/data.json").write_text((json.dumps({"text": "a b c d " * 500}) + "\n") * 1024)


def published(folder, names):
    write_corpus(folder)
    data = "--model.hf_assets_path tokenizer --training.dataset c4_test --training.dataset_path corpus"
    # As torchtitan's own launch script sets it.
    variables = {"PYTORCH_CUDA_ALLOC_CONF": "expandable_segments:True", "HF_HOME": f"{folder}/cache"}
    for name in names or PUBLISHED:
        nodes, options, due = PUBLISHED[name]
        launch = f"--nnodes {nodes} --device-memory 95 --ranks 0 -m torchtitan.train {options} {data}"
        result = estimate(folder, *launch.split(), **variables)
        allocated, reserved = result["peak_allocated_bytes"] / GIB, result["peak_reserved_bytes"] / GIB
        figures = f"allocated {allocated:.1f}  reserved {reserved:.1f}  {reserved / due - 1:+.1%}"
        print(f"{name:10} published {due} GiB  {figures}", flush=True)


def cost(folder, names):
    for name in names or COSTS:
        nodes, options = COSTS[name]
        result = estimate(folder, "--nnodes", nodes, EXAMPLE, *options.split())
        times = f"{result['wall']:.0f} s, {result['cpu']:.0f} s of CPU, {result['ranks'][0]['steps']} steps"
        print(f"{name:20} {times}, {result['rss'] / 1e9:.2f} GB resident", flush=True)


if __name__ == "__main__":
    measures = {each.__name__: each for each in (gpu, agreement, published, cost)}
    if sys.argv[1:2] not in [[name] for name in measures]:
        sys.exit(__doc__)
    with tempfile.TemporaryDirectory() as scratch:
        measures[sys.argv[1]](scratch, sys.argv[2:])
