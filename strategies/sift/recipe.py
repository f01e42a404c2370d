"""sift's half at the site: the sums that it sends, and the learner that uses the others'."""

from dataclasses import replace

import numpy as np

from fedsift.common.records import Array
from fedsift.common.seeds import generator
from fedsift.models.encoders import encoders
from fedsift.models.inputs import Inputs
from fedsift.protocol import Enrol, Signatures
from fedsift.values import Factor
from strategies.recipe import Recipe
from strategies.sift import factors
from strategies.sift.learner import SiftLearner
from strategies.sift.sums import Sums
from strategies.site.learner import Fit, Learner
from strategies.site.summaries import most_directions


class SiftRecipe(Recipe):
    def sign(self, inputs: Inputs, rows: dict[str, Array], room: int) -> Signatures:
        """If not all fits, class means come before directions, and both in order of impact."""
        means = super().sign(inputs, rows, room)
        if self.plan.signature != "sums":
            return means
        shapes, fewest = inputs.schema.modalities, inputs.reading.min_class_size
        ranks = {
            m: min(most_directions(len(rows[m]), fewest), shapes[m].size) for m in means.signatures
        }

        def reply(ranks: dict[str, int]) -> Signatures:
            return Signatures(
                signatures={name: means.signatures[name] for name in ranks},
                moments={name: means.moments[name] for name in ranks},
                scatters={m: Factor.blank(shapes[m].size, rank) for m, rank in ranks.items()},
            )

        if len(reply(ranks).pack()) > room:
            wanted, ranks = ranks, {}
            for name in self.by_impact(inputs, list(wanted)):
                if len(reply(ranks | {name: 0}).pack()) <= room:
                    ranks[name] = 0
            for name in ranks:
                spare = room - len(reply(ranks).pack())
                ranks[name] = factors.rank_within(shapes[name].size, spare, wanted[name])
        found, targets = reply(ranks), inputs.samples.targets(inputs.schema.classes)
        for name, rank in ranks.items():
            embeddings = inputs.embeddings(name)[rows[name]]
            sums = Sums.of(embeddings, targets[rows[name]], inputs.schema.labelling)
            found.scatters[name] = factors.factor(sums.scatter, rank)
        return found

    def by_impact(self, inputs: Inputs, modalities: list[str]) -> list[str]:
        """The highest first, by Shapley value in a model of these modalities at this site alone."""
        columns = {name: inputs.samples.columns[name] for name in sorted(modalities)}
        own = inputs.of(replace(inputs.samples, columns=columns))
        plan = self.plan.but(encoder="head", candidates=1)
        learner = SiftLearner("", own, own.of(own.samples.take([], keep_empty=True)), plan, {})
        heads = encoders(plan, inputs.schema, columns, 0)
        zeros = {head.name: head.initial(generator(0))[head.name] for head in heads}
        order = np.argsort(-Fit(learner, heads, zeros, 0).impacts(), kind="stable")
        return [heads[index].name for index in order]

    def learner(self, site: str, inputs: Inputs, unlabelled: Inputs, enrolment: Enrol) -> Learner:
        if self.plan.signature != "sums":
            return super().learner(site, inputs, unlabelled, enrolment)
        return SiftLearner(site, inputs, unlabelled, self.plan, enrolment.pooled)
