"""Comparisons that the formats' tests share."""

from engine.testing.samples import load_reference
from engine.testing.subject import Place, Subject
from tests.support.reference import assert_matches
from tests.support.tiny import generate, open_engine, random_prompts, scored

PROMPTS = random_prompts(1, 7, 70)


def subject_of(format_name, sample, device="cpu"):
    return Subject(format_name, sample, Place(device, "torch", "float32"))


def assert_logits_match(sample, **options):
    """Returns the plan."""
    with open_engine(sample.model, skip_tokenizer_init=True, **options) as llm:
        outputs = generate(llm, PROMPTS, scored(5, prompt_logprobs=-1))
    assert_matches(load_reference(sample.reference), outputs, with_prompts=True)
    return llm.plan


def assert_weights_equal(format_name, sample):
    """To the last bit, which float32 allows for integers times 16-bit scales. Returns the modules' names."""
    subject = subject_of(format_name, sample)
    for module, spec in subject.specs.items():
        weight = subject.load(module)
        assert weight.dequantize().equal(subject.matrix(module)), module.name
        assert sum(part.nbytes for part in weight.tensors.values()) == spec.nbytes(
            module.whole, subject.target
        )
    return {module.name for module in subject.specs}
