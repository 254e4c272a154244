"""The conformance kit: subclass `FormatSuite`, give it a `Sample`, and run pytest."""

import pytest

pytest.register_assert_rewrite("engine.testing.format_suite", "engine.testing.logits")

from engine.testing.format_suite import FormatSuite  # noqa: E402
from engine.testing.samples import Packed, Sample, random_model, write_sample  # noqa: E402

__all__ = ["FormatSuite", "Packed", "Sample", "random_model", "write_sample"]
