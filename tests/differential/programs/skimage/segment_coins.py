"""An image is thresholded, labelled and measured."""

import numpy as np
from skimage import draw, filters, measure, transform

import coexist


@coexist.task
def segment(image, warp):
    image = transform.warp(image, warp.inverse)
    labels = measure.label(image > filters.threshold_otsu(image))
    return labels, measure.regionprops_table(labels, properties=("area", "centroid"))


@coexist.task
def regions(labels):
    return [region.bbox for region in measure.regionprops(labels)]


def main():
    image = np.zeros((24, 24))
    for centre in ((6, 6), (15, 16)):
        image[draw.disk(centre, 4)] = 1
    labels, _ = segment(image, transform.AffineTransform(translation=(1, 0)))
    regions(labels)


if __name__ == "__main__":
    main()
