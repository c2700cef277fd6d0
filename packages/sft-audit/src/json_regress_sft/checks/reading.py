"""What the checks of a template's structure ask about each message. It is worked out when asked for."""

from collections.abc import Iterable
from functools import cached_property

import numpy as np

from json_regress_sft.batch import Batch
from json_regress_sft.checks.hits import Hits
from json_regress_sft.contract import ASSISTANT, UNKNOWN, USER
from json_regress_sft.plan import Plan
from json_regress_sft.runs import NO_INTS, Bools, Ints, changes
from json_regress_sft.templates.compare import Structure
from json_regress_sft.templates.grammar import BOS, LEAD, SPACE, TERMINATOR, Grammar, Joints, past_spaces
from json_regress_sft.templates.interiors import Interiors, Rule
from json_regress_sft.templates.literals import DIFFERS
from json_regress_sft.templates.scan import content_starts
from json_regress_sft.templates.wording import interiors_of


class Reading:
    """A batch's messages. Each array has an entry for each, and "it" below is one of them."""

    def __init__(self, batch: Batch, structure: Structure, grammar: Grammar, joints: Joints) -> None:
        self.batch, self.structure, self.grammar, self.joints = batch, structure, grammar, joints
        self.ids, self.messages = batch.tokens.ids, structure.messages
        self.is_answer: Bools = self.messages.roles == ASSISTANT
        self.is_followed: Bools = self.messages.stops < structure.limits
        """Its source has more after its text."""

    @staticmethod
    def of(batch: Batch, plan: Plan) -> "Reading | None":
        if batch.structure is None or plan.grammar is None or plan.grammar.joints is None:
            return None
        return Reading(batch, batch.structure, plan.grammar, plan.grammar.joints)

    @cached_property
    def stop_traits(self) -> Ints:
        """The traits of the token after its text."""
        return np.where(
            self.is_followed, self.grammar.traits(self.ids.take(self.messages.stops, mode="clip")), 0
        )

    @cached_property
    def is_closed(self) -> Bools:
        closed: Bools = self.stop_traits & TERMINATOR != 0
        return closed

    @cached_property
    def next_starts(self) -> Ints:
        """Where the next message starts, or else where the source ends."""
        return np.where(
            np.roll(self.structure.is_first, -1), self.structure.limits, np.roll(self.messages.starts, -1)
        )

    @cached_property
    def next_roles(self) -> Ints:
        return np.where(np.roll(self.structure.is_first, -1), UNKNOWN, np.roll(self.messages.roles, -1))

    @cached_property
    def interiors(self) -> Interiors:
        tags = self.grammar.interior.tags
        return interiors_of(self.ids, self.messages, self.is_followed, self.is_closed, tags, self.grammar)

    @cached_property
    def misplaced_tags(self) -> dict[int, str]:
        """Each place at which the tags of a message are out of order, with what the template writes there."""
        forms = self.grammar.interior.forms.values()
        return {at: wanted for form in forms for at, wanted in form.misplaced_tags(self.interiors).items()}

    def broken_at(self, rules: Iterable[Rule]) -> Ints:
        return np.concatenate([NO_INTS, *(rule.broken_at(self.interiors) for rule in rules)])

    @cached_property
    def is_in_joint(self) -> Bools:
        """It is no message, but a marker that ends an answer before the next conversation starts."""
        entries = self.structure.entries
        is_passed = (entries.which >= 0) & (entries.ends > self.messages.stops)
        inside: Bools = is_passed & self.is_blank & (self.messages.roles == USER)
        return inside

    @cached_property
    def is_blank(self) -> Bools:
        stops = self.messages.stops
        blank: Bools = past_spaces(self.ids, self.structure.contents, stops, self.grammar) >= stops
        return blank

    @cached_property
    def has_odd_joint(self) -> bool:
        """Whether any joint differs, or is missing. Most batches have none, and need no closer look."""
        structure = self.structure
        if any(
            (found.which == DIFFERS).any()
            for found in (structure.entries, structure.exits, structure.closings)
        ):
            return True
        # Where turns have no terminator, a header may follow a header in a joint that is sound.
        return bool((~self.is_closed).any())

    @cached_property
    def has_no_text(self) -> Bools:
        """It is blank, or an unclosed answer with only what the template puts first."""
        stops, blank = self.messages.stops, self.is_blank.copy()
        own = np.flatnonzero(self.is_answer & self.is_followed & ~self.is_closed)
        starts = content_starts(self.ids, self.messages.bodies[own], stops[own], self.grammar)
        blank[own] |= past_spaces(self.ids, starts, stops[own], self.grammar) >= stops[own]
        return blank

    @cached_property
    def meets_header(self) -> Bools:
        """A header or a BOS comes where its terminator would."""
        is_header = (self.next_starts == self.messages.stops) | (self.stop_traits & (LEAD | BOS) != 0)
        meets: Bools = self.is_followed & ~self.is_closed & is_header
        return meets

    @cached_property
    def repeats_header(self) -> Bools:
        repeats: Bools = (
            self.is_answer & self.has_no_text & self.meets_header & (self.next_roles == ASSISTANT)
        )
        return repeats

    @cached_property
    def holds_conversation(self) -> Bools:
        """Its text starts as a conversation does."""
        is_empty_question = (self.next_roles == ASSISTANT) & (self.next_starts == self.messages.stops)
        is_question = (self.messages.roles == USER) & ~is_empty_question
        is_answer = self.is_answer & ~self.repeats_header & self.grammar.ends_answers
        holds: Bools = (is_question | is_answer) & self.has_no_text & self.meets_header & ~self.is_in_joint
        return holds

    @cached_property
    def wrong_ends(self) -> tuple[Ints, Ints]:
        """The answers that have no terminator and end in a trained special token, and where that token is."""
        if not self.grammar.ends_answers:
            return NO_INTS, NO_INTS
        own = np.flatnonzero(self.is_answer & ~self.is_closed & ~self.repeats_header)
        tokens, contents, lasts = self.batch.tokens, self.structure.contents[own], self.next_starts[own] - 1
        specials = list(self.joints.specials)
        # White space may follow the token, and so may the BOS of the next conversation.
        for _ in range(3):
            traits = self.grammar.traits(self.ids[lasts])
            is_next_bos = (traits & BOS != 0) & (lasts > self.messages.stops[own])
            lasts = np.where(((traits & SPACE != 0) | is_next_bos) & (lasts > contents), lasts - 1, lasts)
        # If the token is the pad token, it has been taken for padding.
        after = np.minimum(lasts + 1, len(self.ids) - 1)
        is_pad = ~self.is_followed[own] & self.batch.padding.holds(lasts + 1) & tokens.has_label[after]
        is_pad &= ~tokens.unattended.holds(after) & (tokens.row_of(after) == tokens.row_of(lasts))
        lasts = np.where(is_pad & ~np.isin(self.ids[lasts], specials), after, lasts)
        wrong = np.isin(self.ids[lasts], specials) & tokens.has_label[lasts] & (lasts >= contents)
        return own[wrong], lasts[wrong]

    def inside(self, positions: Ints, chosen: Bools) -> Ints:
        """Those of the positions that are in the text of a chosen message."""
        owners = self.structure.contents.searchsorted(positions, "right") - 1
        return positions[(owners >= 0) & chosen[owners] & (positions < self.messages.stops[owners])]

    def first_in_source(self, positions: Ints) -> Hits:
        """A finding at the first of these positions in each source: a fault tends to recur in every turn."""
        positions = np.sort(positions)
        return Hits.at(
            self.batch.tokens, positions[changes(self.batch.sources.starts.searchsorted(positions, "right"))]
        )
