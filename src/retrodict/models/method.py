"""Which method serves a problem's equations."""

import math
import pkgutil
from dataclasses import replace

from retrodict.errors import Finding, ProblemError, listing
from retrodict.inference.model import Model
from retrodict.language.resolver import PART
from retrodict.language.tree import is_call, names_in
from retrodict.likelihood.signature import Signature
from retrodict.models.bpinn.shared.settings import PinnSettings
from retrodict.models.equations.system import System
from retrodict.models.guided_solver import GuidedSolver
from retrodict.models.solver.shared.form import Unsolvable
from retrodict.problem.problem import Problem

_NETWORKS = {
    "last": "retrodict.models.bpinn.last_layer.model:LastLayer",
    "all": "retrodict.models.bpinn.all_weights.model:AllWeights",
}
_ELEMENTS, _FEW_ELEMENTS = "retrodict.models.fem.model:ElementModel", 16


def equation_model(problem: Problem, stored: Signature | None) -> Model:
    """Unless told which, the solver where it applies; the B-PINN where it does not, or where `[pinn]` is given."""
    method = problem.model.get("method", "auto")
    if method == "solver" and problem.pinn:
        raise ProblemError('[pinn] has no effect with method = "solver". Remove one of them.')
    system = System(problem)
    if method == "pinn" or problem.pinn:
        if system.only_solver:
            raise ProblemError(f'{system.only_solver} needs the solver. Remove method = "pinn", and any [pinn].')
        return _network(system, problem)
    try:
        return _solver(system, problem)
    except Unsolvable as error:
        reason = str(error)
    _check_each_state_governed(system)
    if system.only_solver:
        raise ProblemError(f"{system.only_solver} needs the solver, which does not apply: {reason}. Change that.")
    if system.mesh_file or "elements" in problem.model:
        raise ProblemError(f"[model]: finite elements do not apply, since {reason}. Change that.")
    if method == "solver":
        raise ProblemError(f'[model] method = "solver" does not apply: {reason}. Change that, or set method = "pinn".')
    model = _network(system, problem)
    if system.equations and "shapes" not in problem.model:  # Nobody draws a shape by mistake.
        advice = 'If that is a slip, correct the equations. If not, set method = "pinn".'
        finding = Finding("method", f"A B-PINN is used, since the solver does not apply: {reason}. {advice}")
        return replace(model, findings=[finding])
    return model


def _solver(system: System, problem: Problem) -> Model:
    """Finite volumes are quicker for few unknowns in a box. Finite elements serve any domain, and have adjoints."""
    geometry, degree = system.geometry, problem.model.get("elements")
    fields = [prior for name in system.parameters if is_call(prior := problem.prior_of(name), "field")]
    is_large = any("smoothness" in prior.keywords or len(prior.args) - len(prior.keywords) > 1 for prior in fields)
    is_large |= any(math.prod(system.resolver.shapes.get(name, ())) > _FEW_ELEMENTS for name in system.parameters)
    is_needed = bool(degree is not None or geometry.region or len(geometry.space) > 2)
    if is_needed or (is_large and geometry.space):
        try:
            return pkgutil.resolve_name(_ELEMENTS).with_degree(system, degree, has_field=bool(fields))
        except Unsolvable:
            if is_needed:
                raise
    return GuidedSolver.of(system)


def _network(system: System, problem: Problem) -> Model:
    if system.mesh_file and PART in names_in(*system.roots):
        raise ProblemError("A B-PINN is smooth, and cannot tell the parts of a mesh apart. Use the solver alone.")
    settings = PinnSettings.of(problem)
    return pkgutil.resolve_name(_NETWORKS[settings.weights]).of(system, settings)


def _check_each_state_governed(system: System) -> None:
    """A forgotten equation would otherwise leave a state free without a word."""
    if 0 < len(system.equations) < len(system.states):
        uses = system.uses(*(equation.residual for equation in system.equations))
        changing = {use.name for use in uses if any(use.orders)}
        free = [state for state in system.states if state not in changing] or list(system.states)
        statements = (*system.equations, *system.conditions)
        lines = [each.line for each in statements if system.state(free[0]) in system.uses(each.residual)]
        count = "1 equation" if len(system.equations) == 1 else f"{len(system.equations)} equations"
        raise ProblemError(
            f"{lines[0] if lines else '[model] states'}: there are {len(system.states)} states but {count}. "
            f'Add one for {listing(free)}, or set method = "pinn" to let the data alone determine the rest.'
        )
