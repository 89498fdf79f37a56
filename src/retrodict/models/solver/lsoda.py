"""Many lanes as one banded system for LSODA (Hindmarsh and Petzold), which tells stiff from non-stiff by itself.

Its error test takes the worst component, so each lane is as accurate as if solved alone. Lanes share their steps, so
those that hold the others up are moved to a group of their own, and given up if they make no headway there.
"""

import warnings
from collections import deque
from dataclasses import dataclass

import numpy as np
from scipy.integrate import ODEintWarning, odeint

from retrodict.language.arrays import Array, Floats
from retrodict.models.solver.volumes import Volumes

MAX_ROUNDS = 100
"""Between two readings."""


@dataclass(frozen=True, eq=False)
class Tolerance:
    relative: float
    absolute: Floats
    """(lane, size)."""

    @property
    def steps_per_round(self) -> int:
        """More where it is tight: each round starts LSODA afresh, and it is then slow to notice stiffness."""
        return round(500 * max(1, 1e-5 / self.relative) ** 0.25)


def advance(
    volumes: Volumes, state: Floats, start: Array, end: Array, shares: Floats, tolerance: Tolerance
) -> tuple[Floats, np.ndarray]:
    """The states (lane, share, size) at rising shares, above zero, of the way from `start` to `end`.

    Times are numbers or (lane, 1). A failed lane is NaN; the second result marks those that took too many steps.
    """
    result = np.full((len(state), len(shares), state.shape[1]), np.nan)
    rounds, stalls, gave_up = np.zeros(len(state)), np.zeros(len(state)), np.zeros(len(state), bool)
    alive = np.flatnonzero(np.isfinite(state).all(1))
    groups = [(alive, 0.0, state[alive])]
    while groups:
        index, reached, values = groups.pop()
        if not len(index):
            continue
        first = int(np.searchsorted(shares, reached, side="right"))
        ends = [time[index] if np.ndim(time) else time for time in (start, end)]
        some = volumes if len(index) == len(state) else volumes.select(index)
        system = _System(some, ends[0], ends[1], reached, Tolerance(tolerance.relative, tolerance.absolute[index]))
        path, count, stop = system.run(values, shares[first:] - reached)
        result[index, first : first + count] = path[:, :count]
        result[index[system.failed]] = np.nan
        if first + count == len(shares):
            continue
        blamed, now = system.restless(path[:, count]), reached + stop
        if count:
            rounds[index], reached = 0, shares[first + count - 1]
        stall = _stall(now - reached, now, shares[first + count] - now)
        stalls[index] = stalls[index] + stall * blamed if stall else 0
        rounds[index] += blamed
        gave_up[index] = (stalls[index] >= 1) | (rounds[index] >= MAX_ROUNDS)
        going = ~system.failed & ~gave_up[index]
        parts = [going] if blamed[going].sum() > going.sum() / 2 else [going & blamed, going & ~blamed]
        groups += [(index[part], now, path[part, count]) for part in parts]
    result[~np.isfinite(result).all((1, 2)) | gave_up] = np.nan
    return result, gave_up


def _stall(gain: float, now: float, left: float) -> float:
    """How much a round points to a pole or to endless chatter. A spike looks the same, but only for a few rounds."""
    if gain <= 1e-12 * now:
        return 1 / 2
    return (gain < now / 20 and left > gain * MAX_ROUNDS) / 16


class _System:
    """The rates per share of the way, counted from `reached`, with lanes that give no number held still."""

    def __init__(self, volumes: Volumes, start: Array, end: Array, reached: float, tolerance: Tolerance) -> None:
        self.volumes, self.tolerance = volumes, tolerance
        self.duration = end - start
        self.start = start + reached * self.duration
        # At either end the equations must be read on this side of a switch.
        margin = np.minimum(1e-14 * np.maximum(np.abs(start), np.abs(end)), self.duration / 2)
        self.earliest, self.latest = start + margin, end - margin
        self.broken_from: Floats | None = None
        self.recent: deque[Floats] = deque(maxlen=6)

    @property
    def failed(self) -> np.ndarray:
        return np.zeros(len(self.volumes.lanes), bool) if self.broken_from is None else self.broken_from < np.inf

    def run(self, state: Floats, shares: Floats) -> tuple[Floats, int, float]:
        """The path (lane, share, size), how many shares it reached, and where it stopped, whose state comes next."""
        # With a band, SciPy 1.17 misjudges stiffness and takes up to six times the steps, as if it weighed each row as
        # the one `ml` further on. One more diagonal makes that a row of the same component.
        band = self.volumes.band
        banded = {"ml": band + 1, "mu": band} if band + 1 < state.size else {}
        with warnings.catch_warnings(action="ignore", category=ODEintWarning):
            path, info = odeint(
                self,
                state.ravel(),
                np.concatenate([[0], shares]),
                tcrit=shares[-1:],
                rtol=self.tolerance.relative,
                atol=self.tolerance.absolute.ravel(),
                mxstep=self.tolerance.steps_per_round,
                hmax=self.volumes.scheme.longest_step / np.max(self.duration),
                full_output=True,
                **banded,
            )
        path = path.reshape(len(path), *state.shape).swapaxes(0, 1)
        if "success" in info["message"]:
            return path[:, 1:], len(shares), shares[-1]
        count = int(np.argmin(np.append(info["tcur"][:-1] >= shares[:-1], False)))
        before = shares[count - 1] if count else 0.0
        if before < info["tcur"][count] < shares[count] and "Illegal" not in info["message"]:
            return path[:, 1:], count, info["tcur"][count]
        path[:, count + 1] = path[:, count]
        return path[:, 1:], count, before

    def __call__(self, flat: Floats, share: float) -> Floats:
        state = flat.reshape(len(self.volumes.lanes), -1)
        time = np.minimum(np.maximum(self.start + share * self.duration, self.earliest), self.latest)
        rates = self.volumes.rates(time, state)
        rates *= self.duration
        if not np.isfinite(rates.sum()) or self.broken_from is not None:
            self._mend(share, time, state, rates)
        self.recent.append(rates)
        return rates.ravel()

    def _mend(self, share: float, time: Array, state: Floats, rates: Floats) -> None:
        """A lane has failed if it gave no number in a step that LSODA did not take back."""
        since = np.full(len(state), np.inf) if self.broken_from is None else self.broken_from
        since[since > share] = np.inf
        if (bad := ~np.isfinite(rates.sum(1)) & (since > share)).any():
            # A state that tends to zero dips below it by its error, which a root or a power cannot take.
            slight = (state < 0) & (state > -self.tolerance.absolute / self.tolerance.relative)
            if slight[bad].any():
                rates[bad] = (self.volumes.rates(time, np.where(slight, 0, state)) * self.duration)[bad]
            since[bad & ~np.isfinite(rates.sum(1))] = share
        rates[since <= share] = 0
        self.broken_from = since if (since < np.inf).any() else None

    def restless(self, state: Floats) -> np.ndarray:
        """The lanes whose rates changed most in the last few calls: they are what keeps the steps short."""
        weight = self.tolerance.absolute + self.tolerance.relative * np.abs(state)
        unrest = (
            np.nan_to_num((np.ptp(self.recent, axis=0) / weight).max(1), nan=np.inf) if self.recent else weight[:, 0]
        )
        return ~(unrest < unrest.max() / 4)
