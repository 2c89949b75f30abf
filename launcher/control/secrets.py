"""Refusing a job whose record would hold the value of a secret."""

import json
import os
from collections.abc import Sequence

from ..base.errors import BadValue
from ..base.typed import unstructure
from ..spec.schema import Task

# A shorter value is likely to be in a spec by chance.
_SHORTEST_SECRET = 6


def refuse_written_secrets(tasks: Sequence[Task]) -> None:
    values = {name: os.environ.get(name, "") for task in tasks for name in task.options.secrets}
    for name, value in values.items():
        for task in tasks if len(value) >= _SHORTEST_SECRET else ():
            if json.dumps(value)[1:-1] in json.dumps(unstructure(task)):
                raise BadValue(
                    ("steps", task.step),
                    f"this step holds the value of the secret {name}, which would be recorded. Let it read ${name}.",
                )
