"""The script registers its own config and model with the Auto classes."""

import torch
import transformers

import coexist


class ProbeConfig(transformers.PreTrainedConfig):
    model_type = "probe"

    def __init__(self, width=2, **kwargs):
        self.width = width
        super().__init__(**kwargs)


class Probe(transformers.PreTrainedModel):
    config_class = ProbeConfig

    def __init__(self, config):
        super().__init__(config)
        self.layer = torch.nn.Linear(config.width, 1)
        self.post_init()


transformers.AutoConfig.register("probe", ProbeConfig)
transformers.AutoModel.register(ProbeConfig, Probe)


@coexist.task
def count_parameters(kind):
    model = transformers.AutoModel.from_config(transformers.AutoConfig.for_model(kind, width=5))
    return type(model), model.num_parameters()


def main():
    count_parameters("probe")


if __name__ == "__main__":
    main()
