"""LSODA (Hindmarsh and Petzold), which switches between Adams and BDF formulas, on a batch as one banded system.

Its error test takes the worst component, so each lane is as accurate as if solved alone. Lanes share their steps, so
those that hold the others up are moved to a group of their own, and given up if they make no headway there.
"""

import warnings
from collections import deque
from dataclasses import dataclass, replace

import numpy as np

from retrodict.language.arrays import Array, Floats
from retrodict.models.solver.stepping.semi_discrete import SemiDiscrete, just_inside

FIRST_TOLERANCE = 1e-5  # Relative, before any refinement.
_STEPS_PER_ROUND = 500  # At that tolerance. After each round, the lanes that hold the others up are moved aside.
_MAX_ROUNDS = 100  # Between two readings.


@dataclass(frozen=True, eq=False)
class StepControl:
    relative: float
    absolute: Floats
    """(lane, size)."""
    max_step: float
    """Zero is no limit."""

    @property
    def steps_per_round(self) -> int:
        """More where it is tight: each round starts LSODA afresh, and it is then slow to notice stiffness."""
        return round(_STEPS_PER_ROUND * max(1, FIRST_TOLERANCE / self.relative) ** 0.25)


def advance(
    system: SemiDiscrete, state: Floats, start: Array, end: Array, shares: Floats, control: StepControl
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
        some = system if len(index) == len(state) else system.select(index)
        run = _Round(some, ends[0], ends[1], reached, replace(control, absolute=control.absolute[index]))
        path, count, stop = run.integrate(values, shares[first:] - reached)
        result[index, first : first + count] = path[:, :count]
        result[index[run.failed]] = np.nan
        if first + count == len(shares):
            continue
        blamed, now = run.step_limiting(path[:, count]), reached + stop
        if count:
            rounds[index], reached = 0, shares[first + count - 1]
        stall = _stall(now - reached, now, shares[first + count] - now)
        stalls[index] = stalls[index] + stall * blamed if stall else 0
        rounds[index] += blamed
        gave_up[index] = (stalls[index] >= 1) | (rounds[index] >= _MAX_ROUNDS)
        going = ~run.failed & ~gave_up[index]
        parts = [going] if blamed[going].sum() > going.sum() / 2 else [going & blamed, going & ~blamed]
        groups += [(index[part], now, path[part, count]) for part in parts]
    result[~np.isfinite(result).all((1, 2)) | gave_up] = np.nan
    return result, gave_up


def _stall(gain: float, now: float, left: float) -> float:
    """How much a round points to a pole or to endless chatter. A spike looks the same, but only for a few rounds."""
    if gain <= 1e-12 * now:
        return 1 / 2
    return (gain < now / 20 and left > gain * _MAX_ROUNDS) / 16


class _Round:
    """One call of LSODA. Its time is the share of the way past `reached`; lanes that give no number are held still."""

    def __init__(self, system: SemiDiscrete, start: Array, end: Array, reached: float, control: StepControl) -> None:
        self.system, self.control = system, control
        self.duration = end - start
        self.start = start + reached * self.duration
        self.earliest, self.latest = just_inside(start, end)
        self.broken_from: Floats | None = None
        self.recent: deque[Floats] = deque(maxlen=6)

    @property
    def failed(self) -> np.ndarray:
        return np.zeros(len(self.system.batch), bool) if self.broken_from is None else self.broken_from < np.inf

    def integrate(self, state: Floats, shares: Floats) -> tuple[Floats, int, float]:
        """The path (lane, share, size), how many shares it reached, and where it stopped, whose state comes next."""
        from scipy.integrate import ODEintWarning, odeint

        # With a band, SciPy 1.17 misjudges stiffness and takes up to six times the steps, as if it weighed each row as
        # the one `ml` further on. One more diagonal makes that a row of the same component.
        band = self.system.band
        banded = {"ml": band + 1, "mu": band} if band + 1 < state.size else {}
        with warnings.catch_warnings(action="ignore", category=ODEintWarning):
            path, info = odeint(
                self,
                state.ravel(),
                np.concatenate([[0], shares]),
                tcrit=shares[-1:],
                rtol=self.control.relative,
                atol=self.control.absolute.ravel(),
                mxstep=self.control.steps_per_round,
                hmax=self.control.max_step / np.max(self.duration),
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
        state = flat.reshape(len(self.system.batch), -1)
        time = np.minimum(np.maximum(self.start + share * self.duration, self.earliest), self.latest)
        rates = self.system.rhs(time, state)
        rates *= self.duration
        if not np.isfinite(rates.sum()) or self.broken_from is not None:
            self._freeze_failed(share, time, state, rates)
        self.recent.append(rates)
        return rates.ravel()

    def _freeze_failed(self, share: float, time: Array, state: Floats, rates: Floats) -> None:
        """A lane has failed if it gave no number in a step that LSODA did not take back."""
        since = np.full(len(state), np.inf) if self.broken_from is None else self.broken_from
        since[since > share] = np.inf
        if (bad := ~np.isfinite(rates.sum(1)) & (since > share)).any():
            # A state that tends to zero dips below it by its error, which a root or a power cannot take.
            slight = (state < 0) & (state > -self.control.absolute / self.control.relative)
            if slight[bad].any():
                rates[bad] = (self.system.rhs(time, np.where(slight, 0, state)) * self.duration)[bad]
            since[bad & ~np.isfinite(rates.sum(1))] = share
        rates[since <= share] = 0
        self.broken_from = since if (since < np.inf).any() else None

    def step_limiting(self, state: Floats) -> np.ndarray:
        """The lanes whose rates changed most in the last few calls: they are what keeps the steps short."""
        weight = self.control.absolute + self.control.relative * np.abs(state)
        variation = (
            np.nan_to_num((np.ptp(self.recent, axis=0) / weight).max(1), nan=np.inf) if self.recent else weight[:, 0]
        )
        return ~(variation < variation.max() / 4)
