"""Renders, tokenizes and labels one batch of rows.

    messages    user: "Capital of Peru?"    assistant: "Lima."
    rendered    <|im_start|>user\\nCapital of Peru?<|im_end|>\\n<|im_start|>assistant\\nLima.<|im_end|>\\n
    labelled    only the tokens of `Lima.<|im_end|>`, which the scanner of `templates` finds

The labels are what a sound trainer would make. They are there so that the checks can tell where the
answers are, and what `--max-length` would cut.
"""

import dataclasses
import itertools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from json_regress import jsontext
from json_regress.plugin import Failure
from json_regress_sft.batch import build_batch
from json_regress_sft.contract import IGNORE
from json_regress_sft.data.layouts import HAS_MEDIA, UNKNOWN_PROMPT, ids_of, layout_of
from json_regress_sft.data.objects import MAX_ROW_BYTES, Objects
from json_regress_sft.data.records import BadRow, shown
from json_regress_sft.data.rows import (
    CHOSEN,
    IDS,
    LABELS,
    MASK,
    NAME,
    NO_INTERVALS,
    NO_SIDE,
    Ragged,
    Rows,
)
from json_regress_sft.plan import Plan
from json_regress_sft.raw.drops import find_drops, find_misprints, find_null_losses, find_quoted_calls
from json_regress_sft.raw.fields import find_fields, without_content
from json_regress_sft.raw.formats import Chat, Encoded, Side, Text, sides_of
from json_regress_sft.raw.messages import (
    Remark,
    chat_remarks,
    marker_pattern,
    media_remarks,
    null_remarks,
    prompt_remarks,
    special_pattern,
    special_remarks,
    text_remarks,
    unread_remarks,
)
from json_regress_sft.runs import NO_INTS, Bools, Ints, expand, offsets_of, shared_length
from json_regress_sft.templates.renderer import Renderer, Rendering, TemplateStopped
from json_regress_sft.templates.scan import content_starts
from json_regress_sft.templates.tokenizer import Tokenizer

_MAX_TRAILER = 8
"""No template writes more tokens than this after the last answer's terminator."""


@dataclass(slots=True)
class _Sample:
    """One side of a row, on its way to tokens."""

    line: int
    name: str | None
    side: Side | None
    """None if the row is malformed."""
    remarks: dict[str, str] = field(default_factory=dict)
    ids: Ints = field(default_factory=lambda: NO_INTS)
    prompt_length: int = 0
    """No token before this one is trained."""

    def remark(self, remarks: Iterable[Remark]) -> None:
        """Keep the first of each code."""
        for code, text in remarks:
            self.remarks.setdefault(code, text)


class SampleMaker:
    def __init__(self, plan: Plan, tokenizer: Tokenizer | None, renderer: Renderer) -> None:
        """Rows that are tokenized already need no `tokenizer`."""
        assert plan.layout is not None
        self._plan, self._layout = plan, plan.layout
        self._renderer = renderer
        if tokenizer is not None:
            self._tokenizer = tokenizer
            self._markers = marker_pattern(tokenizer, plan.grammar)
            self._specials = special_pattern(tokenizer, plan.grammar, self._markers)

    def rows(self, objects: Objects) -> Rows:
        with jsontext.paused_gc():
            samples = [
                sample
                for line, row in zip(objects.lines, objects.rows, strict=True)
                for sample in self._read(line, row)
            ]
            if self._layout.form == "messages":
                self._encode_chats(samples, objects)
            elif self._layout.form == "text":
                self._encode_texts(samples, objects)
            elif self._plan.grammar is None:
                _start_at_difference(samples)
        return self._labelled(samples, objects.line_count)

    def _read(self, line: int, row: Any) -> list[_Sample]:
        name = row.get(NAME) if isinstance(row, Mapping) else None
        name = str(name) if type(name) in (str, int) and name != "" else None
        if self._layout.form == "collated":
            sides = row
        elif not (layout := layout_of(row)) or not layout.can_mix_with(self._layout):
            code, detail = self._wrong_layout(row, layout and layout.name)
            return [_Sample(line, name, None, {code: detail})]
        else:
            try:
                sides = sides_of(row, layout if self._layout.by_number else self._layout)
            except BadRow as error:
                return [_Sample(line, name, None, {"MALFORMED_ROW": str(error)})]
        samples = [_Sample(line, name, side) for side in sides]
        for sample, side in zip(samples, sides, strict=True):
            if isinstance(side, Encoded):
                sample.ids = side.ids
                continue
            sample.remark(unread_remarks(row, side))
            sample.remark(null_remarks(row))
            if self._plan.options.max_length is not None:
                sample.remark(media_remarks(row, side))
            if self._layout.sides != "none" and any(media_remarks(row, side)):
                sample.remark([(HAS_MEDIA, "")])
        if self._layout.sides == "pair" and self._layout.is_raw:
            samples[0].remark(prompt_remarks(row, *sides))
        elif self._layout.sides == "pair" and self._plan.grammar is None and len(samples[0].ids):
            # A trainer may have made its prompt of whatever the two texts start with.
            has_prompt = self._layout.form == "ids" and ids_of(row, "prompt") is not None
            if not has_prompt:
                samples[0].remark([(UNKNOWN_PROMPT, "")])
        return samples

    def _wrong_layout(self, row: Any, layout_name: str | None) -> Remark:
        if not isinstance(row, Mapping):
            return "MALFORMED_ROW", f"a row must be an object, not {shown(row)}"
        if layout_name or row.get(IDS) is not None:
            detail = f"this row is {layout_name or 'tokenized'}, and the first is {self._layout.name}"
            return "MIXED_FORMATS", detail
        columns = ", ".join(str(name)[:60] for name, value in list(row.items())[:30] if value is not None)
        detail = f"the first row is {self._layout.name}, but this one has only: {columns or 'nothing'}"
        return "MALFORMED_ROW", detail

    def _encode_chats(self, samples: Sequence[_Sample], objects: Objects) -> None:
        def render(chats: Sequence[tuple[int, Chat]], as_prompts: bool = False) -> list[Rendering]:
            shared = {"documents": None, "add_generation_prompt": as_prompts, **self._tokenizer.named_tokens}
            try:
                return self._renderer.render(
                    [{**shared, **chat.variables, "messages": chat.messages} for _, chat in chats]
                )
            except TemplateStopped as stopped:
                # Going on could take as long again for every row.
                place = objects.place(samples[chats[stopped.index][0]].line)
                raise Failure("invalid_input", f"{place}: {stopped}") from None

        chats = [
            (index, sample.side) for index, sample in enumerate(samples) if isinstance(sample.side, Chat)
        ]
        tried = [(index, chat, each) for (index, chat), each in zip(chats, render(chats), strict=True)]
        fields = find_fields(tried, render)
        rendered = []
        for index, chat, (text, error) in tried:
            if malformed := without_content(chat, fields[index]):
                samples[index].remark([malformed])
                continue
            samples[index].remark(chat_remarks(chat, self._markers, fields[index].written))
            samples[index].remark(fields[index].lost)
            if error is None:
                rendered.append((index, chat, text))
                samples[index].remark(special_remarks(chat, self._specials, text))
            else:
                samples[index].remarks["TEMPLATE_REFUSED"] = error
        for find in (find_drops, find_null_losses, find_misprints, find_quoted_calls):
            for index, remark in find(rendered, render):
                samples[index].remark([remark])
        texts = [(samples[index], text) for index, _, text in rendered]
        for sample, ids in self._encode(texts, objects):
            sample.ids = ids

        prompts = [
            (index, prompt) for index, chat, _ in rendered if (prompt := self._prompt_to_measure(chat))
        ]
        renderings = render(prompts, as_prompts=True)
        texts = [(samples[index], text) for (index, _), (text, _) in zip(prompts, renderings, strict=True)]
        for sample, ids in self._encode(texts, objects):
            sample.prompt_length = shared_length(ids, sample.ids)

    def _prompt_to_measure(self, chat: Chat) -> Chat | None:
        """The messages before the first trained answer, where the scanner alone cannot tell where that is."""
        roles = [message["role"] for message in chat.messages]
        size = chat.prompt_size
        if self._plan.grammar is None:
            size = size or max((at for at, role in enumerate(roles) if role == "assistant"), default=0)
        elif "assistant" not in roles[:size]:
            return None
        return Chat(chat.side, chat.messages[:size], chat.variables) if size else None

    def _encode_texts(self, samples: Sequence[_Sample], objects: Objects) -> None:
        """As TRL does it: an EOS is added, and a BOS if the tokenizer adds one and the text has none."""
        bos, eos = (self._tokenizer.named_tokens.get(name, "") for name in ("bos_token", "eos_token"))
        for has_bos in (False, True):
            prompts, wholes = [], []
            for sample in samples:
                text = sample.side
                if isinstance(text, Text) and has_bos == bool(bos and text.prompt.startswith(bos)):
                    sample.remark(text_remarks(text, self._markers, eos))
                    prompts.append((sample, text.prompt))
                    wholes.append((sample, text.prompt + text.completion.removesuffix(eos) + eos))
            for sample, ids in self._encode(wholes, objects, add_special_tokens=not has_bos):
                sample.ids = ids
            for sample, ids in self._encode(prompts, objects, add_special_tokens=not has_bos):
                sample.prompt_length = shared_length(ids, sample.ids)

    def _encode(
        self, texts: Sequence[tuple[_Sample, str]], objects: Objects, add_special_tokens: bool = False
    ) -> Iterator[tuple[_Sample, Ints]]:
        for sample, text in texts:
            if len(text) > MAX_ROW_BYTES:
                cause = f"a conversation may have {MAX_ROW_BYTES:,} characters"
                raise Failure("invalid_input", f"{objects.place(sample.line)}: {cause}")
        encoded = self._tokenizer.encode_batch([text for _, text in texts], add_special_tokens)
        for (sample, _), ids in zip(texts, encoded, strict=True):
            yield sample, np.fromiter(ids, np.int64, len(ids))

    def _labelled(self, samples: Sequence[_Sample], line_count: int) -> Rows:
        rows = _unlabelled(samples, line_count)
        ids = rows.arrays[IDS]
        trained = self._answers(rows) if self._plan.grammar else np.ones(len(ids.values), bool)
        for sample, start, end in zip(samples, ids.offsets.tolist(), ids.offsets[1:].tolist(), strict=False):
            side, own = sample.side, trained[start:end]
            if isinstance(side, Encoded) and side.trained is not None:
                own[:] = side.trained
                continue
            if isinstance(side, Encoded) and side.attention is not None and len(side.attention) == len(own):
                own &= side.attention != 0
            elif isinstance(side, Chat) and "NO_ANSWER" in sample.remarks:
                own[:] = False
            elif (
                isinstance(side, Chat)
                and side.messages[-1]["role"] == "assistant"
                and not own[-_MAX_TRAILER:].any()
            ):
                # The scanner lost the last answer. It still ends with the row, and a cut must not go unseen.
                own[-_MAX_TRAILER:] = True
            own[: max(sample.prompt_length, 1)] = False
        labels = dataclasses.replace(ids, values=np.where(trained, ids.values, IGNORE))
        return dataclasses.replace(rows, arrays=rows.arrays | {LABELS: labels})

    def _answers(self, rows: Rows) -> Bools:
        """The tokens from each answer's content to its terminator."""
        ids, grammar = rows.arrays[IDS], self._plan.grammar
        batch = build_batch(rows, self._plan)
        found = np.zeros(len(ids.values), bool)
        if batch.turns is not None and grammar is not None:
            answers, tokens = batch.turns.answers, batch.tokens
            starts = content_starts(tokens.ids, answers.bodies, answers.stops, grammar)
            # A row that cannot be audited has no positions in the batch.
            moved = (ids.offsets - tokens.offsets)[tokens.row_of(answers.starts)]
            found[expand(starts + moved, answers.stops + answers.closed + moved)] = True
        return found


def _start_at_difference(samples: Sequence[_Sample]) -> None:
    """With no template to find them, the answers of a reward model's pair start where its sides differ."""
    for chosen, rejected in itertools.pairwise(samples):
        if isinstance(chosen.side, Encoded) and chosen.side.side == CHOSEN:
            shortest = min(len(chosen.ids), len(rejected.ids))
            chosen.prompt_length = rejected.prompt_length = min(
                shared_length(chosen.ids, rejected.ids), shortest - 1
            )


def _ragged(rows: Sequence[Ints | None]) -> Ragged:
    given = [NO_INTS if row is None else row for row in rows]
    offsets = offsets_of(np.array([len(row) for row in given], np.int64))
    return Ragged(
        np.concatenate([NO_INTS, *given]), offsets, np.array([row is not None for row in rows], bool)
    )


def _unlabelled(samples: Sequence[_Sample], line_count: int) -> Rows:
    ids = _ragged([sample.ids for sample in samples])
    arrays = {IDS: ids, LABELS: dataclasses.replace(ids, values=np.full(len(ids.values), IGNORE))}
    masks = [sample.side.attention if isinstance(sample.side, Encoded) else None for sample in samples]
    if any(mask is not None for mask in masks):
        arrays[MASK] = _ragged(masks)
    remarks: dict[str, dict[int, str]] = {}
    for index, sample in enumerate(samples):
        for code, text in sample.remarks.items():
            remarks.setdefault(code, {})[index] = text
    names = [sample.name for sample in samples]
    sides = np.array([NO_SIDE if sample.side is None else sample.side.side for sample in samples], np.int8)
    return Rows(
        arrays,
        spans=NO_INTERVALS,
        segments=NO_INTERVALS,
        names=names if any(names) else None,
        line_count=line_count,
        lines=np.array([sample.line for sample in samples], np.int64),
        sides=sides if sides.any() else None,
        remarks=remarks,
    )
