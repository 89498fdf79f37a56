"""ODEs through diffrax, for engines that need gradients."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

import diffrax
import jax
import jax.numpy as xp
import numpy as np

from retrodict.language.arrays import Array
from retrodict.models.solver.lanes import Ask
from retrodict.models.solver.reading import read
from retrodict.models.solver.switches import side_by_side
from retrodict.models.solver.volumes import Volumes

if TYPE_CHECKING:
    from retrodict.models.solver.evolution import Evolution

MAX_STEPS = 4096


def traced_solve(plan: "Evolution", volumes: Volumes, asks: Sequence[Ask], refinement: float) -> list[Array]:
    """Each ask, (lane, point). All are NaN if the solve fails."""
    asked = plan.times(asks)
    times = np.unique(np.concatenate(asked))
    absolute = jax.lax.stop_gradient(plan.absolute(plan.sizes(volumes), refinement))
    controller = diffrax.PIDController(
        rtol=plan.tolerance(refinement) / 3, atol=absolute, norm=lambda x: xp.abs(x).max()
    )
    method = diffrax.Kvaerno5() if plan.stiff else diffrax.Tsit5()

    rates_in_time = volumes.rates

    def advance(state: Array, start: Array, end: Array, shares: Array) -> Array:
        margin = xp.minimum(1e-14 * xp.maximum(xp.abs(start), xp.abs(end)), (end - start) / 2)

        def rates(share: Array, state: Array, _: None) -> Array:
            time = start + margin + share * (end - start - 2 * margin)
            return rates_in_time(time, state) * (end - start)

        solution = diffrax.diffeqsolve(
            diffrax.ODETerm(rates),
            method,
            t0=0.0,
            t1=1.0,
            dt0=None,
            y0=state,
            saveat=diffrax.SaveAt(ts=shares),
            stepsize_controller=controller,
            max_steps=MAX_STEPS,
            adjoint=diffrax.ForwardMode() if plan.carries_slopes else diffrax.RecursiveCheckpointAdjoint(),
            throw=False,
        )
        return xp.where(solution.result == diffrax.RESULTS.successful, solution.ys, np.nan)

    state = plan.course.first_state(volumes)
    jump_times, events = plan.course.events(volumes)
    if not events.shape[1]:
        end = times[-1] if times[-1] > plan.start else plan.end
        states = advance(state, plan.start, end, (times - plan.start) / (end - plan.start)).swapaxes(0, 1)
    else:
        jump = plan.course.jumper(volumes)

        def leg(carried: tuple[Array, ...], end: Array) -> tuple[tuple[Array, ...], Array]:
            state, start, pending = carried
            due = pending & (jump_times <= end)
            state = jump(end, advance(state, start, end, np.ones(1))[0], due)
            return (state, end, pending & ~due), state

        events = xp.clip(xp.nan_to_num(events, nan=plan.start), plan.start, times[-1])
        stops = side_by_side([events, times[None], np.empty((len(state), 0))], xp)
        order = xp.argsort(stops, axis=1, stable=True)
        pending = xp.broadcast_to(jump_times >= plan.start, (len(state), jump_times.shape[1]))
        first = (state, xp.full((len(state), 1), plan.start), pending)
        path = jax.lax.scan(leg, first, xp.take_along_axis(stops, order, 1).T[..., None])[1].swapaxes(0, 1)
        states = xp.take_along_axis(path, xp.argsort(order, axis=1)[:, events.shape[1] :, None], 1)
    return read(volumes, times, states, asks, [np.searchsorted(times, t) for t in asked])
