"""The function loads a saved GPT-2 and generates, with the script's verbosity and without progress bars."""

import torch
import transformers

import coexist

transformers.logging.set_verbosity_error()
transformers.logging.disable_progress_bar()


@coexist.task
def generate(folder, prompt):
    model = transformers.AutoModelForCausalLM.from_pretrained(folder)
    transformers.set_seed(1)
    return model.generate(torch.tensor([prompt]), max_new_tokens=3, do_sample=True)


def main():
    transformers.set_seed(0)
    config = transformers.GPT2Config(
        vocab_size=9, n_positions=8, n_embd=8, n_layer=1, n_head=1, bos_token_id=0, eos_token_id=0
    )
    transformers.GPT2LMHeadModel(config).save_pretrained("gpt")
    generate("gpt", [1, 2])


if __name__ == "__main__":
    main()
