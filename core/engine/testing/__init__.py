"""The conformance kit: subclass `FormatSuite`, give it a `Sample`, and run pytest.

A plugin of another kind can compare an engine that has it with transformers, by `check_logits`.
"""

try:
    import pytest
except ModuleNotFoundError:
    raise ModuleNotFoundError(
        "engine.testing needs pytest: pip install 'engine[testing]'", name="pytest"
    ) from None

pytest.register_assert_rewrite(
    *(f"{__name__}.{module}" for module in ("format_suite", "logits", "trait_checks", "weight_checks"))
)

from engine.testing.format_suite import FormatSuite  # noqa: E402
from engine.testing.logits import check_logits  # noqa: E402
from engine.testing.samples import Packed, Sample, random_model, write_sample  # noqa: E402

__all__ = ["FormatSuite", "Packed", "Sample", "check_logits", "random_model", "write_sample"]
