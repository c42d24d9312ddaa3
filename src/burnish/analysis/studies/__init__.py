"""Arms of one recipe, trained with several seeds, evaluated and compared."""

from burnish.analysis.studies.api import check_study, study
from burnish.analysis.studies.result import StudyResult, read_study

__all__ = ["StudyResult", "check_study", "read_study", "study"]
