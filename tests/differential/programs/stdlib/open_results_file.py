"""The function writes rows to a file that the script has opened."""

# word: TransferError.*by_reference
# way round: evaluate(file) -> evaluate(coexist.by_reference(file))
import csv

import coexist


@coexist.task
def evaluate(out):
    csv.writer(out).writerows([["a", 0.5], ["b", 0.75]])


def main():
    with open("scores.csv", "w+", newline="") as file:
        file.write("name,score\n")
        evaluate(file)
        file.write("end\n")


if __name__ == "__main__":
    main()
