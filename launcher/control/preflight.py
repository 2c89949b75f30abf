"""What is refused, and what is said, before planned tasks are submitted."""

from collections.abc import Iterable, Mapping, Sequence

from ..backends import Backend
from ..base.errors import LaunchError, Refusal
from ..hardware.target import ANY_CARD
from ..rules.here import raise_refusals
from ..store.costs import CPU, hourly_price
from .planning import PlannedTask


def require_runnable(tasks: Sequence[PlannedTask], backend: Backend) -> None:
    """Raises if a rule refuses a task, the backend has nothing to run it on, or one of its secrets is not set."""
    for planned in tasks:
        raise_refusals(planned.plan, f"step {planned.task.step}")
        if planned.unavailable:
            raise Refusal(f"step {planned.task.step}: {planned.unavailable}")
    for planned in tasks:
        for name in planned.task.options.secrets if planned.hit is None else ():
            if not backend.has_secret(name):
                raise LaunchError(f"step {planned.task.step}: secrets: {name} is not set. Export it, and run again.")
    backend.require([planned.task for planned in tasks if planned.hit is None])


def require_prices(tasks: Sequence[PlannedTask], prices: Mapping[str, float]) -> None:
    """A budget can be kept only if every task that will run has a price."""
    for planned in tasks:
        resources, target = planned.task.options.resources, planned.plan.target
        if planned.hit is None and hourly_price(prices, resources, target) is None:
            card = resources.gpu.card if resources.gpu.count else CPU
            if card == ANY_CARD:
                raise LaunchError(f"--max-cost: step {planned.task.step} takes any card. Name one that has a price.")
            raise LaunchError(f"--max-cost needs a price for {card}. Add `prices: {{{card}: 0.5}}` to the site file.")


def notes_and_warnings(tasks: Sequence[PlannedTask], backend: Backend) -> Iterable[str]:
    """Where the backend cannot give quite what was asked, and what the rules warn of. Each is said once."""
    requested = {id(planned.task.options): planned.task.options.resources for planned in tasks}.values()
    notes = [f"note: {note}" for resources in requested for note in backend.notes(resources)]
    warnings = [f"warning: {each.why} (rule {each.id})" for planned in tasks for each in planned.plan.warnings]
    return dict.fromkeys([*notes, *warnings])
