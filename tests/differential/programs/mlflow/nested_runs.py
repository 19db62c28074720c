"""Each trial opens a run of its own, under the script's."""

# varies: tracking/*
import os

import mlflow

import coexist

os.environ["MLFLOW_ALLOW_FILE_STORE"] = "true"
mlflow.set_tracking_uri(f"file://{os.getcwd()}/tracking")
mlflow.set_experiment("sweep")


@coexist.task
def trial(rate):
    with mlflow.start_run(run_name=f"rate {rate}", nested=True):
        mlflow.log_metric("loss", rate**2)


def main():
    with mlflow.start_run(run_name="sweep") as parent:
        trial(0.5)
    query = f"tags.mlflow.parentRunId = '{parent.info.run_id}'"
    print(
        [(run.info.run_name, run.data.metrics) for run in mlflow.search_runs(filter_string=query, output_format="list")]
    )


if __name__ == "__main__":
    main()
