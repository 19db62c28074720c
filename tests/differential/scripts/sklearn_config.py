"""A library's process-wide switch applies in the worker."""

import coexist, numpy as np, sklearn
from sklearn.preprocessing import StandardScaler

sklearn.set_config(transform_output="pandas")
assert coexist.launch(lambda: type(StandardScaler().fit_transform(np.eye(2))).__name__) == ("DataFrame",)
