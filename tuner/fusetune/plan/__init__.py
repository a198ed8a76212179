"""Turns what the user asked for into a list of problems. Nothing here measures, or opens a database.

`request.make_plan` is the way in. It loads the kernels, and so torch; `inputs`, `jobs` and `parsing` do not.
"""

from fusetune.plan.jobs import Job, Plan

__all__ = ["Job", "Plan"]
