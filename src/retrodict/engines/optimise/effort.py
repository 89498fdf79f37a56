"""How much work a target can be asked for. Nothing is timed, so that a seed always gives the same numbers."""

from retrodict.inference.target import Target


def run_cost(target: Target) -> float:
    """A rough guess at the seconds that one draw of a large batch takes."""
    predictor = target.predictor
    return 3e-6 + 2e-8 * target.likelihood.num_terms + (0.1 if predictor.is_slow else predictor.seconds)


def affordable(target: Target, seconds: float, least: int, most: int) -> int:
    """How many draws take about that long, within limits."""
    return int(min(max(seconds / run_cost(target), least), most))
