from zoo.registry import register


@register("large")
def large():
    return {"width": 64}
