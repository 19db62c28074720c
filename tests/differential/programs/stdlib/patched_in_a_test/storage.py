def download(name):
    return f"real {name}"


def load(name):
    return download(name).upper()
