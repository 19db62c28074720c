"""Attributes that the script has set on libraries arrive, as do the registrations that its imports have made."""

from testkit import support


def test_attributes_of_any_module_arrive_and_are_undone(script):
    script("""
        import builtins, functools, json, string, sys, textwrap, warnings
        from unittest import mock
        import PIL.Image
        from PIL import ImageFile

        PIL.Image.MAX_IMAGE_PIXELS = None
        ImageFile.LOAD_TRUNCATED_IMAGES = True
        json.decoder.BACKSLASH["e"] = "!"
        string.digits += "x"
        setattr(string, "added", [1])
        textwrap.TextWrapper.shout = lambda self: "shout"
        for cls in (json.JSONEncoder, json.JSONDecoder):
            cls.tag = lambda self: "tag"

        original_dedent, original_hex = textwrap.dedent, hex
        @functools.wraps(original_dedent)
        def dedent(text): return original_dedent(text) + SUFFIX
        textwrap.dedent, SUFFIX = dedent, "a"
        builtins.hex = lambda number: original_hex(number).upper()
        import coexist
        warnings.simplefilter("error", coexist.IsolationWarning)

        def standard():
            return (json.decoder.BACKSLASH["e"], string.digits, string.added, textwrap.TextWrapper().shout(),
                    json.JSONEncoder().tag(), textwrap.dedent(" x"), hex(255), string.capwords("a b"))

        def pillow():
            from PIL import Image, ImageFile
            return Image.MAX_IMAGE_PIXELS, ImageFile.LOAD_TRUNCATED_IMAGES

        with coexist.Worker("numpy") as worker:
            assert worker.call(standard) == standard()
            assert not worker.call(lambda: "PIL" in sys.modules)
            assert worker.call(pillow) == (None, True)
            PIL.Image.MAX_IMAGE_PIXELS, SUFFIX = 5, "b"
            assert worker.call(pillow) == (5, True)
            with mock.patch("string.capwords", lambda text: "patched"):
                assert worker.call(standard) == standard()
            assert worker.call(standard) == standard()
    """)


def test_a_property_of_a_librarys_object_arrives(script):
    script("""
        import coexist, mpmath
        mpmath.mp.dps = 30
        assert coexist.launch(lambda: mpmath.mp.dps) == (30,)
    """)


def test_a_patch_that_cannot_be_sent_is_named_if_the_function_uses_it(script):
    output = script("""
        import sqlite3, string, warnings, coexist
        string.database = sqlite3.connect(":memory:")
        for function in (lambda: string.digits, lambda: getattr(string, "database", None)):
            with warnings.catch_warnings(record=True) as caught:
                coexist.launch(function)
            print([str(each.message)[:37] for each in caught])
    """)
    assert output.splitlines() == ["[]", '["The script\'s value of string.database"]']


def test_a_module_that_registers_something_is_imported_with_the_library_that_it_extends(script, tmp_path):
    support.write(tmp_path / "vendor/tiny-1.0.dist-info/RECORD", "tiny.py,,\n")
    support.write(
        tmp_path / "vendor/tiny.py", "from PIL import Image\nImage.register_mime('TINY', 'image/tiny')\nX = 1"
    )
    support.write(tmp_path / "formats.py", "import PIL.Image\nPIL.Image.register_mime('OWN', 'image/own')")
    support.write(tmp_path / "unrelated.py", "import PIL.Image\ndef size(): return PIL.Image.new('L', (1, 1)).size")
    script(f"""
        import sys, coexist
        sys.path.append({str(tmp_path / "vendor")!r})
        import formats, tiny, unrelated
        assert tiny.X

        def imported(): return {{"PIL", "formats", "tiny", "unrelated"}} & sys.modules.keys()
        def mime():
            from PIL import Image
            return Image.MIME["OWN"], Image.MIME["TINY"], imported()
        assert coexist.launch(imported, mime) == (set(), ("image/own", "image/tiny", {{"PIL", "formats", "tiny"}}))
    """)


def test_keras_gets_the_scripts_registered_layer_and_a_modules_model(script, tmp_path):
    source = """
        import keras
        MODEL = keras.Sequential([keras.Input((1,)), keras.layers.Dense(1)])
        def predict(): return float(MODEL(keras.ops.ones((1, 1)))[0, 0])
    """
    support.write(tmp_path / "tuned.py", source)
    script(f"""
        import warnings, coexist, keras, tuned
        warnings.simplefilter("error", coexist.IsolationWarning)

        @keras.saving.register_keras_serializable()
        class Twice(keras.layers.Layer):
            def call(self, x): return x * 2

        path = {str(tmp_path / "twice.keras")!r}
        keras.Sequential([keras.Input((1,)), Twice()]).save(path)
        def load(): return float(keras.models.load_model(path)(keras.ops.ones((1, 1)))[0, 0])
        assert coexist.launch(load, tuned.predict) == (2, tuned.predict())
    """)
