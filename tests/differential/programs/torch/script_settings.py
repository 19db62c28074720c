"""The default dtype, print options, autocast and inference mode apply inside the function."""

# word: IsolationWarning.*Enter `torch.inference_mode\(\)` inside the function
# way round: project(torch.ones(1, 2, d -> coexist.task(torch.inference_mode()(project.__wrapped__))(torch.ones(1, 2, d
import torch

import coexist

torch.set_default_dtype(torch.float64)
torch.set_printoptions(precision=2, sci_mode=False)


@coexist.task
def project(x):
    y = x @ torch.full((2, 2), 1 / 3, dtype=x.dtype)
    print(y, torch.ones(1).dtype, torch.is_inference_mode_enabled(), torch.is_grad_enabled())


def main():
    project(torch.ones(1, 2))
    with torch.autocast("cpu", dtype=torch.bfloat16), torch.inference_mode():
        project(torch.ones(1, 2, dtype=torch.float32))


if __name__ == "__main__":
    main()
