"""The function opens an HDF5 file by its path, and adds a data set."""

# varies: *.h5
import h5py
import numpy as np

import coexist


@coexist.task
def extract(path):
    with h5py.File(path, "a") as file:
        file.create_dataset("features", data=file["images"][:].mean(axis=1), compression="gzip")
        return dict(file["images"].attrs)


def main():
    with h5py.File("data.h5", "w") as file:
        file["images"] = np.arange(6.0).reshape(2, 3)
        file["images"].attrs["scale"] = 255
    extract("data.h5")
    with h5py.File("data.h5") as file:
        print(file["features"][:])


if __name__ == "__main__":
    main()
