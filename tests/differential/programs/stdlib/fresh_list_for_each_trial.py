"""The script gives each trial a new global list, which the trial fills and returns."""

import coexist

losses = []


@coexist.task
def trial(rate):
    for step in range(3):
        losses.append(rate / (step + 1))
    return losses


def main():
    global losses
    for rate in (1.0, 2.0):
        losses = []
        print(trial(rate))


if __name__ == "__main__":
    main()
