"""Parts that change how a gradient is computed or applied, which attacks compose."""
