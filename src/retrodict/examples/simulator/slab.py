"""Stands in for a compiled solver: heat flowing into a slab whose face is warmed by a heater.

Usage: python3 slab.py DECK. The deck names the table of depths and times to read, and the table to write.
"""

import csv
import math
import sys


def read_deck(path: str) -> dict[str, str]:
    with open(path) as deck:
        entries = [line.partition("#")[0].partition("=") for line in deck]
    return {key.strip(): value.strip() for key, _, value in entries}


def temperature_rise(deck: dict[str, str], depth: float, time: float) -> float:
    """For a constant flux into a half-space (Carslaw and Jaeger)."""
    conductivity, flux = float(deck["conductivity"]), float(deck["flux"])
    reach = 2 * math.sqrt(conductivity / float(deck["heat_capacity"]) * time)
    spread = reach / math.sqrt(math.pi) * math.exp(-((depth / reach) ** 2))
    return flux / conductivity * (spread - depth * math.erfc(depth / reach))


def main() -> None:
    deck = read_deck(sys.argv[1])
    with open(deck["probes"], newline="") as probes, open(deck["results"], "w") as results:
        results.write("rise\n")
        for probe in csv.DictReader(probes):
            results.write(f"{temperature_rise(deck, float(probe['depth']), float(probe['time']))!r}\n")


if __name__ == "__main__":
    main()
