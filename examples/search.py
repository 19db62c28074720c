"""Search for a PyTorch network's settings with Optuna, and prune the poor trials. The training runs in a worker.

The study stays in this process, and so does each trial: the objective's calls of it come back here. To give each trial
a fresh process instead, write `study.optimize(coexist.task(objective), ...)`.
"""

import os
import sys

import optuna
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split

import coexist

TRIALS = 12
EPOCHS = 6
BATCH = 64

# 1,797 handwritten digits of 8 x 8 pixels, by E. Alpaydin and C. Kaynak, which come with scikit-learn.
digits = load_digits()
train_x, test_x, train_y, test_y = train_test_split(
    (digits.data / 16).astype("float32"), digits.target, test_size=0.25, random_state=0
)


def objective(trial: optuna.Trial) -> float:
    import torch
    from torch import nn

    torch.manual_seed(0)
    trial.set_user_attr("pid", os.getpid())
    device = "cuda" if torch.cuda.is_available() else "cpu"
    width = trial.suggest_int("width", 16, 128, log=True)
    model = nn.Sequential(nn.Linear(64, width), nn.ReLU(), nn.Linear(width, 10)).to(device)
    optimizer = torch.optim.SGD(model.parameters(), trial.suggest_float("rate", 1e-3, 1, log=True), momentum=0.9)
    pictures, labels = torch.tensor(train_x, device=device), torch.tensor(train_y, device=device)
    for epoch in range(EPOCHS):
        for batch in torch.randperm(len(pictures)).split(BATCH):
            optimizer.zero_grad()
            nn.functional.cross_entropy(model(pictures[batch]), labels[batch]).backward()
            optimizer.step()
        answers = model(torch.tensor(test_x, device=device)).argmax(1).cpu().numpy()
        accuracy = float((answers == test_y).mean())
        trial.report(accuracy, epoch)
        if trial.should_prune():
            raise optuna.TrialPruned
    return accuracy


optuna.logging.set_verbosity(optuna.logging.WARNING)
study = optuna.create_study(
    direction="maximize",
    sampler=optuna.samplers.TPESampler(seed=0),
    pruner=optuna.pruners.MedianPruner(n_startup_trials=2),
)
with coexist.Worker("torch") as worker:
    study.optimize(lambda trial: worker.call(objective, trial), n_trials=TRIALS)

print(f"caller   pid {os.getpid()}, loaded PyTorch: {'torch' in sys.modules}")
for each in study.trials:
    print(
        f"trial {each.number:2} pid {each.user_attrs['pid']}  width {each.params['width']:3}  "
        f"rate {each.params['rate']:.3f}  {each.state.name.lower():8} "
        f"after {len(each.intermediate_values)} of {EPOCHS} epochs"
    )
print(f"The best accuracy is {study.best_value:.1%}, in trial {study.best_trial.number}.")
