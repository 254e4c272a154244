"""The plugin API: hooks, the contracts at which features meet, and capabilities. It does not import torch.

A module in this package is public if it has an `__all__`. The others, such as `host` and `discovery`, are the
engine's own. So are the members that a class's docstring calls internal.
"""

from engine.errors import CheckpointError, EngineError, OptionError, RequestError, UnsupportedError, abridge
from engine.plugin import traits
from engine.plugin.adapters import Adapter, LoRARequest, LowRankUpdate
from engine.plugin.batch import Batch
from engine.plugin.capabilities import Component, Feature, Format, Requirement
from engine.plugin.checkpoint import Checkpoint, Index, TensorInfo
from engine.plugin.core_options import CoreOptions
from engine.plugin.dimensions import Dimension, Extent, Size
from engine.plugin.handlers import RequestHandler, StepHandler, StepRows, Ticket
from engine.plugin.hooks import Hooks, PluginInfo, hookimpl
from engine.plugin.models import Architecture, Model, ModelBuilder, Slot
from engine.plugin.options import Options
from engine.plugin.outline import Outline, SiteOutline
from engine.plugin.parallelism import Parallelism, Rank
from engine.plugin.parsers import ReasoningParser, Tool, ToolCall, ToolParser, template_text
from engine.plugin.peers import Peers
from engine.plugin.placement import Placement, Room, Setback, WeightStore
from engine.plugin.plan import HostWeights, Plan
from engine.plugin.plan_text import format_bytes
from engine.plugin.quantization import QuantizationConfig
from engine.plugin.settings import Settings
from engine.plugin.sites import Apply, Forward, Scope, Segment, Site, State, Wrapper
from engine.plugin.speculation import DraftModel, Outcome, Proposal, Proposer, Speculation, Verdict
from engine.plugin.weights import ExpertStack, Module, Shard, Target, Weight, WeightSpec

__all__ = [
    "Adapter",
    "Apply",
    "Architecture",
    "Batch",
    "Checkpoint",
    "CheckpointError",
    "Component",
    "CoreOptions",
    "Dimension",
    "DraftModel",
    "EngineError",
    "ExpertStack",
    "Extent",
    "Feature",
    "Format",
    "Forward",
    "Hooks",
    "HostWeights",
    "Index",
    "LoRARequest",
    "LowRankUpdate",
    "Model",
    "ModelBuilder",
    "Module",
    "OptionError",
    "Options",
    "Outcome",
    "Outline",
    "Parallelism",
    "Peers",
    "Placement",
    "Plan",
    "PluginInfo",
    "Proposal",
    "Proposer",
    "QuantizationConfig",
    "Rank",
    "ReasoningParser",
    "RequestError",
    "RequestHandler",
    "Requirement",
    "Room",
    "Scope",
    "Segment",
    "Setback",
    "Settings",
    "Shard",
    "Site",
    "SiteOutline",
    "Size",
    "Slot",
    "Speculation",
    "State",
    "StepHandler",
    "StepRows",
    "Target",
    "TensorInfo",
    "Ticket",
    "Tool",
    "ToolCall",
    "ToolParser",
    "UnsupportedError",
    "Verdict",
    "Weight",
    "WeightSpec",
    "WeightStore",
    "Wrapper",
    "abridge",
    "format_bytes",
    "hookimpl",
    "template_text",
    "traits",
]
