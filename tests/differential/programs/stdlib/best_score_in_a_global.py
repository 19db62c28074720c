"""The function keeps the best score so far in a global dict."""

# word: IsolationWarning.*best.*by_reference
# way round: best = {"score": 0.0} -> best = coexist.by_reference({"score": 0.0})
import coexist

best = {"score": 0.0}


@coexist.task
def evaluate(score):
    if score > best["score"]:
        best["score"] = score
        print("a new best:", score)


def main():
    for score in (0.7, 0.6):
        evaluate(score)
    print(best["score"])


if __name__ == "__main__":
    main()
