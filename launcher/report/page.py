"""The report as one HTML page, with no script and nothing to fetch. Jinja escapes every value that goes into it."""

import json
import time
from collections import defaultdict
from collections.abc import Sequence

from jinja2 import Environment, PackageLoader, StrictUndefined

from ..base.secrets import hide
from ..store.costs import total_cost
from ..store.key_changes import name_some
from ..store.metrics import is_number
from ..store.records import State, TaskStatus
from ..store.runs import overall_state
from .charts import lay_out_graph
from .comparison import Comparison
from .differences import brief_differences, difference_table
from .listings import listing_tables
from .plots import curve_charts, sweep_charts
from .results import Results, brevity_note, phase_tables, run_table, task_table


def page_templates() -> Environment:
    """The report's templates, with the tests and filters that they use."""
    templates = Environment(
        loader=PackageLoader(__package__), autoescape=True, undefined=StrictUndefined, finalize=_without_secrets
    )
    templates.tests["plottable"], templates.filters["cell"] = is_number, _cell
    return templates


def render_page(comparison: Comparison) -> tuple[str, list[str]]:
    """The page, and notes on what it leaves out. For two runs it has their differences."""
    runs, (curves, notes), (sweeps, more_notes) = comparison.runs, curve_charts(comparison), sweep_charts(comparison)
    listings, listing_notes = listing_tables(comparison)
    notes += more_notes + listing_notes
    notes += filter(None, (brevity_note(results.run, results.tasks) for results in runs))
    template = page_templates().get_template("page.html")
    page = template.render(
        title=name_some(list(dict.fromkeys(results.run.record.name for results in runs))),
        overview=run_table(runs),
        means=comparison.mean_tables(),
        metrics=comparison.metric_tables(),
        runs=list(map(_run_sections, runs)),
        differences=brief_differences(difference_table(*runs)) if len(runs) == 2 else None,
        curves=curves,
        sweeps=sweeps,
        listings=listings,
        notes=notes,
    )
    return page, notes


def _without_secrets(value: object) -> object:
    """What a macro returns is a subclass of `str`, and its parts have been through this already."""
    return hide(value) if type(value) is str else value


def _cell(value: object) -> str:
    if is_number(value):
        return format(value, "d" if isinstance(value, int) else ".0f" if 1e4 <= value < 1e9 else ".4g")
    return "" if value is None else value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def _run_sections(results: Results) -> dict[str, object]:
    # The graph has a node for each step, since a sweep's tasks can be thousands.
    needs: dict[str, dict[str, None]] = defaultdict(dict)
    statuses: dict[str, list[TaskStatus]] = defaultdict(list)
    for task, status in results.tasks:
        earlier = (results.run.tasks[other].step for other in task.needs)
        needs[task.step].update(dict.fromkeys(step for step in earlier if step != task.step))
        statuses[task.step].append(status)
    return {
        "id": results.run.id,
        "record": results.run.record,
        "started": time.strftime("%Y-%m-%d %H:%M UTC", time.gmtime(results.run.record.created)),
        "state": overall_state(status for _, status in results.tasks),
        "cost": total_cost(status for _, status in results.tasks),
        "nodes": lay_out_graph({step: list(others) for step, others in needs.items()}),
        "steps": {step: (_step_state(of_step), len(of_step)) for step, of_step in statuses.items()},
        "tasks": task_table(results),
        "phases": phase_tables(results.tasks),
        "plans": _plans(results),
    }


def _step_state(statuses: Sequence[TaskStatus]) -> State:
    return statuses[0].state if len({status.state for status in statuses}) == 1 else overall_state(statuses)


def _plans(results: Results) -> dict[tuple[str, object], dict[str, None]]:
    """The steps that share a plan, by its target and its rows of rule, change and reason."""
    steps_by_plan: dict[tuple[str, object], dict[str, None]] = defaultdict(dict)
    for task, status in results.tasks:
        if plan := status.plan or results.run.submitted_plan(task.id):
            rows = [(rule.id, ", ".join(rule.changes), rule.why) for rule in plan.rules]
            by_rules = " ".join(change for rule in plan.rules for change in rule.changes)
            by_spec = {name: value for name, value in (plan.env | plan.rewrites).items() if name not in by_rules}
            rows += [("", f"{name} = {value}", "set by the spec") for name, value in by_spec.items()]
            steps_by_plan[str(plan.target), tuple(rows)][task.step] = None
    return steps_by_plan
