"""What the regressions share: from a formula to a design matrix, Newton's method, and the fit."""
