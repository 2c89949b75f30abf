"""Searches for a learning rate with Optuna's ask and tell, as a sweep of a few points at a time.

    python search.py [WHERE]

Run it in this folder, with `optuna` installed beside `launch`. WHERE is a backend or a site, and by default `local`.
"""

import sys

import optuna

from launcher import api

ROUNDS, AT_ONCE = 5, 4

where = sys.argv[1] if sys.argv[1:] else "local"
# With the constant liar, the trials of one round keep away from each other.
sampler = optuna.samplers.TPESampler(seed=0, n_startup_trials=2 * AT_ONCE, constant_liar=True)
study = optuna.create_study(direction="minimize", sampler=sampler)

for _ in range(ROUNDS):
    trials = [study.ask() for _ in range(AT_ONCE)]
    rates = [trial.suggest_float("learning_rate", 1e-4, 10, log=True) for trial in trials]
    run = api.submit("train.yaml", {"sweep.vars.learning_rate": rates}, on=where, tags=["optuna"])
    run.wait()
    loss_at = {row["vars.learning_rate"]: row.get("loss") for row in run.table()}
    for trial, rate in zip(trials, rates, strict=True):
        if isinstance(loss := loss_at[rate], int | float):
            study.tell(trial, loss)
        else:
            study.tell(trial, state=optuna.trial.TrialState.FAIL)

print(f"best learning rate {study.best_params['learning_rate']:.3g}, with a loss of {study.best_value:.3g}")
print("For all the trials, run: launch report --tag optuna --sort loss")
