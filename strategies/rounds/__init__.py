"""The steps of a cohort that is online together: enrolment, the rounds, and the close."""
