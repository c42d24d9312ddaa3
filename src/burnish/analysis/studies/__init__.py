"""Arms of one recipe, trained with several seeds, evaluated and compared."""

from burnish.analysis.studies.result import StudyResult, read_study

__all__ = ["StudyResult", "read_study"]
