"""Reading a run, finished or still going."""

from stepscope.compat.smdebug.trials.trial import Trial, create_trial

__all__ = ["Trial", "create_trial"]
