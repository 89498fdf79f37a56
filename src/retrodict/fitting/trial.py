"""Trying the model at draws from the prior, to name the fault when it gives nothing to fit."""

import numpy as np

from retrodict.errors import ProblemError
from retrodict.inference.model import Prepared
from retrodict.inference.setup import Setup
from retrodict.language.arrays import Array
from retrodict.language.binders import why_it_fails
from retrodict.language.printer import show
from retrodict.language.program import Program
from retrodict.language.tree import Call, Node, applications, walk
from retrodict.likelihood.observation import Observation
from retrodict.numerics.rows import take
from retrodict.priors.prior import Values
from retrodict.runtime.context import Context
from retrodict.runtime.serialisation import State


def check_model_answers(setup: Setup, prepared: Prepared, context: Context) -> None:
    """Raises ProblemError if no draw from the prior gives the readings a distribution."""
    prior, likelihood, traits, predictor = setup.prior, setup.likelihood, setup.model.traits, prepared.target.predictor
    # Programs, tables and networks cost too much to try for nothing, and explain their own failures.
    if not likelihood.observations or not traits.answers_anywhere or traits.is_trained or predictor.is_slow:
        return
    most = 64 if setup.signature.outputs else int(np.clip(2**24 // max(likelihood.num_terms, 1), 16, 4096))
    for count in (2, 16, most):
        z = prior.sample(context.rng("trial"), count)
        values = prior.values(z)
        noises = likelihood.noise(values, predictor.function(z))
        usable = [_usable(noise, count, o) for o, noise in noises.items()]
        if np.all([each.all(axis=1) for each in usable], axis=0).any():
            return
    for (o, noise), each in zip(noises.items(), usable, strict=True):
        if not each.all(axis=1).any():
            index = int(np.argmin(each.sum(axis=0)))
            broken = [rule for holds, rule in noise.rules() if not np.broadcast_to(holds, each.shape)[0, index]]
            finite = all(np.isfinite(np.broadcast_to(arg, each.shape)[0, index]) for arg in noise.args)
            fault = (
                f"{o.spec.name} noise is impossible, since {broken[0]}"
                if finite and broken
                else _culprit(o, setup, prepared.state, take(values, slice(1)), index)
            )
            raise ProblemError(
                f"{o.row_set.place}: the model gives no answer at any of {count} draws from the priors. In row "
                f"{o.row_set.row_number(index)}, {fault}. Correct the model or the "
                "priors, or leave such rows out with `where`."
            )


def _usable(noise: Array, count: int, o: Observation) -> np.ndarray:
    usable = np.ones((count, o.size), bool)
    with np.errstate(all="ignore"):
        for holds in [*map(np.isfinite, noise.args), *(holds for holds, _ in noise.rules())]:
            usable &= holds
    return usable


def _culprit(o: Observation, setup: Setup, state: State, values: Values, index: int) -> str:
    """The innermost part of the expression that makes it NaN or infinite."""
    forward = setup.model.bind(setup.likelihood.probes, setup, state, Context(is_for_plot=True))
    answers = dict(zip(setup.likelihood.probes, forward(values, np), strict=True))
    nodes = walk(*o.spec.arguments.values(), stop=o.probes.__contains__)
    program = Program(nodes, given=o.probes)
    row = {name: column[index : index + 1] for name, column in o.row_set.columns.items()}
    given = [answers[probe][:, index : index + 1] for probe in o.probes.values()]
    results = dict(zip(nodes, (np.ravel(x)[0] for x in setup.prior.evaluate(program, values, row, given)), strict=True))

    def faulty(candidates: Array) -> Node | None:
        return next((n for n in candidates if isinstance(results.get(n), float) and not np.isfinite(results[n])), None)

    node = faulty(o.spec.arguments.values())
    while node and (inner := faulty(node.children)):
        node = inner
    if node is None or applications([node], setup.signature.outputs)[-1:] == [node]:
        return "the equations cannot be solved"
    if reason := why_it_fails([node]):
        return reason
    inputs = ", ".join(f"{results[arg]:.4g}" for arg in node.children) if isinstance(node, Call) else ""
    return f"{show(node)} is {results[node]}" + (f" (from {inputs})" if inputs else "")
