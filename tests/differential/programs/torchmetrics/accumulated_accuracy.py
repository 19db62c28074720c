"""The function updates the script's metric, which the script then computes."""

# word: IsolationWarning.*by_reference
# way round: metric.update(scores, labels) -> metric.update(scores, labels); return metric
# way round: evaluate(accuracy) -> accuracy = evaluate(accuracy)
import torch
import torchmetrics

import coexist


@coexist.task
def evaluate(metric):
    scores, labels = torch.tensor([0.9, 0.2, 0.7]), torch.tensor([1, 0, 0])
    metric.update(scores, labels)


def main():
    accuracy = torchmetrics.Accuracy("binary")
    accuracy.update(torch.tensor([0.9]), torch.tensor([1]))
    evaluate(accuracy)
    print(accuracy.compute())


if __name__ == "__main__":
    main()
