"""Comparisons that the formats' tests share."""

from engine.testing.samples import load_reference, random_model
from engine.testing.subject import Place, Subject
from tests.support.reference import assert_matches
from tests.support.tiny import generate, open_engine, random_prompts, scored

PROMPTS = random_prompts(1, 7, 70)
EAGER = {"enforce_eager": True, "max_num_seqs": 2, "max_num_batched_tokens": 32}


def amend(**entries):
    return {"hf_overrides": {"quantization_config": entries}}


def one_layer(**sizes):
    return random_model(num_hidden_layers=1, **sizes)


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


def packed_in_dummy(format_name, sample):
    """The names of the modules that have the format if the weights are random."""
    specs = subject_of(format_name, sample).plan(load_format="dummy").skeleton.specs
    return {module.name for module, spec in specs.items() if spec.format.name == format_name}
