#!/usr/bin/env python3
"""Compares two running OpenAI-compatible servers that have the same model loaded.

Single timings on a shared machine swing widely, so the two alternate, and each figure is the
median of the paired ratios. Every prompt is new, so that no cache can help.
"""

import argparse
import json
import random
import statistics
import time
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass


@dataclass(frozen=True)
class Case:
    name: str
    clients: int
    prompt_tokens: int
    reply_tokens: int

    @property
    def counted_tokens(self) -> int:
        return self.clients * max(self.prompt_tokens, self.reply_tokens)


CASES = [
    Case("decode", clients=1, prompt_tokens=16, reply_tokens=128),
    Case("prefill", clients=1, prompt_tokens=1024, reply_tokens=1),
    Case("8 clients", clients=8, prompt_tokens=32, reply_tokens=64),
]


def complete(url: str, prompt: list[int], reply_tokens: int) -> None:
    body = {"prompt": prompt, "max_tokens": reply_tokens, "temperature": 0, "ignore_eos": True}
    headers = {"Content-Type": "application/json"}
    request = urllib.request.Request(f"{url}/v1/completions", json.dumps(body).encode(), headers)
    with urllib.request.urlopen(request) as response:
        generated = json.load(response)["usage"]["completion_tokens"]
    if generated != reply_tokens:
        raise RuntimeError(f"{url} generated {generated} tokens, not {reply_tokens}")


def tokens_per_second(url: str, case: Case, prompts: list[list[int]]) -> float:
    time.sleep(0.4)  # The other server's threads spin for a moment after their last step.
    started = time.perf_counter()
    with ThreadPoolExecutor(case.clients) as clients:
        list(clients.map(lambda prompt: complete(url, prompt, case.reply_tokens), prompts))
    return case.counted_tokens / (time.perf_counter() - started)


def measure_pair(urls: list[str], case: Case, swapped: bool) -> list[float]:
    # Ids in this range are plain words in most vocabularies.
    prompts = [random.choices(range(1000, 9000), k=case.prompt_tokens) for _ in range(case.clients)]
    rates = {url: tokens_per_second(url, case, prompts) for url in urls[:: -1 if swapped else 1]}
    return [rates[url] for url in urls]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("urls", nargs=2, metavar="URL", help="such as http://127.0.0.1:8080")
    parser.add_argument("--pairs", type=int, default=9)
    args = parser.parse_args()
    print("case,first_tps,second_tps,ratio,lowest_ratio,highest_ratio")
    for case in CASES:
        measure_pair(args.urls, case, swapped=False)  # A warm-up.
        pairs = [measure_pair(args.urls, case, pair % 2 == 1) for pair in range(args.pairs)]
        ratios = [first / second for first, second in pairs]
        figures = [*map(statistics.median, [*zip(*pairs, strict=True), ratios])]
        figures += [min(ratios), max(ratios)]
        print(case.name, *(f"{figure:.2f}" for figure in figures), sep=",", flush=True)


if __name__ == "__main__":
    main()
