"""What users may rely on. A name that is added here can never be taken away."""

import pytest

import engine

SHARED = "plan render_chat reset_prefix_cache close get_tokenizer get_default_sampling_params"
SHARED += " get_counters get_stats get_health from_engine_args"


def test_every_exported_name_can_be_imported():
    assert [name for name in engine.__all__ if not hasattr(engine, name)] == []


@pytest.mark.parametrize(
    ("name", "methods"),
    [
        ("LLM", f"{SHARED} generate chat stream"),
        ("AsyncLLM", f"{SHARED} generate submit abort add_lora shutdown"),
        ("OutputStream", "abort"),
        ("Stats", ""),
        ("Histogram", "BOUNDS"),
    ],
)
def test_public_classes_show_nothing_of_their_workings(name, methods):
    public = getattr(engine, name)
    fields = getattr(public, "__dataclass_fields__", {}).keys() - {"BOUNDS"}
    assert {each for each in dir(public) if not each.startswith("_")} - fields == set(methods.split())
