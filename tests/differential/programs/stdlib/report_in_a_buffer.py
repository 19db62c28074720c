"""The function writes its report to the script's `StringIO`."""

# word: IsolationWarning.*by_reference
# way round: evaluate(report) -> evaluate(coexist.by_reference(report))

import io
import json

import coexist


@coexist.task
def evaluate(out):
    json.dump({"accuracy": 0.5}, out)


def main():
    report = io.StringIO()
    evaluate(report)
    print(report.getvalue())


if __name__ == "__main__":
    main()
