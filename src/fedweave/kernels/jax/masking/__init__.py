"""Runs a function that was traced for any number of rows on a padded batch."""
