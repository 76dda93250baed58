"""What every other folder needs: types, errors, rounding, compilation and the clock."""
