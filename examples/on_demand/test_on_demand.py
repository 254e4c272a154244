from engine import LLM
from engine.testing import check_logits, random_model


def test_only_the_chosen_weights_move_and_the_logits_stay(tmp_path):
    model = random_model()
    model.save_pretrained(tmp_path)
    options = {
        "skip_tokenizer_init": True,
        "dtype": "float32",
        "max_logprobs": -1,
        "num_gpu_blocks_override": 32,
    }
    with LLM(tmp_path, keep_on_host="*.mlp.*", plugins=["no:offload"], **options) as llm:
        check_logits(llm, {None: model})
    assert llm.plan.offloaded_bytes == sum(
        each.nbytes for name, each in model.named_parameters() if ".mlp." in name
    )
