from engine.loading.core_plugin import create_host
from engine.loading.planner import draw_up


def plan(model, **options):
    """The blueprint: everything up to reading weights."""
    host = create_host()
    return draw_up(host, {"model": model, "device": "cpu", **options})
