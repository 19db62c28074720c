"""Transforms move an image with its boxes, and a small network is run on the result."""

import torch
from torchvision import models, tv_tensors
from torchvision.transforms import v2

import coexist

transform = v2.Compose([v2.RandomHorizontalFlip(p=1), v2.Resize(32), v2.ToDtype(torch.float32, scale=True)])


@coexist.task
def detect(model, image, boxes):
    image, boxes = transform(image, boxes)
    with torch.no_grad():
        return model(image[None]), boxes.tolist(), boxes.canvas_size


def main():
    torch.manual_seed(0)
    image = tv_tensors.Image(torch.randint(256, (3, 16, 16), dtype=torch.uint8))
    boxes = tv_tensors.BoundingBoxes([[1, 2, 5, 6]], format="XYXY", canvas_size=(16, 16))
    detect(models.shufflenet_v2_x0_5(num_classes=2).eval(), image, boxes)


if __name__ == "__main__":
    main()
