"""Reading conversations as text, to hold the template's own words to `forms` and `passages`."""

import bisect
import itertools
import re
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from json_regress_sft.contract import ASSISTANT, IGNORE, SYSTEM, TOOL, USER
from json_regress_sft.runs import Bools, Ints, flags
from json_regress_sft.templates.forms import TAG, Form
from json_regress_sft.templates.grammar import Grammar, Ids
from json_regress_sft.templates.interiors import Interiors
from json_regress_sft.templates.scan import Messages, scan
from json_regress_sft.templates.written_json import is_broken_declaration, is_dumped, read_value

_WRITTEN_CALL = re.compile(
    rf"(?P<opening>{TAG.pattern})(?P<space>\n?)"
    rf"(?P<body>\{{(?:(?!{TAG.pattern}).)*\}})(?P=space)(?={TAG.pattern})",
    re.DOTALL,
)
"""An object between two tags, with a line break on both its sides or on neither."""
_PLAIN_CALL = '\n{"name": "f", "arguments": {}}\n'


class Change(NamedTuple):
    at: int
    """The position of the first token that differs."""
    wanted: str
    """What the template writes from there on."""


def scan_interiors(ids: Ints, starts: Ints, ends: Ints, tags: frozenset[int], grammar: Grammar) -> Interiors:
    """The messages of the conversations `[starts, ends)`."""
    found = scan(ids, np.full(len(ids), IGNORE), starts, ends, grammar).messages
    is_followed = found.stops < ends[found.sources]
    is_closed = is_followed & np.isin(ids.take(found.stops, mode="clip"), list(grammar.terminators))
    return interiors_of(ids, found, is_followed, is_closed, tags, grammar)


def interiors_of(
    ids: Ints,
    messages: Messages,
    is_followed: Bools,
    is_closed: Bools,
    tags: frozenset[int],
    grammar: Grammar,
) -> Interiors:
    """Scanned messages, in the shape that the rules of `interiors.py` take."""
    is_whole = is_followed
    if not grammar.ends_answers:
        # With no terminator, nothing shows that a message was cut. But the marker of a result that ends the
        # source is no message: the model writes it to stop after a call.
        is_whole = is_followed | (messages.roles != TOOL) | (messages.bodies < messages.stops)
    return Interiors(
        ids=ids,
        starts=messages.bodies,
        stops=messages.stops,
        roles=messages.roles,
        sources=messages.sources,
        is_whole=is_whole,
        tags=tags,
        is_closed=is_closed,
        is_followed=is_followed,
        mentions=grammar.interior.mentions,
    )


def changed_wording(ids: Ints, starts: Ints, ends: Ints, grammar: Grammar) -> Iterator[tuple[int, Change]]:
    """The first change in each of the conversations `[starts, ends)` that has one, with its index."""
    interior = grammar.interior
    messages = scan_interiors(ids, starts, ends, interior.tags, grammar)
    # What is found without reading the text has its own finding.
    found = [at for form in interior.forms.values() for at in form.misplaced_tags(messages)]
    found += [at for rule in (*interior.rules, *interior.endings) for at in rule.broken_at(messages).tolist()]
    done = set((starts.searchsorted(found, "right") - 1).tolist())
    # Reading is slow, so a turn is read only if it has a tag, or the template writes text in its role.
    roles = [role for role, passages in interior.passages.by_role.items() if passages]
    roles += [role for role, form in interior.forms.items() if form.has_calls]
    roles += [each.role for each in interior.definitions]
    if interior.passages.blocks or interior.declares:
        roles.append(SYSTEM)
    if interior.system_block:
        roles.append(USER)
    tagged = [messages.find(role, *interior.tags)[1] for role in (USER, ASSISTANT)]
    is_read = flags(len(messages.roles), np.concatenate(tagged)) | np.isin(messages.roles, roles)
    is_read &= np.any([form.ended(messages) for form in interior.forms.values()], axis=0)
    sound = set()
    for index in np.flatnonzero(is_read).tolist():
        role, source = int(messages.roles[index]), int(messages.sources[index])
        turn = role, _ids_of(messages, index), messages.terminator(index)
        if source in done or turn in sound:
            continue
        if not (change := _change(*turn, grammar)):
            sound.add(turn)
            continue
        if role in (SYSTEM, USER):
            own = np.flatnonzero((messages.sources == source) & (messages.roles == SYSTEM)).tolist()
            systems = [interior.forms[role].spellings.text(_ids_of(messages, at)) for at in own]
            change = _change(*turn, grammar, systems)
        if change:
            done.add(source)
            at = int(messages.starts[index]) + change.at
            yield source, Change(min(at, int(ends[source]) - 1), change.wanted)


def _ids_of(messages: Interiors, index: int) -> Ids:
    return tuple(messages.ids[messages.starts[index] : messages.stops[index]].tolist())


def _change(
    role: int, ids: Ids, terminator: int | None, grammar: Grammar, systems: Sequence[str] | None = None
) -> Change | None:
    """Where one turn first differs from the template's text, counted from the turn's first token.

    `systems` are the texts of the conversation's system turns, which can only clear a turn.
    """
    forms, passages = grammar.interior.forms, grammar.interior.passages
    if role in (ASSISTANT, TOOL) and (change := _out_of_form(forms[role], ids, terminator, grammar)):
        return change
    if role == USER and TOOL in forms and _is_broken_result(forms[USER], forms[TOOL], ids, terminator):
        return Change(ids.index(next(id for id in ids if id in forms[USER].tags)) + 1, forms[TOOL].lead)
    if role == USER and (block := grammar.interior.system_block):
        pieces = list(map(forms[role].spellings.token, ids))
        if found := block.first_change("".join(pieces)):
            return Change(_token_at(found[0], pieces), found[1])
    if role == USER and systems is not None and not passages.has_system_texts(systems):
        # Llama 3.1 puts its instructions in a question only with a line in the system turn. These are a copy.
        return None
    if role == SYSTEM and grammar.interior.declares and (at := broken_declaration(forms[role], ids)):
        return Change(at, "")
    places = [each for each in grammar.interior.definitions if each.role == role]
    is_held_by_form = role == ASSISTANT and not set(forms[role].tags).isdisjoint(ids)
    if is_held_by_form or not (passages.by_role.get(role) or places or role == SYSTEM):
        return None
    pieces = list(map(forms[role].spellings.token, ids))
    text = "".join(pieces)
    # A system prompt may be like the template's text, which is whole in another turn.
    if found := passages.first_change(text, role, systems or ()):
        return Change(_token_at(found[0], pieces), found[1])
    text += "" if terminator is None else forms[role].spellings.token(terminator)
    faults = [at for each in places if (at := each.first_fault(text)) is not None]
    return Change(_token_at(min(faults), pieces), "") if faults else None


def broken_declaration(form: Form, ids: Ids) -> int | None:
    """Where a tag stands for a quotation mark: the start of the first broken text between two other tags."""
    if form.quote is None or form.quote not in ids:
        return None
    bounds = [at for at, id in enumerate(ids) if id in form.tags and id != form.quote]
    for before, end in itertools.pairwise(bounds):
        parts = form.spellings.text(ids[before + 1 : end]).split(form.spellings.token(form.quote))
        if len(parts) > 1 and is_broken_declaration('""'.join(parts[::2])):
            return before + 1
    return None


def _is_broken_result(question: Form, result: Form, ids: Ids, terminator: int | None) -> bool:
    """Whether a question is a tool's result but for the white space after the tag that would make it one."""
    tags = [at for at, id in enumerate(ids) if id in question.tags]
    if not (result.lead and tags) or question.spellings.text(ids[: tags[0]]).strip():
        return False
    text = result.text(result.pieces(ids[tags[0] + 1 :]), terminator)
    return result.first_difference(text) is None


def _out_of_form(form: Form, ids: Ids, terminator: int | None, grammar: Grammar) -> Change | None:
    mentions = grammar.interior.mentions
    pieces = form.pieces(ids, mentions.in_answer(ids) if mentions and form.role == ASSISTANT else ())
    whole, text = "".join(pieces), form.text(pieces, terminator)
    if whole and not whole.startswith(form.lead):
        return Change(0, form.lead)
    if not TAG.search(whole):
        if tag := form.missing_tag(text):
            return Change(0, form.shown(tag))
        if form.role == ASSISTANT and _is_broken_call(form, text):
            return Change(_token_at(len(whole) - len(whole.lstrip()), pieces), "")
        # Any other such answer may be any text. And a marker in plain text may share a token with the turn's.
        if form.role == ASSISTANT or grammar.text_markers:
            return None
    if (found := form.first_difference(text)) is None:
        return None
    plain = _with_plain_calls(whole) if form.role == ASSISTANT else None
    if plain and form.first_difference(form.text([plain], terminator)) is None:
        return None
    skipped = len(whole) - len(form.without_lead(whole))
    return Change(_token_at(found[0] + skipped, pieces), form.shown(found[1]))


def _is_broken_call(form: Form, answer: str) -> bool:
    """Whether an answer starts as a call in bare JSON does, such as Llama 3.1's, and is no JSON."""
    if not form.bare_call or not (start := form.bare_call.match(answer)) or start[0].count('"') < 2:
        return False
    found = read_value(answer)
    return found is None or answer[found.end :].lstrip().startswith(("}", "]"))


def _with_plain_calls(answer: str) -> str | None:
    """An answer whose own text has calls, as Hermes datasets do, with a plain call in place of each.

    A parser of such calls takes any JSON between the tags. So a call is sound in any layout that a library
    writes. One that lacks a space or a line break in a single place is none of those.
    """
    plain = _WRITTEN_CALL.sub(
        lambda call: f"{call['opening']}{_PLAIN_CALL}" if _is_dumped_call(call["body"]) else call[0], answer
    )
    return plain.rstrip() if _PLAIN_CALL in plain else None


def _is_dumped_call(text: str) -> bool:
    call, _ = read_value(text) or (None, 0)
    return isinstance(call, dict) and call.keys() == {"name", "arguments"} and is_dumped(call, text)


def _token_at(place: int, pieces: list[str]) -> int:
    return bisect.bisect_right(list(itertools.accumulate(map(len, pieces))), place)
