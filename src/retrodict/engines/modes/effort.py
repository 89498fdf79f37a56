"""How much work a target can be asked for. Nothing is timed, so that a seed always gives the same numbers."""

from retrodict.core.target import Target


def run_cost(target: Target) -> float:
    """A rough guess at the seconds that one draw of a large batch takes."""
    model = target.setup.model
    scoring = 3e-6 + 2e-8 * target.likelihood.num_terms
    if target.slow:
        return scoring + 0.1
    if not model.outputs or target.is_emulated:
        return scoring
    return scoring + (1e-3 if model.runs_user_code or len(model.domain) > 1 or model.method == "pinn" else 1e-4)


def affordable(target: Target, seconds: float, least: int, most: int) -> int:
    """How many draws take about that long, within limits."""
    return int(min(max(seconds / run_cost(target), least), most))
