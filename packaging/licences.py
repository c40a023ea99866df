#!/usr/bin/env python3
"""Prints the licences of all that is compiled into the binary, llama.cpp and its parts included."""

import json
import subprocess
from collections import defaultdict
from pathlib import Path

ROOT = Path(__file__).parents[1]


def cargo(*arguments: str) -> str:
    return subprocess.check_output(["cargo", *arguments, "--locked"], cwd=ROOT, text=True)


def main() -> None:
    tree = cargo("tree", "--edges=normal,no-proc-macro", "--prefix=none", "--format={p}")
    used = {tuple(line.split()[:2]) for line in tree.splitlines()}
    users: defaultdict[str, list[str]] = defaultdict(list)
    for package in json.loads(cargo("metadata", "--format-version=1"))["packages"]:
        if (package["name"], "v" + package["version"]) not in used or not package["source"]:
            continue
        folder = Path(package["manifest_path"]).parent
        files = [
            file for name in ("LICEN[SC]E*", "COPYING*", "NOTICE*") for file in folder.rglob(name)
        ]
        texts = {file.read_text(errors="replace").strip() for file in files if file.is_file()}
        for text in sorted(texts) or [f"Licensed under {package['license']}."]:
            users[text].append(f"{package['name']} {package['version']}")
    for text, names in users.items():
        print("=" * 80, ", ".join(names), "", text, "", sep="\n")


if __name__ == "__main__":
    main()
