"""One reader for each kind of table. `fedweave.data.tables.blocks` says what a reader does."""
