"""The function pickles an object of the script's class, and the script loads it, and the other way round."""

import dataclasses
import pathlib
import pickle

import coexist


@dataclasses.dataclass
class Vocabulary:
    words: list


@coexist.task
def extend(path, word):
    vocabulary = pickle.loads(path.read_bytes())
    path.write_bytes(pickle.dumps(Vocabulary([*vocabulary.words, word])))


@coexist.task
def size(path):
    return len(pickle.loads(path.read_bytes()).words)


def main():
    path = pathlib.Path("vocabulary.pkl")
    path.write_bytes(pickle.dumps(Vocabulary(["a"])))
    size(path)
    extend(path, "b")
    print(pickle.loads(path.read_bytes()))


if __name__ == "__main__":
    main()
