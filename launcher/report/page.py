"""The report as one HTML page, with no script and nothing to fetch."""

import json
import time
from collections import defaultdict
from collections.abc import Iterable, Sequence
from html import escape
from pathlib import Path
from typing import Any

from ..spec.schema import Task
from ..store.costs import total_cost
from ..store.records import TaskStatus
from ..store.runs import overall_state
from .charts import chart, graph
from .results import Curve, Results, curves, differences, is_number, metric_tables, task_table

_POLICY = "default-src 'none'; style-src 'unsafe-inline'"
_CURVES = {
    "train_kl": ("Training loss (KL)", "step"),
    "validation_kl": ("Validation loss (KL)", "step"),
    "error_by_layer": ("Error by layer, as a share of the hidden state", "layer"),
}


def _cell(value: Any) -> str:
    if is_number(value):
        digits = "d" if isinstance(value, int) else ".0f" if 1e4 <= value < 1e9 else ".4g"
        return f'<td class="number">{value:{digits}}</td>'
    text = "" if value is None else value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
    return f"<td>{escape(text)}</td>"


def _table(header: Sequence[str], rows: Iterable[Sequence[Any]]) -> str:
    head = "".join(f"<th>{escape(name)}</th>" for name in header)
    body = "".join(f"<tr>{''.join(map(_cell, each))}</tr>" for each in rows)
    return f'<div class="wide"><table><thead><tr>{head}</tr></thead><tbody>{body}</tbody></table></div>' if body else ""


def _graph(results: Results) -> str:
    """One node for each step, since a sweep's tasks can be thousands."""
    needs: dict[str, dict[str, None]] = {}
    statuses: dict[str, list[TaskStatus]] = defaultdict(list)
    for task, status in results.tasks():
        earlier = (results.run.tasks[other].step for other in task.needs)
        needs.setdefault(task.step, {}).update(dict.fromkeys(step for step in earlier if step != task.step))
        statuses[task.step].append(status)
    states = {}
    for step, found in statuses.items():
        state = found[0].state if len({each.state for each in found}) == 1 else overall_state(found)
        states[step] = state.value, state.value + f", {len(found)} tasks" * (len(found) > 1)
    return f'<div class="wide">{graph({step: list(others) for step, others in needs.items()}, states)}</div>'


def _charts(runs: Sequence[Results]) -> str:
    series: dict[str, dict[str, Curve]] = defaultdict(dict)
    sizes: dict[str, Curve] = {}
    for results in runs:
        for task, status in results.tasks():
            name = task.label + f" of {results.run.id}" * (len(runs) > 1)
            for kind, curve in curves(results.run, task.id, status).items():
                series[kind][name] = curve
            if all(map(is_number, point := (status.metrics.get("size_mib"), status.metrics.get("kl")))):
                sizes[name] = [point]  # type: ignore[list-item]
    figures = [chart("KL against size", "size (MiB)", sizes, joined=False)] if sizes else []
    figures += [chart(*_CURVES.get(kind, (kind, "step")), curves) for kind, curves in series.items()]
    return f'<div class="charts">{"".join(figures)}</div>' if figures else ""


def _plans(results: Results) -> str:
    steps: dict[str, dict[str, Task]] = {}
    for task, status in results.tasks():
        if plan := status.plan or results.run.submitted_plan(task.id):
            rows = [(rule.id, ", ".join(rule.changes), rule.why) for rule in plan.rules]
            by_rules = " ".join(change for rule in plan.rules for change in rule.changes)
            own = {name: value for name, value in (plan.env | plan.rewrites).items() if name not in by_rules}
            rows += [("", f"{name} = {value}", "set by the spec") for name, value in own.items()]
            changes = _table(("rule", "change", "why"), rows) or "<p>Nothing is changed.</p>"
            steps.setdefault(f"{escape(str(plan.target))}</summary>{changes}", {})[task.step] = task
    return "".join(
        f"<details open><summary>{escape(', '.join(names))} on {rest}</details>" for rest, names in steps.items()
    )


def _summary(results: Results) -> str:
    record, cost = results.run.record, total_cost(results.statuses.values())
    started = time.strftime("%Y-%m-%d %H:%M UTC", time.gmtime(record.created))
    text = f"Run {results.run.id} of {record.spec}, on {record.backend}, started {started}: "
    text += f"{overall_state(results.statuses.values())}{'' if cost is None else f', at a cost of {cost:.4g}'}."
    return f"<p>{escape(text)}</p>"


def page(runs: Sequence[Results]) -> str:
    """Of one run, or of two with their differences."""
    sections: dict[str, str] = {}
    if len(runs) == 2:
        header = "task", "key", *(results.run.id for results in runs)
        sections["Differences"] = _table(header, differences(*runs)) or "<p>There are none.</p>"
    for results in runs:
        of = f" of {results.run.id}" * (len(runs) > 1)
        sections |= {f"Graph{of}": _graph(results), f"Tasks{of}": _table(*task_table(results))}
        sections[f"Results{of}"] = "".join(_table(*each) for each in metric_tables(results))
    sections["Curves"] = _charts(runs)
    sections |= {"Rewrites" + f" of {each.run.id}" * (len(runs) > 1): _plans(each) for each in runs}
    title = escape(" and ".join(dict.fromkeys(results.run.record.name for results in runs)))
    return (
        f'<!DOCTYPE html><html lang="en"><head><meta charset="utf-8"><title>{title}</title>'
        f'<meta http-equiv="Content-Security-Policy" content="{_POLICY}">'
        '<meta name="viewport" content="width=device-width, initial-scale=1">'
        f"<style>{Path(__file__).with_suffix('.css').read_text()}</style></head><body><h1>{title}</h1>"
        f"{''.join(map(_summary, runs))}"
        f"{''.join(f'<h2>{name}</h2>{body}' for name, body in sections.items() if body)}</body></html>\n"
    )
