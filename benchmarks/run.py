"""Time retrodict on inputs made fresh for the run, and print Markdown tables. Needs the `benchmark` extra."""

import argparse
import tempfile
from pathlib import Path

from batch import race_batches
from fields import race_membrane, time_large_fields
from networks import NETWORKS, compare_networks
from races import RACES, race
from tour import FEATURES, MODELS, STOPS, tour
from workers import compare_workers

PARTS = ["races", "models", "features", "workers", "batches", "large_fields", "membrane"]
NAMES = [*PARTS, "tour", *RACES, *STOPS]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME", help=f"a part or a row: {', '.join(NAMES)}")
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--data", type=Path, metavar="DIR", help="race on the tables in DIR/NAME/, such as real data")
    parser.add_argument("--deepxde", metavar="PYTHON", help=f"only race DeepXDE in this Python: {', '.join(NETWORKS)}")
    parser.add_argument("--metropolis-seconds", type=float, default=900, metavar="S", help="for the membrane's peer")
    arguments = parser.parse_args()
    names = set(arguments.names or (NETWORKS if arguments.deepxde else PARTS))
    if unknown := names - set(NETWORKS if arguments.deepxde else NAMES):
        parser.error(f"there is no benchmark {min(unknown)!r}")
    with tempfile.TemporaryDirectory() as scratch:
        if races := [name for name in RACES if names & {name, "races"}]:
            race(races, Path(scratch), arguments.seed, arguments.data)
        names |= {*(MODELS if names & {"models", "tour"} else ()), *(FEATURES if names & {"features", "tour"} else ())}
        if stops := [name for name in STOPS if name in names]:
            tour(stops, Path(scratch), arguments.seed)
        if networks := [name for name in NETWORKS if name in names]:
            compare_networks(networks, Path(scratch), arguments.seed, arguments.deepxde)
        if "workers" in names:
            compare_workers(Path(scratch), arguments.seed)
        if "batches" in names:
            race_batches(Path(scratch), arguments.seed)
        if "large_fields" in names:
            time_large_fields(Path(scratch), arguments.seed)
        if "membrane" in names:
            race_membrane(Path(scratch), arguments.seed, arguments.metropolis_seconds)


if __name__ == "__main__":
    main()
