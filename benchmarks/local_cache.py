"""The wall time of `seamline optimize` without a server: with no cache, an empty one, and a second time.

    pip install huggingface_hub
    python -m benchmarks.local_cache [--rounds 3] [PATTERN ...]

Each round has a new cache folder. Medians are printed. Exits with 1 if a second run takes more than a
third of the first.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from benchmarks.corpus_models import CORPUS, chosen, prepare


def measure(name, corpus, folder):
    model, samples = prepare(name, corpus)
    (folder / "options.json").write_text(json.dumps({"dims": CORPUS[name].dims}))
    command = [sys.executable, "-m", "seamline", "optimize", model, "--options", folder / "options.json"]
    command += ["--samples", samples] if samples else []
    environment = {key: value for key, value in os.environ.items() if not key.startswith("SEAMLINE_")}
    environment["SEAMLINE_CACHE_DIR"] = str(folder / "cache")

    def seconds(output, *flags):
        start = time.perf_counter()
        subprocess.run(
            [*command, "-o", folder / output, *flags], env=environment, capture_output=True, check=True
        )
        return time.perf_counter() - start

    return seconds("uncached", "--no-cache"), seconds("first"), seconds("second")


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("patterns", nargs="*", default=["minilm"], help=f"Among {', '.join(CORPUS)}.")
    parser.add_argument("--folder", type=Path, default=Path(".cache/corpus"))
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    print("| Model | --no-cache s | First s | Second s | Second / first |")
    print("|---" * 5 + "|")
    too_slow = False
    for name in chosen(arguments.patterns):
        rounds = []
        for _ in range(arguments.rounds):
            with tempfile.TemporaryDirectory() as folder:
                rounds.append(measure(name, arguments.folder, Path(folder)))
        uncached, first, second = map(statistics.median, zip(*rounds, strict=True))
        print(f"| {name} | {uncached:.1f} | {first:.1f} | {second:.1f} | {second / first:.2f} |", flush=True)
        too_slow |= second > first / 3
    return int(too_slow)


if __name__ == "__main__":
    sys.exit(main())
