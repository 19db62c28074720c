import re

from testkit import support


def test_the_search_prunes_poor_trials_and_finds_a_good_one():
    done = support.python(support.ROOT / "examples/search.py")
    assert len(set(re.findall(r"pid (\d+)", done.stdout))) == 2
    assert "loaded PyTorch: False" in done.stdout
    assert re.search(r"pruned +after 1 of 6", done.stdout)
    assert float(re.findall(r"best accuracy is ([\d.]+)%", done.stdout)[0]) > 95
    assert "Warning" not in done.stderr
