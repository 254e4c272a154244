"""The built-in parsers."""

from engine.parsers.gemma4 import Gemma4Parser
from engine.parsers.hermes import HermesParser
from engine.parsers.llama3 import Llama3Parser
from engine.parsers.mistral import MistralParser
from engine.parsers.qwen3_xml import Qwen3XmlParser
from engine.parsers.response_template import ResponseTemplateParser
from engine.plugin.parsers import ToolParser

TOOL_PARSERS: tuple[type[ToolParser], ...] = (
    HermesParser,
    Qwen3XmlParser,
    Llama3Parser,
    MistralParser,
    Gemma4Parser,
    ResponseTemplateParser,
)
"""A model gets the first that suits it."""
