"""The report as one HTML page, with no script and nothing to fetch. Jinja escapes every value that goes into it."""

import json
import time
from collections import defaultdict
from collections.abc import Sequence

from jinja2 import Environment, PackageLoader, StrictUndefined

from ..base.secrets import hide
from ..lane import Curve, Scatter
from ..store.costs import total_cost
from ..store.records import State, TaskStatus
from ..store.runs import overall_state
from .charts import Chart, lay_out_graph
from .curves import MOST_CURVES, Points, is_number, read_curves
from .results import Results, brevity_note, brief_differences, difference_table, metric_tables, phase_tables, task_table


def render_page(runs: Sequence[Results]) -> tuple[str, list[str]]:
    """The page of one run, or of two with their differences, and notes on what it leaves out."""
    templates = Environment(
        loader=PackageLoader(__package__), autoescape=True, undefined=StrictUndefined, finalize=_without_secrets
    )
    templates.tests["plottable"], templates.filters["cell"] = is_number, _cell
    charts, notes = _charts(runs)
    notes += filter(None, (brevity_note(results.run, results.tasks) for results in runs))
    page = templates.get_template("page.html").render(
        title=" and ".join(dict.fromkeys(results.run.record.name for results in runs)),
        runs=list(map(_run_sections, runs)),
        differences=brief_differences(difference_table(*runs)) if len(runs) == 2 else None,
        charts=charts,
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
        "metrics": metric_tables(results.tasks),
        "plans": _plans(results),
    }


def _step_state(statuses: Sequence[TaskStatus]) -> State:
    return statuses[0].state if len({status.state for status in statuses}) == 1 else overall_state(statuses)


def _charts(runs: Sequence[Results]) -> tuple[list[Chart], list[str]]:
    """The charts, and notes on what they leave out. Tasks share a chart if their lanes describe it alike."""
    files_by_omission: dict[str, dict[object, None]] = defaultdict(dict)
    curves: dict[Curve, dict[str, Points]] = defaultdict(dict)
    scatters: dict[Scatter, dict[str, Points]] = defaultdict(dict)
    for results in runs:
        for task, status in results.tasks:
            label, display = f"{task.label} of {results.run.id}" if runs[1:] else task.label, results.display(task)
            logged = read_curves(results.run, task.id, status)
            if logged.omission:
                files_by_omission[logged.omission][logged.path] = None
            for name, points in logged.by_name.items():
                if (curve := display.curves.get(name, Curve(name))) in curves or len(curves) < MOST_CURVES:
                    curves[curve][label] = points
                else:
                    files_by_omission[f"only the first {MOST_CURVES} are drawn"][logged.path] = None
            for scatter in display.scatters:
                x, y = status.metrics.get(scatter.x_metric), status.metrics.get(scatter.y_metric)
                if is_number(x) and is_number(y):
                    scatters[scatter][label] = [(x, y)]
    charts = [Chart(scatter.title, scatter.x_label, series, has_lines=False) for scatter, series in scatters.items()]
    notes = [
        f"curves are left out of {next(iter(files))}{f' and {len(files) - 1} more' * (len(files) > 1)}: {omission}."
        for omission, files in files_by_omission.items()
    ]
    return charts + [Chart(curve.title, curve.x_label, series) for curve, series in curves.items()], notes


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
