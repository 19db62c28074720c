"""A study in a database is driven by `ask` and `tell`, and its best trial is run again."""

# varies: study.db
import optuna

import coexist

optuna.logging.set_verbosity(optuna.logging.WARNING)


@coexist.task
def objective(trial):
    x = trial.suggest_float("x", -5, 5)
    return (x - 2) ** 2


def main():
    sampler = optuna.samplers.RandomSampler(seed=0)
    study = optuna.create_study(study_name="x", storage="sqlite:///study.db", sampler=sampler, load_if_exists=True)
    for _ in range(2):
        trial = study.ask()
        study.tell(trial, objective(trial))
    print(len(study.trials), study.best_params, objective(study.best_trial))


if __name__ == "__main__":
    main()
