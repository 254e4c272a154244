from engine.loading.core_plugin import create_host
from engine.loading.planner import draw_up
from engine.plugin import Settings


def plan(model, **options):
    """The blueprint: everything up to reading weights."""
    host = create_host()
    return draw_up(host, Settings({"model": model, "device": "cpu", **options}, host.options))
