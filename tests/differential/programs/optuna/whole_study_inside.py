"""The function runs a whole study, as quietly as the script has asked."""

import optuna

import coexist

optuna.logging.set_verbosity(optuna.logging.WARNING)


@coexist.task
def search(trials):
    study = optuna.create_study(sampler=optuna.samplers.RandomSampler(seed=0))
    study.optimize(lambda trial: trial.suggest_float("x", 0, 1) ** 2, n_trials=trials)
    return study.best_params, optuna.logging.get_verbosity()


def main():
    search(3)


if __name__ == "__main__":
    main()
