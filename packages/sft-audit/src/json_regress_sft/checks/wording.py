"""The check of the template's own words inside turns: in tool calls, results, reasoning and system turns."""

import numpy as np

from json_regress_sft.batch import Batch
from json_regress_sft.checks.base import TEMPLATE, Check, Code, Found, Overview, Place, quoted
from json_regress_sft.checks.hits import NO_HITS, Hits
from json_regress_sft.checks.text import Retokenized, Sample
from json_regress_sft.plan import Plan
from json_regress_sft.templates.wording import changed_wording


class TemplateWording(Check):
    """It has to read the text, so it takes the conversations that `Retokenized` does."""

    needs = TEMPLATE
    TEMPLATE_TEXT_CHANGED = Code(
        "warning",
        "the template's own text in a tool call, a result or a system turn is not as the template writes it",
        fix="give calls as tool_calls and tools as tools, and render them with the model's template",
    )

    def in_batch(self, batch: Batch, plan: Plan) -> Found:
        if plan.options.retokenize == "all":
            yield self.TEMPLATE_TEXT_CHANGED, _changed(Sample.of(batch), plan)

    def in_dataset(self, dataset: Overview) -> Found:
        if sample := dataset.gathered.get(Retokenized.__name__):
            yield self.TEMPLATE_TEXT_CHANGED, _changed(sample, dataset.plan)

    def detail(self, code: Code, place: Place) -> str | None:
        assert place.plan.grammar
        sources, at = place.batch.sources, place.position
        own = place.batch.source_of(np.array([at]))
        ids = place.batch.tokens.ids
        for _, change in changed_wording(ids, sources.starts[own], sources.ends[own], place.plan.grammar):
            found = place.text(at, min(at + 4, sources.ends[own][0]))
            if not change.wanted:
                return f"the text is {found}, where the template writes a tool's name or valid JSON"
            return f"the text is {found}, where the template writes {quoted(change.wanted)}"
        return None


def _changed(sample: Sample, plan: Plan) -> Hits:
    assert plan.grammar
    if not len(sample.keys):
        return NO_HITS
    changes = changed_wording(sample.ids, sample.starts, sample.ends, plan.grammar)
    found = [(sample.rows[at], sample.indices[at] + change.at - sample.starts[at]) for at, change in changes]
    return Hits.at_indices(*np.array(found, np.int64).reshape(-1, 2).T)
