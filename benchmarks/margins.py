"""How close correct engines come to the tolerances, over many seeds.

A margin is error ÷ tolerance, the largest in a case: below 1 passes.

    python benchmarks/margins.py [--seeds 20] [--cases REGEX] ADAPTER...
"""

import argparse
import re
from collections import defaultdict
from dataclasses import replace

from fsdp_conformance.authoring.catalog import suite_cases
from fsdp_conformance.ranks.runner import Runner
from fsdp_conformance.spec.verdicts import Verdict
from fsdp_conformance.trial.settings import Settings

#: One case for each kind of comparison, in the setting where it comes closest to its tolerance.
CASES = {
    "float32": r"test_training_(mlp|conv_net|transformer)_nested_w2|test_above_the_limit_norm_2_w2",
    "bfloat16": r"test_parity_(mlp_w3|transformer_w2)_bfloat16|TestClipping::test_with_mixed_precision",
    "float16": r"test_parity_mlp_w3_float16",
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("adapters", nargs="+")
    parser.add_argument("--seeds", type=int, default=20)
    parser.add_argument("--cases", help="a regular expression for case ids, instead of the usual sample")
    arguments = parser.parse_args()
    groups = {"chosen": arguments.cases} if arguments.cases else CASES
    print("| adapter | precision | runs | not passed | smallest | median | largest |")
    print("|---" * 7 + "|")
    for adapter in arguments.adapters:
        with Runner(Settings(adapter)) as runner:
            results = defaultdict(list)
            for seed in range(arguments.seeds):
                runner.settings = replace(runner.settings, seed=seed)
                for name, pattern in groups.items():
                    results[name] += [
                        runner.run(c) for c in suite_cases() if re.search(f"({pattern})$", c.id)
                    ]
        for name, found in results.items():
            margins = sorted(result.margin for result in found if result.margin is not None)
            missed = sum(result.verdict is not Verdict.PASS for result in found)
            figures = " | ".join(f"{margins[i]:.3g}" for i in (0, len(margins) // 2, -1))
            print(f"| {adapter} | {name} | {len(found)} | {missed} | {figures} |", flush=True)


if __name__ == "__main__":
    main()
