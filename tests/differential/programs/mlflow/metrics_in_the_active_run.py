"""The script opens a run, and the function logs to it."""

# varies: tracking/*
import os

import mlflow

import coexist

os.environ["MLFLOW_ALLOW_FILE_STORE"] = "true"
mlflow.set_tracking_uri(f"file://{os.getcwd()}/tracking")
mlflow.set_experiment("digits")


@coexist.task
def train(rate):
    mlflow.log_param("rate", rate)
    for step in range(2):
        mlflow.log_metric("loss", rate / (step + 1), step=step)


def main():
    with mlflow.start_run(run_name="baseline") as run:
        train(0.5)
    data = mlflow.get_run(run.info.run_id).data
    print(data.params, data.metrics, [each.info.status for each in mlflow.search_runs(output_format="list")])


if __name__ == "__main__":
    main()
