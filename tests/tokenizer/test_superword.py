import json
import random

import numpy as np
import pytest
import tokenizers
from hypothesis import given, settings
from hypothesis import strategies as st

import gptcli
from gptcli.checkpoint.locating import load_model
from gptcli.config.schema import SamplingConfig
from gptcli.data.augmentation import Augmentation
from gptcli.data.batches import Batch
from gptcli.data.example_tokens import ExampleEncoder
from gptcli.data.examples import Example
from gptcli.data.prompts import Question
from gptcli.evaluation.tasks import _encode_all
from gptcli.export.vocabulary import as_hub_tokenizer, last_merge
from gptcli.generation.prompts import text_prompt
from gptcli.tokenizer import segments
from gptcli.tokenizer.base import END_OF_TEXT
from gptcli.tokenizer.bpe import BpeTokenizer, spell
from gptcli.tokenizer.chat import DEFAULT_TEMPLATE, ChatFormat
from gptcli.tokenizer.learning import byte_tokenizer, learn_alphabet
from gptcli.tokenizer.patterns import PHRASE_PATTERN
from gptcli.tokenizer.storage import tokenizer_from_json
from tests.rigged import saved
from tests.support import learn_bpe, prose, shared_file, tiny_checkpoint
from tests.tokenizer.superwords import AWKWARD, learner, superwords

JUMBLE = "".join(random.Random(1).choices(AWKWARD, k=2000))


def composites(tokenizer):
    return [piece for piece in tokenizer.pieces if b" " in piece.strip()]


@settings(derandomize=True, deadline=None)
@given(st.lists(st.sampled_from([*AWKWARD, END_OF_TEXT]) | st.text(), max_size=20).map("".join))
def test_any_text_round_trips(text):
    ids = superwords().encode(text)
    assert superwords().decode(ids) == text
    assert superwords().end_id not in ids


def test_it_is_still_a_superword_vocabulary_after_storage():
    stored = tokenizer_from_json(json.loads(json.dumps(superwords().to_json())))
    assert stored.spans_words
    assert (stored.kind, stored.encode(JUMBLE)) == ("superword", superwords().encode(JUMBLE))


def test_words_come_first_and_no_token_joins_digits_or_lines():
    text = "to be or 12\n" * 9
    tokenizer = learn_bpe([text], 300, "superword")
    assert set(tokenizer.pieces[256:261]) >= {b"to", b" be", b" or"}
    pieces = [tokenizer.pieces[token] for token in tokenizer.encode(text)]
    assert pieces == [b"to be or ", b"1", b"2", b"\n"] * 9


def test_ranks_encode_as_the_learned_merges_do():
    ours = superwords()
    vocabulary = {spell(piece): token for token, piece in enumerate(ours.pieces) if piece}
    merges = [(spell(left), spell(right)) for stage in learner()._stages for left, right in stage]
    replayed = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, merges))
    replayed.pre_tokenizer = tokenizers.pre_tokenizers.Sequence(
        [
            tokenizers.pre_tokenizers.Split(tokenizers.Regex(PHRASE_PATTERN), "isolated"),
            tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False),
        ]
    )
    text = prose(200, seed=1) + JUMBLE
    assert ours.encode(text) == replayed.encode(text).ids


@pytest.mark.parametrize("size", [257, 258, 400, 600, 900])
def test_a_smaller_vocabulary_keeps_composites_and_can_reach_every_piece(size):
    tokenizer = superwords(size)
    assert tokenizer.vocab_size == size
    assert len(composites(tokenizer)) >= (size - 257) // 10
    ranks = {piece: token for token, piece in enumerate(tokenizer.pieces) if piece}
    assert all(last_merge(piece, ranks) for piece in ranks if len(piece) > 1)


@pytest.mark.parametrize("text", ["", "a", "1234", "\n"])
def test_a_text_with_nothing_to_merge(text):
    assert learn_bpe([text], 10**9, "superword").vocab_size == 257


@pytest.mark.parametrize("chunk", [1, 1000])
@pytest.mark.parametrize(
    "text",
    [prose(300, seed=1), prose(300, seed=1).replace("\n", " ").replace(".", ""), JUMBLE + "\ud800 a" * 50],
    ids=["lines", "one line", "jumble"],
)
def test_chunked_equals_whole(text, chunk, monkeypatch):
    tokenizer = superwords()
    monkeypatch.setattr(segments, "SEGMENT_CHARS", 150)
    whole = tokenizer.encode_segment(text, first=True)
    parts = list(tokenizer.encode_chunks(text[start : start + chunk] for start in range(0, len(text), chunk)))
    assert len(parts) > 20
    assert [token for ids in parts for token in ids] == whole
    between_words = [tokenizer.encode_segment(part, first=True) for part in segments.segments([text])]
    assert [token for ids in between_words for token in ids] != whole


@pytest.mark.parametrize(
    "make",
    [
        pytest.param(lambda: " " * 2_000_000 + "x", id="two million spaces"),
        pytest.param(lambda: "the river " * 5_000_000, id="one line of 50 MB", marks=pytest.mark.slow),
    ],
)
def test_a_huge_run_round_trips_in_segments_of_bounded_size(make):
    text = make()
    tokenizer = learn_bpe([text[:100_000]], 280, "superword")
    assert max(map(len, tokenizer.segments([text]))) <= segments.SEGMENT_CHARS
    assert "".join(map(tokenizer.decode, tokenizer.encode_chunks([text]))) == text


def test_token_splitting_takes_composites_apart_and_keeps_the_text():
    tokenizer = superwords()
    ids = np.array([tokenizer.encode(prose(40))])
    split = Augmentation(tokenizer, 1.0, 0.0).apply(Batch(ids[:, :-1], ids[:, 1:]), seed=0, fraction=0)
    text = tokenizer.decode(split.inputs[0])
    assert prose(40).startswith(text)
    assert len(text) < 0.7 * len(prose(40))


WORDS = [b"On", b" u", b" up", b" a", b" t", b" ti", b" tim", b" time", "é".encode()[1:] + b"s"]
PHRASES = [b"On up", b"On up a", b" a time", b"On up a time"]
STORY = BpeTokenizer.from_merged("superword", WORDS + PHRASES, PHRASE_PATTERN)


@pytest.mark.parametrize(
    ("text", "stem", "unfinished"),
    [
        ("So. On up a", "So. ", "On up a"),
        ("So. On up a ti", "So. ", "On up a ti"),
        ("On up ", "", "On up "),
        ("At a t", "At", " a t"),
        ("On up a time", "On up a time", ""),
        ("On up.", "On up.", ""),
        ("café", "café", ""),
        ("", "", ""),
    ],
)
def test_healing_takes_off_all_that_could_begin_a_longer_token(text, stem, unfinished):
    checkpoint = tiny_checkpoint(tokenizer=STORY)
    prompt = text_prompt(text, checkpoint, SamplingConfig())
    assert prompt.tokens == STORY.encode_prompt(stem)
    assert prompt.unfinished == b"".join(prompt.removed) == unfinished.encode()
    assert text_prompt(text, checkpoint, SamplingConfig(heal=True)) == prompt
    plain = text_prompt(text, checkpoint, SamplingConfig(heal=False))
    assert (plain.tokens, plain.unfinished) == (STORY.encode_prompt(text), b"")


def test_only_the_prompts_own_tokens_lead_up_to_its_end():
    prompt = text_prompt("At a t", tiny_checkpoint(tokenizer=STORY), SamplingConfig())
    assert [prompt.steps(left) for left in (b" a t", b" t", b"")] == [(b" a",), (b" t",), ()]


def test_other_vocabularies_are_healed_only_when_asked():
    checkpoint = tiny_checkpoint()
    assert not text_prompt("The mil", checkpoint, SamplingConfig()).unfinished
    assert text_prompt("The mil", checkpoint, SamplingConfig(heal=True)).unfinished


def test_a_completion_is_learned_from_where_healing_will_start():
    turns = ({"role": "user", "content": "So. On up a"}, {"role": "assistant", "content": " time"})
    tokens, scored = ExampleEncoder(STORY, None).whole(Example(turns, templated=False)).marked
    prompt = text_prompt("So. On up a", tiny_checkpoint(tokenizer=STORY), SamplingConfig())
    assert tokens[~scored].tolist() == prompt.tokens
    assert tokens[scored].tolist() == [*STORY.encode("On up a time"), STORY.end_id]


def test_a_token_that_spans_query_and_answer_is_scored_with_the_answer():
    question = Question(query="So. On up a", choices=["time", "hill"], gold=0, place="line 1")
    ((context, endings),) = _encode_all([question], STORY, 32)
    assert [STORY.decode(ids) for ids in (context, *endings)] == ["So. ", "On up a time", "On up a hill"]


def test_a_chat_is_prompted_as_it_was_learned():
    chat = ChatFormat(superwords(), DEFAULT_TEMPLATE)
    messages = [{"role": "user", "content": "The miller"}, {"role": "assistant", "content": " at dawn."}]
    ids, scored = chat.encode(chat.render(messages).stretches)
    assert ids[: scored.index(True)] == chat.prompt(messages[:1])


def test_a_run_keeps_its_vocabulary_and_its_config_learns_the_same_one(tmp_path):
    (tmp_path / "text.txt").write_text(prose(), encoding="utf-8")
    settings = {"tokenizer.kind": "superword", "model.layers": 1, "model.width": 32}
    short = {"steps": 2, "threads": 1}
    gptcli.train(tmp_path / "text.txt", config=settings, out=tmp_path / "first", **short)
    gptcli.train(start_from=tmp_path / "first", out=tmp_path / "further", **short)
    gptcli.train(config=tmp_path / "first" / "config.yaml", out=tmp_path / "again", **short)
    first, *others = (gptcli.load(tmp_path / name).tokenizer for name in ("first", "further", "again"))
    assert first.kind == "superword" and composites(first)
    assert [other.to_json() for other in others] == [first.to_json()] * 2


@pytest.mark.slow
def test_held_out_stories_need_15_percent_fewer_tokens():
    stories = shared_file("tinystories.txt").read_text(encoding="utf-8").split(f"{END_OF_TEXT}\n")
    train = [story for number, story in enumerate(stories) if number % 10]
    counts = {}
    for kind in ("bpe", "superword"):
        tokenizer = learn_bpe(train, 4096, kind)
        assert tokenizer.vocab_size == 4096
        counts[kind] = sum(len(tokenizer.encode(story)) for story in stories[::10])
    assert counts["superword"] < 0.85 * counts["bpe"]


def test_tokens_still_span_words_after_an_export_to_hugging_face_format_and_back(cli):
    source = saved(tiny_checkpoint(tokenizer=superwords()))
    assert cli("export", "-m", source, "--format", "hf", "--out", "hf").status == 0
    assert cli("export", "-m", "hf", "--format", "gptcli", "--out", "back").status == 0
    ours, text = load_model(source), "The miller watches the "
    for name in ("hf", "back"):
        checkpoint = load_model(name)
        assert checkpoint.tokenizer.spans_words
        assert text_prompt(text, checkpoint, SamplingConfig()) == text_prompt(text, ours, SamplingConfig())
        assert list(checkpoint.tokenizer.segments([prose() * 3])) == list(
            superwords().segments([prose() * 3])
        )


def test_no_other_kind_of_tokenizer_spans_words():
    for tokenizer in (learn_bpe([prose()], 300), byte_tokenizer(), learn_alphabet([prose()])):
        assert not tokenizer.spans_words
        assert not as_hub_tokenizer(tokenizer).spans_words
