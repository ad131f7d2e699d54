"""What a run keeps on disk: its folder, checkpoints, privacy ledger and weights."""
