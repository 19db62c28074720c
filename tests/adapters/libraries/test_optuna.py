import functools
import math

import optuna
import pytest

import coexist

pytestmark = pytest.mark.filterwarnings("error::coexist.IsolationWarning")


def objective(trial):
    x = trial.suggest_float("x", -9, 9)
    steps = trial.suggest_int("steps", 2, 4)
    sign = trial.suggest_categorical("sign", [1, -1])
    trial.set_user_attr(
        "seen", [isinstance(trial, optuna.Trial), trial.number, trial.params, type(trial.params) is dict]
    )
    trial.set_user_attr("study", [trial.study.direction.name, [each.value for each in trial.study.trials]])
    if trial.number == 1:
        raise ValueError("a failed trial")
    for step in range(steps):
        trial.report(sign * x + step, step)
        if trial.should_prune():
            raise optuna.TrialPruned(f"at step {step}")
    if trial.number >= 6:
        trial.study.stop()
    return sign * x


def new_study(storage=None):
    pruner = optuna.pruners.MedianPruner(n_startup_trials=1)
    return optuna.create_study(storage=storage, sampler=optuna.samplers.TPESampler(seed=0), pruner=pruner)


def outcome(study):
    return [(each.state, each.params, each.value, each.intermediate_values, each.user_attrs) for each in study.trials]


@pytest.mark.parametrize("storage", [None, "sqlite:///:memory:"])
def test_a_study_is_the_same_as_with_direct_calls(worker, storage):
    direct, sent = new_study(storage), new_study(storage)
    direct.optimize(objective, n_trials=30, catch=ValueError)
    sent.optimize(functools.partial(worker.call, objective), n_trials=30, catch=ValueError)
    assert outcome(sent) == outcome(direct)
    assert {each.state.name for each in sent.trials} == {"COMPLETE", "PRUNED", "FAIL"}
    assert len(sent.trials) < 30


def square(trial):
    return trial.suggest_float("x", -9, 9) ** 2


def test_tasks_run_side_by_side_and_with_ask_and_tell(tmp_path, worker):
    study = new_study(f"sqlite:///{tmp_path}/study.db")
    study.optimize(coexist.task(square), n_trials=4, n_jobs=2)
    trials = [study.ask() for _ in range(3)]
    for trial, value in zip(trials, worker.map(square, trials), strict=True):
        study.tell(trial, value)
    assert len({each.params["x"] for each in study.trials}) == 7
    assert [each.value for each in study.trials] == [each.params["x"] ** 2 for each in study.trials]
    study._storage._backend.remove_session()
    study._storage._backend.engine.dispose()


def test_a_trial_comes_back_as_itself_and_a_finished_one_is_data(worker):
    study = new_study()
    trial = study.ask()
    assert worker.call(lambda given: given, trial) is trial
    assert worker.call(square, optuna.trial.FixedTrial({"x": 3})) == 9
    with pytest.warns(UserWarning, match="Choices"):
        assert worker.call(lambda given: given.suggest_categorical("f", [math.sqrt]) is math.sqrt, trial)
    assert worker.call(lambda given: type(given).__name__, study.tell(trial, 1)) == "FrozenTrial"


@pytest.mark.filterwarnings("always::coexist.IsolationWarning")
def test_a_trial_that_is_an_item_of_a_pipeline_is_reported():
    with pytest.warns(coexist.IsolationWarning, match="only a copy of a Trial"):
        list(coexist.pipeline([new_study().ask()], square))
