"""The script registers an architecture and turns fused attention off, and the function creates the model by name."""

import timm
import torch
from timm.models import VisionTransformer, register_model

import coexist

timm.layers.set_fused_attn(False)


@register_model
def vit_minute(pretrained=False, num_classes=2, **_):
    return VisionTransformer(img_size=8, patch_size=4, embed_dim=8, depth=1, num_heads=1, num_classes=num_classes)


@coexist.task
def classify(name):
    torch.manual_seed(0)
    model = timm.create_model(name, num_classes=3).eval()
    with torch.no_grad():
        return model(torch.ones(1, 3, 8, 8)), model.blocks[0].attn.fused_attn


def main():
    classify("vit_minute")


if __name__ == "__main__":
    main()
