"""Two trials run at a time, and one fails in a way that the study is told to catch."""

import optuna

import coexist

optuna.logging.set_verbosity(optuna.logging.ERROR)


@coexist.task
def objective(trial):
    return 1 / trial.suggest_int("width", 0, 2)


def main():
    study = optuna.create_study()
    for width in range(3):
        study.enqueue_trial({"width": width})
    study.optimize(objective, n_trials=3, n_jobs=2, catch=[ZeroDivisionError])
    print([(trial.params, trial.value, trial.state.name) for trial in study.trials])


if __name__ == "__main__":
    main()
