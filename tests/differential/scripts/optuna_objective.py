"""A study records the same parameters with a task as with the plain function."""

import coexist, optuna


def objective(trial):
    return (trial.suggest_float("x", -9, 9) - 2) ** 2


def search(function):
    study = optuna.create_study(sampler=optuna.samplers.TPESampler(seed=0))
    study.optimize(function, n_trials=3)
    return [trial.params for trial in study.trials]


assert search(coexist.task(objective)) == search(objective)
