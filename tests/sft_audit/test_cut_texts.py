"""Answers that were cut as text, or in an earlier turn, and their healthy neighbours."""

import random

import pytest

from json_regress_sft import audit
from tests.sft_audit.formats import FORMATS, Chats
from tests.sft_audit.test_raw import chat

WORDS = "the a model reads every long answer and then it slowly learns where to stop writing".split()  # noqa: SIM905
CYRILLIC = {ord("a") + at: 0x430 + at for at in range(26)}


@pytest.fixture(scope="module")
def chats(tmp_path_factory):
    return Chats(tmp_path_factory.mktemp("cut") / "tokenizer", FORMATS["chatml"])


def texts(count=80):
    pick = random.Random(1)

    def sentence():
        return " ".join(pick.choices(WORDS, k=pick.randint(4, 16))).capitalize() + "."

    return [" ".join(sentence() for _ in range(pick.randint(1, 9))) for _ in range(count)]


@pytest.mark.parametrize("is_last", [True, False])
@pytest.mark.parametrize(
    ("change", "is_cut"),
    [
        (lambda text: text[:170].strip(), True),
        (lambda text: " ".join(text.split()[:35]), True),
        (lambda text: text[:170].strip().translate(CYRILLIC), True),
        (lambda text: text[:-1].translate(CYRILLIC), False),
        (lambda text: text[:170].strip() + "😀", False),
        (lambda text: text, False),
        (lambda text: text[:-1], False),
        (lambda text: text + " Best regards, Sam", False),
        (lambda text: f"It is done. The id is {random.Random(text).getrandbits(256):064x}", False),
        (lambda text: text[:170].rpartition(".")[0] + ".", False),
    ],
)
def test_a_limit_on_characters_or_words_in_any_turn(change, is_cut, is_last, chats):
    more = () if is_last else ("Sure?", "Yes.")
    turns = [("Why" + " so" * (at % 9) + "?", change(text), *more) for at, text in enumerate(texts())]
    roles = ("user", "assistant") * 2
    tokenized = [chats.chat(*zip(roles, each, strict=False))[0] for each in turns]
    for rows in (tokenized, [chat(*each) for each in turns]):
        report = audit(rows, tokenizer=chats.folder)
        assert list(report["finding_counts"]) == ["ANSWER_CUT_AND_ENDED"] * is_cut, report.summary()


def test_a_cut_is_found_after_many_healthy_answers_with_open_endings(chats):
    healthy = [f"{text} It is {at}" for at, text in enumerate(texts(110))]
    answers = healthy + [text[:170].strip() for text in texts(200)]
    rows = [chats.chat(("user", "Why?"), ("assistant", answer))[0] for answer in answers]
    assert list(audit(rows, tokenizer=chats.folder)["finding_counts"]) == ["ANSWER_CUT_AND_ENDED"]


def test_answers_written_to_a_number_of_words_are_no_cut(chats):
    nouns = [one + other for one in WORDS for other in WORDS]
    answers = [" ".join([*text.split()[:34], noun]) for text, noun in zip(texts(), nouns, strict=False)]
    rows = [chats.chat(("user", "Why?"), ("assistant", answer))[0] for answer in answers]
    assert audit(rows, tokenizer=chats.folder)
