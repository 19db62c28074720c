"""A layer whose vocabulary the script has adapted is used under a precision policy."""

import keras

import coexist

vectorize = keras.layers.TextVectorization(output_sequence_length=3)
vectorize.adapt(["the cat sat", "the dog"])
keras.mixed_precision.set_global_policy("mixed_float16")


@coexist.task
def embed(texts):
    tokens = vectorize(texts)
    return tokens, keras.layers.Embedding(8, 1, embeddings_initializer="ones")(tokens)


def main():
    embed(["the dog ran"])


if __name__ == "__main__":
    main()
