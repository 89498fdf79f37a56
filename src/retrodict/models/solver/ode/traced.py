"""Runge-Kutta methods through diffrax, for engines that need gradients: Tsit5, or Kvaerno5 for a stiff system."""

from collections.abc import Sequence

import diffrax
import jax
import jax.numpy as xp
import numpy as np

from retrodict.language.arrays import Array
from retrodict.models.solver.shared.batch import StateQuery, side_by_side
from retrodict.models.solver.stepping.semi_discrete import EventSchedule, just_inside

MAX_STEPS = 4096  # Reverse-mode differentiation needs a bound.


def traced_solve(
    events: EventSchedule, queries: Sequence[StateQuery], relative: float, absolute: Array, stiff: bool
) -> list[Array]:
    """Each query, (lane, point). All are NaN if the solve fails."""
    system, form, rhs = events.system, events.system.form, events.system.rhs
    controller = diffrax.PIDController(relative / 3, jax.lax.stop_gradient(absolute), norm=lambda x: xp.abs(x).max())

    def advance(state: Array, start: Array, end: Array, shares: Array) -> Array:
        earliest, latest = just_inside(start, end, xp)
        solution = diffrax.diffeqsolve(
            diffrax.ODETerm(lambda share, y, _: rhs(earliest + share * (latest - earliest), y) * (end - start)),
            diffrax.Kvaerno5() if stiff else diffrax.Tsit5(),
            t0=0.0,
            t1=1.0,
            dt0=None,
            y0=state,
            saveat=diffrax.SaveAt(ts=shares),
            stepsize_controller=controller,
            max_steps=MAX_STEPS,
            adjoint=diffrax.ForwardMode() if system.batch.forward_mode else diffrax.RecursiveCheckpointAdjoint(),
            throw=False,
        )
        return xp.where(solution.result == diffrax.RESULTS.successful, solution.ys, np.nan)

    def interval(carried: tuple[Array, Array], end: Array) -> tuple[tuple[Array, Array], Array]:
        state, start = carried
        state = events.arrive(advance(state, start, end, np.ones(1))[0], start, end)
        return (state, end), state

    times = np.unique(np.concatenate([form.time_at(query.points) for query in queries]))
    state, num_events = events.first_state(), events.times.shape[1]
    if not num_events:
        end = times[-1] if times[-1] > form.start else form.end
        states = advance(state, form.start, end, (times - form.start) / (end - form.start)).swapaxes(0, 1)
    else:
        clipped = xp.clip(xp.nan_to_num(events.times, nan=form.start), form.start, times[-1])
        stops = side_by_side([clipped, times[None], np.empty((len(state), 0))], xp)
        order = xp.argsort(stops, axis=1, stable=True)
        first = (state, xp.full((len(state), 1), form.start))
        path = jax.lax.scan(interval, first, xp.take_along_axis(stops, order, 1).T[..., None])[1].swapaxes(0, 1)
        states = xp.take_along_axis(path, xp.argsort(order, axis=1)[:, num_events:, None], 1)
    return system.read(times, states, queries)
