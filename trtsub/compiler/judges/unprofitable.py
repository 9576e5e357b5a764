"""The judge of engines that would cost more than they save, where they cannot be timed."""

from trtsub.compiler.candidate import Candidate
from trtsub.compiler.decisions import Decisions
from trtsub.compiler.partition import weighs_cost
from trtsub.partition.cost import Estimator


def unprofitable(candidate: Candidate) -> Decisions:
    """It goes by an estimate. It follows the builds, so that cost is not blamed for a refusal."""
    if candidate.builder.runs_plans or not weighs_cost(candidate.program, candidate.options):
        return Decisions()
    estimator = Estimator(candidate.prepared.ranges, candidate.builder.backend.costs)
    losses = estimator.losses(candidate.program).items()
    return Decisions.demoting({each: why for each, why in losses if candidate.may_go(each)})
