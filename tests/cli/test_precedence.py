from gptcli.config.loading import load_config
from gptcli.config.yaml_file import parse_assignment


def test_a_later_prompt_replaces_an_earlier_file_of_prompts():
    settings = load_config(
        {"generate.prompts": "many.txt"}, [parse_assignment("generate.prompt=One")]
    ).generate
    assert (settings.prompt, settings.prompts) == ("One", None)


def test_eval_does_not_pass_a_gate_on_other_text_than_was_set(cli):
    refused = cli("eval", "--set", "data.path=other.txt", "--max-bpb", "9")
    assert refused.status == 2
    assert "gptcli eval FILE" in refused.err
