"""Other frameworks' models as `Model`s. Each module imports its framework, so import it lazily."""
