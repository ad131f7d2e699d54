"""Local functions: what runs at one place, on flat lists of leaves."""
