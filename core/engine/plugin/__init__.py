"""The plugin API: hooks, the contracts at which features meet, and capabilities. It does not import torch."""

from engine.errors import CheckpointError, EngineError, UnsupportedError
from engine.plugin import traits
from engine.plugin.batch import Batch
from engine.plugin.capabilities import Component, Feature, Format, Requirement
from engine.plugin.checkpoint import Checkpoint, Index, TensorInfo
from engine.plugin.core_options import CoreOptions
from engine.plugin.hooks import API_VERSION, PluginInfo, hookimpl
from engine.plugin.models import Architecture, Model, ModelBuilder, Slot
from engine.plugin.options import Options
from engine.plugin.plan import Plan
from engine.plugin.quantization import QuantizationConfig
from engine.plugin.settings import Settings
from engine.plugin.sites import Apply, Forward, Segment, Site, Stage, State, Wrapper
from engine.plugin.weights import ExpertStack, Module, Shard, Target, Weight, WeightSpec

__all__ = [
    "API_VERSION",
    "Apply",
    "Architecture",
    "Batch",
    "Checkpoint",
    "CheckpointError",
    "Component",
    "CoreOptions",
    "EngineError",
    "ExpertStack",
    "Feature",
    "Format",
    "Forward",
    "Index",
    "Model",
    "ModelBuilder",
    "Module",
    "Options",
    "Plan",
    "PluginInfo",
    "QuantizationConfig",
    "Requirement",
    "Segment",
    "Settings",
    "Shard",
    "Site",
    "Slot",
    "Stage",
    "State",
    "Target",
    "TensorInfo",
    "UnsupportedError",
    "Weight",
    "WeightSpec",
    "Wrapper",
    "hookimpl",
    "traits",
]
