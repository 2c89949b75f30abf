"""Stands in for your training script: twenty steps of gradient descent on a parabola. Too high a rate diverges."""

import json
import sys
from pathlib import Path

learning_rate, output = float(sys.argv[1]), Path(sys.argv[2])
weight = 0.0
for _ in range(20):
    weight -= learning_rate * 2 * (weight - 3)
if abs(weight) > 100:
    sys.exit("diverged")
(output / "metrics.json").write_text(json.dumps({"loss": (weight - 3) ** 2}))
