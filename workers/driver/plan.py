"""`Plan` is defined in `workers.plan`."""

from workers.plan import Plan as Plan
