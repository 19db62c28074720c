"""TensorFlow's objects that belong to one runtime, and the models of tf-keras."""

import pytest


@pytest.mark.slow
def test_tables_and_tf_keras_models_travel_and_the_rest_is_refused_with_the_way_round(script, tmp_path):
    source = """
        import os
        os.environ["TF_USE_LEGACY_KERAS"] = "1"
        import numpy as np, pytest, tensorflow as tf, coexist
        from testkit.comparing import same_in

        keras, lookup = tf.keras, tf.lookup
        pairs = lambda: lookup.KeyValueTensorInitializer(["a", "b"], tf.constant([0, 1], tf.int64))
        mutable = lookup.experimental.MutableHashTable(tf.string, tf.int64, -1)
        mutable.insert("a", 5)
        tables = [lookup.StaticHashTable(pairs(), -1), lookup.StaticVocabularyTable(pairs(), 3), mutable]
        def look_up(): return [table.lookup(tf.constant(["a", "z"])).numpy().tolist() for table in tables]

        class Scaled(keras.layers.Dense):
            def call(self, x): return 2 * super().call(x)
        class Wrapper(keras.Model):
            def __init__(self, inner):
                super().__init__()
                self.parts = [inner, keras.layers.BatchNormalization()]
            def call(self, x): return self.parts[1](self.parts[0](x))
        x = np.ones((2, 3), "f4")
        encoder = keras.Sequential([Scaled(2, input_shape=(3,), kernel_regularizer="l2")])
        whole = keras.Sequential([encoder, keras.layers.Dense(3)])
        inputs = keras.Input((3,))
        hidden = encoder(inputs)
        functional = keras.Model(inputs, {"out": keras.layers.Dense(3)(tf.nn.relu(hidden) + hidden[:, :1])})
        functional.add_loss(tf.reduce_mean(hidden))
        deferred = keras.Sequential([keras.layers.Reshape((3, 1)), keras.layers.SimpleRNN(2)])
        mixed = keras.Sequential([keras.layers.Dense(2, dtype="mixed_float16")])
        wrapper = Wrapper(encoder)
        models = [whole, functional, deferred, mixed, wrapper]
        words = keras.Sequential([keras.layers.TextVectorization(vocabulary=["a", "b"])])
        words(tf.constant(["a"]))
        unbuilt = keras.Sequential([keras.layers.Dense(2)])
        for model in models:
            model(x)
        def predict():
            outputs = [tf.nest.flatten(model(x))[0].numpy().tolist() for model in models]
            shared = [any(each is encoder.weights[0] for each in model.weights) for model in models]
            return outputs, shared, [len(model.weights) for model in models], list(map(float, functional.losses))
        normalization = keras.layers.Normalization()
        normalization.adapt(x)
        def preprocess():
            return words(tf.constant(["b a"])).numpy().tolist(), normalization(x).numpy().tolist(), unbuilt.built

        @keras.saving.register_keras_serializable("own")
        class Unnamed(keras.layers.Layer): pass
        keras.Sequential([keras.Input((3,)), Unnamed()]).save("model.keras")
        plain = keras.Sequential([keras.layers.Dense(2, input_shape=(3,))])
        plain.compile("sgd", "mse")
        plain.save("plain")
        plain = keras.models.load_model("plain")
        def from_files(): return type(keras.models.load_model("model.keras").layers[0]), plain(x).numpy().tolist()

        worker = coexist.Worker("tensorflow")
        same_in(worker, look_up, predict, preprocess, from_files)

        whole = Wrapper(whole)
        whole.compile("adam", "mse", metrics=["mae"])
        whole.fit(x, x, verbose=0)
        def train():
            history = whole.fit(x, x, verbose=0).history
            whole.save_weights("weights.h5")
            return history, whole
        with worker:
            history, trained = worker.call(train)
            assert history == train()[0]
            assert trained(x).numpy().tolist() == whole(x).numpy().tolist()

            module = tf.Module()
            module.double = tf.function(lambda x: 2 * x, input_signature=[tf.TensorSpec([])])
            tf.saved_model.save(module, "saved")
            loaded = tf.saved_model.load("saved")
            for part in (loaded, loaded.double, loaded.signatures["serving_default"]):
                with pytest.raises(coexist.TransferError, match=r"worker.create\\(tf.saved_model.load, path\\)"):
                    worker.call(id, part)
            assert worker.create(tf.saved_model.load, "saved").double(2.0) == 4

            strategy = tf.distribute.MirroredStrategy()
            with pytest.raises(coexist.TransferError, match=r"with strategy.scope\\(\\)"):
                worker.call(id, strategy)
            with strategy.scope(), pytest.warns(coexist.IsolationWarning, match="inside the function"):
                worker.call(abs, 1)
            assert worker.call(lambda each: each.num_replicas_in_sync, tf.distribute.get_strategy()) == 1
    """
    script(source, cwd=tmp_path)
