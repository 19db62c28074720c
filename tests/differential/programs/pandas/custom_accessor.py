"""The script registers an accessor, and tqdm adds `progress_apply`."""

import pandas as pd
from tqdm import tqdm

import coexist

tqdm.pandas(disable=True)


@pd.api.extensions.register_dataframe_accessor("geo")
class Geo:
    def __init__(self, frame):
        self._frame = frame

    @property
    def centre(self):
        return float(self._frame.lat.mean()), float(self._frame.lon.mean())


@coexist.task
def locate(frame):
    return frame.geo.centre, frame.lat.progress_apply(round)


def main():
    locate(pd.DataFrame({"lat": [10.2, 20.4], "lon": [1.0, 3.0]}))


if __name__ == "__main__":
    main()
