BUILDERS = {}


def register(name):
    def add(builder):
        if name in BUILDERS:
            raise ValueError(f"{name} is already registered")
        BUILDERS[name] = builder
        return builder

    return add
