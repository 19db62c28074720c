"""A seeded study with conditional parameters, attributes and a pruner."""

import optuna

import coexist


@coexist.task
def objective(trial):
    rate = trial.suggest_float("rate", 0.01, 1, log=True)
    if trial.suggest_categorical("schedule", ["flat", "decay"]) == "decay":
        rate /= trial.suggest_int("factor", 1, 3)
    trial.set_user_attr("number", trial.number)
    loss = 1.0
    for step in range(4):
        loss *= 1 - rate
        trial.report(loss, step)
        if trial.should_prune():
            raise optuna.TrialPruned(f"Stopped at step {step}.")
    return loss


def main():
    study = optuna.create_study(
        study_name="rates",
        sampler=optuna.samplers.TPESampler(seed=0),
        pruner=optuna.pruners.MedianPruner(n_startup_trials=1),
    )
    study.optimize(objective, n_trials=4)
    for trial in study.trials:
        print(trial.state.name, trial.params, trial.user_attrs, trial.intermediate_values)


if __name__ == "__main__":
    main()
