"""A multi-site study's statistics, equal to those of the pooled rows.

Each function takes a `ClientData` or the data of real sites, and needs only sums over the clients.
Rows with a missing value in a variable that is used are left out, and counted.
"""

from fedweave.stats.cox import cox
from fedweave.stats.crosstab import crosstab
from fedweave.stats.describe import describe
from fedweave.stats.glm import glm
from fedweave.stats.kaplan_meier import kaplan_meier
from fedweave.stats.mixed import mixed
from fedweave.stats.t_test import t_test

__all__ = ["cox", "crosstab", "describe", "glm", "kaplan_meier", "mixed", "t_test"]
