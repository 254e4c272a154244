"""The built-in parsers."""

from engine.parsers.hermes import HermesParser
from engine.plugin.parsers import ToolParser

TOOL_PARSERS: tuple[type[ToolParser], ...] = (HermesParser,)
"""A model gets the first that suits it."""
