"""The method of lines: a mesh in space, and the shared time stepper for the ODEs that it leaves."""

import numpy as np

from retrodict.models.solver.finite_volume.refinement import Axes, MeshBackend, as_extras
from retrodict.models.solver.finite_volume.scheme import Scheme, carries_fronts, suits_high_order
from retrodict.models.solver.shared.backend import Request, seen_in_logs
from retrodict.models.solver.shared.batch import SolveBatch
from retrodict.models.solver.shared.stages import SemiDiscrete, Wiring
from retrodict.models.solver.stepping.integration import Layout, TimeIntegration
from retrodict.models.solver.stepping.jumps import after_jumps, jump_times
from retrodict.models.solver.stepping.state_switches import has_state_jump


class MethodOfLines(MeshBackend, TimeIntegration):
    plain_floor = rescale_below = 0.1

    def __init__(self, scheme: Scheme, request: Request) -> None:
        form, scope = scheme.form, request.scope
        if suits_high_order(form, list(scope.prior.inputs)) and not seen_in_logs(form, scope):
            scheme = Scheme(form, is_high_order=True)
        super().__init__(scheme, request)
        self.floor = 1e-6 if self.in_logs else self.plain_floor
        self.carries_fronts = carries_fronts(form, list(scope.prior.inputs)) and not scheme.is_high_order
        stated = [*form.rates, *form.all_fluxes]
        stated += [residual for edges in scheme.edges for side in edges.conditions.values() for residual in side]
        if has_state_jump(stated, [*form.uses(*stated), *form.divergences], scope.prior.inputs):
            self.has_derivatives, self.why_no_gradient = False, "the PDE has a switch that depends on a state"
        self.further_stages = [scheme.in_cells(after_jumps(form))] if form.system.jumps else []

    def system(self) -> SemiDiscrete:
        scheme, jump = self.scheme, next(iter(self.further_stages), None)
        return SemiDiscrete(
            first=scheme.first, rates=scheme.rates, jump=jump, read=self.reading.stages, extras=jump_times(self.form)
        )

    def has_moving_layout(self) -> bool:
        return any(steps.symbols & self.form.system.parameters for steps in self.steps)

    def layout(self, batch: SolveBatch, refinement: float) -> Layout:
        request, cuts = self.request, self.cuts(batch)
        shape = (len(batch) // request.num_solves if self.has_moving_layout() else 1, request.num_solves)
        lanes = [np.broadcast_to(own, (len(batch), own.shape[1]))[: shape[0] * shape[1]] for own in cuts]
        at_points = [own.reshape(*shape, -1)[:, request.solve_at] for own in lanes]
        axes, points = self.axes(cuts, refinement), np.arange(len(request.points))
        return Layout(axes, as_extras(cuts), *self.mesh(axes).interpolation(request, points, at_points))

    def wiring(self, key: Axes) -> Wiring:
        return self.mesh(key).wiring

    def tolerances(self, refinement: float) -> tuple[float, float]:
        """They fall a little more slowly than the mesh's error, which at first is much the larger."""
        return super().tolerances(refinement ** (1.5 if self.scheme.is_high_order else 0.5))
