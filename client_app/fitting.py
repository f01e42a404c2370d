"""A model of some of a site's samples and of what its enrolment has brought."""

from client_app.local_data import LocalData
from client_app.scoring import Scorer
from client_app.summands import Summands
from fedsift.scores.sheet import ScoreSheet
from fedsift.storage.site import Enrolment
from strategies import effects
from strategies.method import Enrolled, Method


class Fitting:
    def __init__(
        self, site: str, data: LocalData, method: Method, enrolment: Enrolment, summands: Summands
    ) -> None:
        self.data = data
        totals = summands.totals(enrolment.schema_, enrolment.received)
        enrolled = Enrolled(
            site=site,
            schema=enrolment.schema_,
            priors=enrolment.priors,
            totals=totals,
            others=summands.others(totals, enrolment.counted),
            inputs=lambda schema: data.inputs_to_fit(schema, enrolment.scales),
            shapes=data.shapes,
        )
        self.learner = method.learner(enrolled)
        self.sheet = ScoreSheet(totals.schema, method.terms)
        self.scorer = Scorer(data, self.learner, self.sheet)
        self.effects = effects.fitted(totals)
