"""Has the model say what a test dictates, as far as any grammar lets it. It serves one request at a time."""

import json
from collections import deque
from pathlib import Path

from engine.plugin import Feature, Options, PluginInfo, Wrapper, hookimpl, traits
from tests.support.tokenizers import END_OF_TURN


class PuppetOptions(Options):
    script: str
    """A file of token ids, which is read and removed. It takes the place of any that are left."""


def dictate(path, tokenizer, text):
    token_ids = [*tokenizer.encode(text, add_special_tokens=False), END_OF_TURN]
    (draft := Path(f"{path}.draft")).write_text(json.dumps(token_ids))
    draft.rename(path)


@hookimpl
def engine_plugin_info():
    safe = frozenset({traits.GRAPH_SAFE, traits.REPLAY_SAFE, traits.PREFIX_SAFE})
    feature = Feature(name="puppet", traits=safe, wanted=lambda settings: True)
    return PluginInfo(api_version=1, options=PuppetOptions, provides=(feature,))


@hookimpl
def engine_wrap_site(site, settings):
    path, left = Path(settings[PuppetOptions].script), deque()

    def prompt(inner, x, batch):
        if path.exists():
            left.clear()
            left.extend(json.loads(path.read_text()))
            path.unlink()
        logits = inner(x, batch)
        if left:
            logits[:, left.popleft()] += 100
        return logits

    return Wrapper("puppet", 0, prompt) if site.kind == "head" else None
