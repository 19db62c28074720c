"""The function writes to a data set of a file that the script has open."""

# word: TransferError.*by_reference
# way round: extract(features) -> extract(coexist.by_reference(features))
# varies: *.h5
import h5py

import coexist


@coexist.task
def extract(out):
    out[1:] = [[1, 2]] * (out.shape[0] - 1)


def main():
    with h5py.File("data.h5", "w") as file:
        features = file.create_dataset("features", (3, 2), "f4")
        extract(features)
        print(features[:])


if __name__ == "__main__":
    main()
