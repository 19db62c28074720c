"""An image that is opened lazily is resized, under the script's limit on pixels and its leave for truncated files."""

import pathlib

from PIL import Image, ImageFile, ImageOps

import coexist

ImageFile.LOAD_TRUNCATED_IMAGES = True
Image.MAX_IMAGE_PIXELS = 70_000


@coexist.task
def thumbnail(image):
    return ImageOps.fit(image, (4, 4)).tobytes(), image.size, image.format


@coexist.task
def load(path):
    with Image.open(path) as image:
        return image.convert("L").resize((2, 2)).tobytes()


def main():
    Image.radial_gradient("L").save("whole.png")
    Image.new("1", (400, 400)).save("huge.png")
    pathlib.Path("cut.png").write_bytes(pathlib.Path("whole.png").read_bytes()[:-900])
    with Image.open("whole.png") as image:
        thumbnail(image)
    load("cut.png")
    try:
        load("huge.png")
    except Image.DecompressionBombError as error:
        print(error)


if __name__ == "__main__":
    main()
